"""Many models as one."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.core.tree import Tree, is_concrete
from jaxdp.model.arguments import wrapped
from jaxdp.model.computed import Computed
from jaxdp.model.masks import Mask
from jaxdp.model.mdp import MDP, tabulated
from jaxdp.model.outcomes import OutcomeRewards
from jaxdp.model.ragged import Ragged
from jaxdp.model.sparse import Sparse
from jaxdp.model.timing import TABLES, Timing
from jaxdp.model.transitions import Transitions
from jaxdp.xla.batching import for_members


def stack(mdps: Sequence[MDP]) -> MDP:
    """A batch for `jax.vmap`.

    Args:
        mdps: Models of one kind and shape.
    """
    mdps = list(mdps)
    if not mdps:
        raise ValueError("stack needs at least one model")
    if len({mdp.P.outcomes for mdp in mdps if isinstance(mdp.P, Computed)}) > 1:
        raise ValueError("to batch models from from_function, vmap the function that builds them")
    if _differ(m.P for m in mdps):
        mdps = [m.to_sparse() if isinstance(m.P, Ragged) else m for m in mdps]
    if _differ(m.P.order for m in mdps if isinstance(m.P, Sparse)):
        mdps = [_with_structure(m, order=None) for m in mdps]
    if _differ(m.P.band for m in mdps if isinstance(m.P, Sparse)):
        batch = stack([_with_structure(m, band=None) for m in mdps])
        return _with_structure(batch, band=batch.P.searched(batch.P.moves()).band)
    mdps = _with_the_same_fields(mdps)
    layouts = [_layout(m) for m in mdps]
    for i, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise ValueError(
                f"model {i} is {mdps[i]!r} with arrays {layout[1]}, but model 0 is {mdps[0]!r} "
                f"with {layouts[0][1]}; give them one kind and shape, padding with forbidden "
                "actions, terminal states and successors of probability 0"
            )
    # On the host: XLA takes minutes to compile a concatenation of thousands of arrays.
    join = (lambda xs: jnp.asarray(np.stack(xs))) if is_concrete(mdps) else jnp.stack
    return jax.tree.map(lambda *leaves: join(leaves), *mdps)


def _layout(tree: object) -> tuple[object, list[tuple[int, ...]]]:
    return jax.tree.structure(tree), [x.shape for x in jax.tree.leaves(tree)]


def _differ(trees: Iterable[object]) -> bool:
    layouts = list(map(_layout, trees))
    return any(layout != layouts[0] for layout in layouts)


def _with_structure(mdp: MDP, **changes: Any) -> MDP:
    return Tree.replace(mdp, P=mdp.P.replace(**changes)) if isinstance(mdp.P, Sparse) else mdp


def _with_the_same_fields(mdps: list[MDP]) -> list[MDP]:
    """The models, each with whatever options the others have, set so as to change nothing."""

    def differ(name: str) -> bool:
        return _differ(getattr(m, name) for m in mdps)

    # These are for the stack alone, which drops what a model has cached.
    def fill(name: str, blank: Callable[[MDP], Any]) -> list[MDP]:
        return [
            Tree.replace(m, **{name: blank(m)}) if getattr(m, name) is None else m for m in mdps
        ]

    if differ("terminal"):
        mdps = fill("terminal", lambda m: np.zeros(m.R.shape[:-1], bool))
    if differ("terminal_value"):
        mdps = fill("terminal_value", lambda m: np.zeros(m.R.shape[:-1], m.R.dtype))
    if differ("reward_error"):
        mdps = fill("reward_error", lambda m: np.zeros(m.R.shape, m.R.dtype))
    if differ("given_mask"):
        mdps = fill("given_mask", lambda m: Mask(jnp.ones(m.R.shape, bool)))
        mdps = [Tree.replace(m, given_mask=Mask(m.explicit_mask)) for m in mdps]
    if differ("counts"):
        mdps = fill("counts", lambda m: np.zeros(m.R.shape, np.int32))
    if differ("timing"):
        mdps = _with_the_same_timing(mdps)
    if differ("outcome_rewards"):
        width = max(_lister(m).width for m in mdps)
        mdps = [Tree.replace(m, outcome_rewards=_listed(m, width)) for m in mdps]
    dead_ends, normalize = any(m.dead_ends for m in mdps), any(m.normalize for m in mdps)
    return [Tree.replace(m, dead_ends=dead_ends, normalize=normalize) for m in mdps]


def _with_the_same_timing(mdps: list[MDP]) -> list[MDP]:
    timings = [m.timing or Timing() for m in mdps]
    if len({timing.rate is None for timing in timings}) > 1:
        raise ValueError("models in continuous time can be stacked only with one another")
    names = [name for name in TABLES if any(getattr(x, name) is not None for x in timings)]
    timings = [timing.in_full(names, m.R) for m, timing in zip(mdps, timings, strict=True)]
    facts = {
        name: all(getattr(x, name) for x in timings) for name in ("is_tame", "always_discounts")
    }
    return [Tree.replace(m, timing=x.replace(**facts)) for m, x in zip(mdps, timings, strict=True)]


def _lister(mdp: MDP) -> Transitions:
    """The transitions that list the model's outcomes."""
    return (mdp.outcome_rewards and mdp.outcome_rewards.source) or wrapped(mdp.P)


@functools.partial(jax.jit, static_argnums=1)
def _listed(mdp: MDP, width: int) -> OutcomeRewards:
    """The model's outcomes and their rewards, in a form that every model has."""

    def one(mdp: MDP) -> OutcomeRewards:
        P, outcomes = _lister(mdp), mdp.outcome_rewards
        shape = mdp.num_states, mdp.num_actions, P.width
        rewards = jnp.broadcast_to(mdp.R[..., None], shape)
        tables = (
            *tabulated(P, shape, False),
            outcomes.tabulated(P, shape).values if outcomes else rewards,
        )
        successors, p, values = (jnp.pad(x, [(0, 0), (0, 0), (0, width - P.width)]) for x in tables)
        return OutcomeRewards(values, source=Sparse(successors, p))

    return for_members(one, mdp.R.ndim - 2)(mdp)
