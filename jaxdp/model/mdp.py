"""The MDP that users build."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.typing import ArrayLike

from jaxdp.core.inputs import MAX_BYTES, refuse_oversize
from jaxdp.core.status import enforce
from jaxdp.core.tree import Tree, is_concrete
from jaxdp.model.arguments import model_fields, wrapped
from jaxdp.model.band import Band, find_band
from jaxdp.model.checked import Model
from jaxdp.model.computed import Computed, over_pairs
from jaxdp.model.dense import Dense
from jaxdp.model.sparse import Sparse
from jaxdp.model.transitions import Transitions

AS_THEY_ARE = "solvers take sparse, exogenous and function models as they are"


class MDP(Tree):
    """A finite Markov decision process, as an immutable pytree.

    Args:
        P: `P[s, a, s']`, or a `Sparse` or `Exogenous` in its place. Leading axes are batch axes.
        R: Rewards `R[s, a]`, which are maximised; -inf forbids an action. One model may also
            have `R[s]`, or with a dense P, `R[s, a, s']`.
        mask: Bool `[S, A]`; false forbids an action. It is folded into `.R`, as -inf.
        terminal: Bool `[S]`, or state numbers. These states are worth 0, whatever their rows say.
        start: A start distribution `[S]`, kept for the caller's use.
        reward_error: For rewards that were computed: their error `[S, A]`, in units of roundoff.

    One concrete model is checked here, and a fault raises `ValueError`. A batch or a traced model
    is checked when it is solved, and a fault fails that member alone.
    """

    P: Any
    R: Array
    terminal: Array | None = None
    start: Array | None = None
    reward_error: Array | None = None

    def __init__(
        self,
        P: Any,
        R: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        terminal: ArrayLike | Sequence[int] | None = None,
        start: ArrayLike | None = None,
        reward_error: Array | None = None,
    ) -> None:
        with jax.ensure_compile_time_eval():
            vars(self).update(model_fields(P, R, mask, terminal, start, reward_error))
        if self.R.ndim == 2 and is_concrete(self):
            with jax.core.eval_context():  # now, even inside a caller's jit
                self._check_now()

    def _check_now(self) -> None:
        model = self.model()
        if model.status:
            enforce(model.checks())
        if model.has_nan and not isinstance(self.P, Computed):
            # NaN in an ignored row would spoil the products that derivatives take with P.
            vars(self)["P"] = jax.tree.map(lambda x: jnp.nan_to_num(x, posinf=0, neginf=0), self.P)
            model = self.model()
        # Not a field: JAX drops it whenever it rebuilds the pytree, perhaps around other arrays.
        vars(self)["_model"] = model

    def model(self) -> Model:
        """The form that solvers take."""
        if "_model" in vars(self):
            return vars(self)["_model"]
        if self.R.ndim < 2:
            raise ValueError("vmap mapped over the states of one model; give it in_axes=None")
        if self.R.ndim > 2:
            raise ValueError(
                f"this MDP is a batch of shape {self.R.shape[:-2]}; map over it, as in "
                "jax.vmap(jaxdp.solve, (0, None))(mdp, gamma)"
            )
        if any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(self)):
            raise ValueError(
                "this MDP is sharded over explicit mesh axes; use jaxdp.split_states(mdp, mesh), "
                "or a mesh with axis_types=jax.sharding.AxisType.Auto"
            )
        return Model.audited(wrapped(self.P), self.R, self.terminal, self.reward_error)

    @property
    def num_states(self) -> int:
        """S."""
        return self.R.shape[-2]

    @property
    def num_actions(self) -> int:
        """A."""
        return self.R.shape[-1]

    @property
    def mask(self) -> Array:
        """Which actions are allowed, `[S, A]`."""
        return ~jnp.isneginf(self.R)

    def replace(self, **changes: Any) -> "MDP":
        """A new model, with some of the constructor's arguments changed.

        New rewards keep the forbidden actions forbidden, unless there is a new P or mask too.
        """
        fields = {"P": self.P, "R": self.R, "terminal": self.terminal, "start": self.start}
        if "R" not in changes:
            fields["reward_error"] = self.reward_error
        elif "P" not in changes:
            fields["mask"] = self.mask
        return MDP(**(fields | changes))

    def to_sparse(self, max_bytes: int = MAX_BYTES) -> "MDP":
        """The same model with its transitions tabulated as `Sparse`."""
        if isinstance(self.P, Sparse):
            return self
        P = self.model().stored
        if isinstance(P, Dense) and is_concrete(P):
            return self.replace(P=scipy.sparse.csr_array(np.asarray(P.P).reshape(-1, P.width)))
        shape = self.num_states, self.num_actions, P.width
        refuse_oversize("a sparse P", shape, self.R.dtype.itemsize + 4, AS_THEY_ARE, max_bytes)
        return self.replace(P=Sparse(*_tabulated(P, shape, dense=False)))

    def to_dense(self, max_bytes: int = MAX_BYTES) -> "MDP":
        """The same model with its transitions as the array `P[s, a, s']`."""
        if not isinstance(self.P, Transitions):
            return self
        shape = self.num_states, self.num_actions, self.num_states
        refuse_oversize("a dense P", shape, self.R.dtype.itemsize, AS_THEY_ARE, max_bytes)
        return self.replace(P=_tabulated(self.model().stored, shape, dense=True))

    def __repr__(self) -> str:
        if getattr(self.R, "ndim", 0) < 2:  # JAX also fills pytrees with placeholders
            return f"MDP(P={self.P!r}, R={self.R!r})"
        kind = type(wrapped(self.P)).__name__.lower()
        parts = [
            f"{self.num_states:,} states, {self.num_actions:,} actions, {kind}, {self.R.dtype}"
        ]
        parts += [f"batch {self.R.shape[:-2]}"] * (self.R.ndim > 2)
        parts += ["with terminal states"] * (self.terminal is not None)
        return f"MDP({', '.join(parts)})"


def stack(mdps: Sequence[MDP]) -> MDP:
    """A batch of models of one kind and shape, for `jax.vmap`."""
    mdps = list(mdps)
    if not mdps:
        raise ValueError("stack needs at least one model")
    if len({mdp.P.outcomes for mdp in mdps if isinstance(mdp.P, Computed)}) > 1:
        raise ValueError("to batch models from from_function, vmap the function that builds them")
    if any(mdp.terminal is not None for mdp in mdps):
        never = np.zeros(mdps[0].R.shape[:-1], bool)
        mdps = [m.replace(terminal=never) if m.terminal is None else m for m in mdps]
    if len({str(jax.tree.map(np.shape, m.P.band)) for m in mdps if isinstance(m.P, Sparse)}) > 1:
        batch = stack([_with_band(m, None) for m in mdps])
        return _with_band(
            batch, find_band(batch.P.successors, batch.P.probabilities, batch.P.spill)
        )
    layouts = [(jax.tree.structure(m), [x.shape for x in jax.tree.leaves(m)]) for m in mdps]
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


def _with_band(mdp: MDP, band: Band | None) -> MDP:
    if not isinstance(mdp.P, Sparse):
        return mdp
    return Tree.replace(mdp, P=mdp.P.replace(band=band))


@functools.partial(jax.jit, static_argnames=("shape", "dense"))
def _tabulated(P: Transitions, shape: tuple[int, int, int], dense: bool) -> Any:
    def dense_row(state: Array, action: Array) -> Array:
        successors, p = P.row(state, action)
        return jnp.zeros(shape[0], p.dtype).at[successors].add(p, mode="drop")

    return over_pairs(dense_row if dense else P.row, shape)
