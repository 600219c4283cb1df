"""Transitions that a function computes each time they are needed."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.tree import static
from jaxdp.model.band import Band
from jaxdp.model.folds import Fold, Terms, audit_rows, finish, fold_last, shares
from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Followed
from jaxdp.xla.arrays import lookup
from jaxdp.xla.thresholds import chunk_bytes

MOST_CHUNK_BYTES = 1 << 30


class Computed(Transitions):
    """`outcomes(state, action, *parameters)` gives one row. `actions[s]` restricts to a policy.

    `grids` are the shapes of the grids of states and of actions.
    """

    parameters: tuple[Array, ...]
    actions: Array | None
    outcomes: Callable[..., tuple[Array, Array]] = static()
    shape: tuple[int, int, int] = static()
    grids: tuple[Any, Any] = static()
    parameter_rank: int = static(default=0)
    sharding: Any = static(default=None)
    longest_move: int | None = static(default=None)
    normalizes: bool = static(default=False)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model from a step function holds a program, which can't be pickled; pickle "
            "mdp.to_sparse(), or the arguments that it was built from"
        )

    def __deepcopy__(self, memo: Any = None) -> Self:
        return self  # it is immutable

    __copy__ = __deepcopy__

    @property
    def width(self) -> int:
        return self.shape[2]

    def layout(self) -> tuple[tuple[int, ...], int, int]:
        batch = self.parameters[0].shape[: -self.parameter_rank or None] if self.parameters else ()
        return batch, self.shape[0], self.shape[1]

    def astype(self, dtype: Any) -> Self:
        return self  # the function was traced for these parameters

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        action = action if self.actions is None else lookup(self.actions, state)
        pair = state.astype(jnp.int32), action.astype(jnp.int32)
        successors, p = self.outcomes(*pair, *self.parameters)
        return successors, shares(p) if self.normalizes else p

    def normalized(self) -> Transitions:
        return self.replace(normalizes=True)

    def audit(self, states: int) -> list[Array]:
        return over_pairs(
            lambda s, a: audit_rows(*self.row(s, a), states), self.shape, self.sharding
        )

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        def one_pair(state: Array, action: Array) -> list[Array]:
            successors, p = self.row(state, action)
            return finish(fold_last(p, terms(lookup(v, state), lookup(v, successors)), how), how)

        return over_pairs(one_pair, self.shape, self.sharding)

    def banded(self, states: int) -> Band | None:
        known = None if self.longest_move is None else Band.of(states, self.longest_move)
        return known or Band.guess(states)

    def restrict(self, policy: Array) -> Transitions:
        S, A, events = self.shape
        if A == 1:
            return self
        if policy.ndim == 2:
            return Followed(self, policy)
        return self.replace(actions=policy, shape=(S, 1, events))


def over_pairs(
    function: Callable[[Array, Array], Any], shape: tuple[int, int, int], sharding: Any = None
) -> Any:
    """`function(state, action)` for every pair, a chunk of states at a time, derivatives too."""
    S, A, events = shape
    actions = jnp.arange(A, dtype=jnp.int32)
    count = -(-S // max(min(chunk_bytes(), MOST_CHUNK_BYTES) // (8 * A * events), 1))
    size = -(-S // count)

    @jax.checkpoint
    def chunk(start: Array) -> Any:
        states = jnp.minimum(start + jnp.arange(size, dtype=jnp.int32), S - 1)
        states = states if sharding is None else lax.with_sharding_constraint(states, sharding)
        return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(states, actions)

    if count == 1:
        return chunk(jnp.int32(0))
    parts = lax.map(chunk, jnp.arange(count, dtype=jnp.int32) * size)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:S], parts)
