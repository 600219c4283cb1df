"""A model from a step function and an event distribution."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.typing import ArrayLike

from jaxdp.core.inputs import as_floats, as_owned, as_probabilities, refuse_oversize
from jaxdp.core.tree import Tree, is_concrete, static
from jaxdp.model.computed import Computed, over_pairs
from jaxdp.model.folds import shares
from jaxdp.model.mdp import MDP
from jaxdp.model.outcomes import OutcomeRewards, mean_reward

PROBABILITIES, REWARDS = 1, 2  # their places among a pair's outcomes, after the next states


class Grid(Tree):
    """Numbers integer vectors, last entry fastest, so that they index `sol.v.reshape(grid.shape)`.

    Args:
        shape: Entry i runs from 0 to `shape[i] - 1`. An int makes scalar points.
    """

    shape: int | tuple[int, ...] = static()

    @property
    def size(self) -> int:
        """The number of points."""
        return self.shape if isinstance(self.shape, int) else math.prod(self.shape)

    def point(self, index: ArrayLike) -> Array:
        """The vector with this number; leading axes are kept."""
        index = jnp.asarray(index)
        if isinstance(self.shape, int):
            return index
        entries = []
        for length in reversed(self.shape):
            index, entry = (
                jax.lax.div(index, index.dtype.type(length)),
                jax.lax.rem(index, index.dtype.type(length)),
            )
            entries.append(entry)
        return jnp.stack(entries[::-1], axis=-1)

    def index(self, point: Any) -> Array:
        """The number of a vector, or -1 if it is off the grid; leading axes are kept."""
        point = jnp.asarray(point)
        lengths = np.atleast_1d(self.shape)
        entries = point[..., None] if isinstance(self.shape, int) else point
        if entries.shape[-1:] != lengths.shape or not jnp.issubdtype(point.dtype, jnp.integer):
            raise ValueError(
                f"a point of the grid {self.shape} must be {len(lengths)} integers, "
                f"not {point.dtype}{list(point.shape)}; a step returns (next state, reward)"
            )
        index, inside = jnp.int32(0), jnp.bool_(True)
        for i, length in enumerate(lengths.tolist()):
            index = index * length + entries[..., i].astype(jnp.int32)
            inside &= (entries[..., i] >= 0) & (entries[..., i] < length)
        return jnp.where(inside, index, -1)


def from_function(
    step: Callable[[Array, Array, Any], tuple[Any, ArrayLike]],
    states: int | tuple[int, ...],
    actions: int | tuple[int, ...],
    events: Any,
    probabilities: ArrayLike | Callable[[Array, Array], ArrayLike],
    *,
    allowed: Callable[[Array, Array], ArrayLike] | None = None,
    terminal: Callable[[Array], ArrayLike] | None = None,
    terminal_value: ArrayLike | Callable[[Array], ArrayLike] | None = None,
    dead_ends: bool = False,
    normalize: bool = False,
) -> MDP:
    """A model whose transitions are computed as they are needed, so memory is of order S x A.

    The functions are written in JAX, for one state, action and event. They may close over
    parameters, in which the model can be differentiated and vmapped.

    Args:
        step: `step(state, action, event) -> (next state, reward)`.
        states: The shape of the `Grid` of states: an int for scalars, a tuple for vectors.
        actions: The same for the actions.
        events: An array with one event in each row.
        probabilities: One for each event, or a function of (state, action) that gives them.
        allowed: `allowed(state, action) -> bool`.
        terminal: `terminal(state) -> bool`.
        terminal_value, dead_ends, normalize: As in `MDP`. The first may be a function of the state.
    """
    state_grid, action_grid = _grid(states, "states"), _grid(actions, "actions")
    events = as_owned(events)
    if events.ndim == 0:
        raise ValueError(f"events must list the events, as np.arange({events}) does")
    if not all(f is None or callable(f) for f in (allowed, terminal)):
        raise TypeError("allowed and terminal must be functions, such as lambda state: state == 0")
    shape = state_grid.size, action_grid.size, len(events)
    refuse_oversize(
        "the table of rewards", shape[:2], jnp.result_type(float).itemsize, "use a smaller grid"
    )

    def outcomes(s: Array, a: Array) -> tuple[Array, Array, Array]:
        state, action = state_grid.point(s), action_grid.point(a)
        p = probabilities(state, action) if callable(probabilities) else probabilities
        p = as_probabilities(p, "probabilities")
        if p.shape != shape[2:]:
            raise ValueError(f"{len(events)} events need as many probabilities, not {p.shape}")

        def outcome(event: Array) -> tuple[Array, Array]:
            following, reward = step(state, action, event)
            return state_grid.index(following), as_floats(reward, "the reward")

        successors, rewards = jax.vmap(outcome)(events)
        return successors, p.astype(jnp.result_type(p, rewards)), rewards

    def summary(s: Array, a: Array) -> tuple[Array, Array, Array, Array | None]:
        """The mean reward, its error, how far in the numbering the pair may go, and its mask."""
        successors, p, rewards = outcomes(s, a)
        mask = allowed and jnp.asarray(allowed(state_grid.point(s), action_grid.point(a)), bool)
        moves = jnp.where((p > 0) & (successors >= 0), abs(successors - s), 0)
        rewards = rewards if mask is None else jnp.where(mask, rewards, -jnp.inf)
        return *mean_reward(shares(p) if normalize else p, rewards), moves.max(), mask

    def at_each_state(function: Any) -> Any:
        if not callable(function):
            return function
        # Waiting, since the function may read NumPy arrays that the caller goes on to change.
        points = state_grid.point(jnp.arange(state_grid.size))
        return jax.block_until_ready(jax.vmap(function)(points))

    zero = jnp.int32(0)
    # What the functions close over becomes the model's data, so that JAX can transform it.
    traced = _owning(jax.make_jaxpr(outcomes)(zero, zero))
    parameters = tuple(traced.consts)
    # From JAX 0.12 a program holds its constants. Traced again with them as arguments, it has none.
    opened = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, traced.jaxpr))
    program = opened(parameters, zero, zero)
    row, paid = (functools.partial(_evaluate, program, part) for part in (PROBABILITIES, REWARDS))
    grids = state_grid.shape, action_grid.shape
    P = Computed(parameters, None, row, shape, grids, parameters[0].ndim if parameters else 0)
    R, error, moves, mask = jax.jit(lambda: over_pairs(summary, shape))()
    if is_concrete(moves):
        P = P.replace(longest_move=int(np.asarray(moves).max()))
    return MDP(
        P,
        R,
        mask=mask,
        terminal=at_each_state(terminal),
        terminal_value=at_each_state(terminal_value),
        dead_ends=dead_ends,
        normalize=normalize,
        reward_error=error,
        outcome_rewards=OutcomeRewards(function=paid) if len(events) > 1 else None,
    )


def _owning(part: Any) -> Any:
    """A part of a program, with copies of the arrays in it: they may be views of the caller's."""
    if isinstance(part, Literal):
        return Literal(copy.deepcopy(part.val), part.aval)
    if isinstance(part, ClosedJaxpr):
        return ClosedJaxpr(_with_owning_steps(part.jaxpr), list(map(_copied, part.consts)))
    return _with_owning_steps(part) if isinstance(part, Jaxpr) else part


def _copied(constant: Any) -> Array:
    is_key = jnp.issubdtype(constant.dtype, jax.dtypes.prng_key)
    return as_owned(np.asarray(constant)) if is_concrete(constant) and not is_key else constant


def _with_owning_steps(jaxpr: Any) -> Any:
    def own(tree: Any) -> Any:
        return jax.tree.map(_owning, tree)

    steps = [x.replace(invars=own(x.invars), params=own(x.params)) for x in jaxpr.eqns]
    return jaxpr.replace(eqns=steps, outvars=own(jaxpr.outvars))


def _evaluate(program: Any, part: int, state: Array, action: Array, *parameters: Array) -> Any:
    """The next states of a pair, with their probabilities or their rewards."""
    results = jax.core.eval_jaxpr(program.jaxpr, program.consts, *parameters, state, action)
    return results[0], results[part]


def _grid(shape: int | tuple[int, ...], name: str) -> Grid:
    lengths = np.asarray(shape)
    if not isinstance(shape, tuple) and lengths.ndim:
        raise ValueError(
            f"{name} is a count, or a tuple of counts for vectors, not a list of values; "
            "number them from 0, and look the values up in the step function"
        )
    if lengths.ndim > 1 or lengths.dtype.kind not in "iu" or not lengths.size or lengths.min() < 1:
        raise ValueError(f"{name} must be a positive int or a tuple of them, not {shape!r}")
    grid = Grid(tuple(lengths.tolist()) if lengths.ndim else int(lengths))
    if grid.size > np.iinfo(np.int32).max:
        raise ValueError(f"{grid.size:,} {name} are more than the limit of 2**31 - 1")
    return grid
