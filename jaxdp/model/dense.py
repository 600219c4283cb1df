"""Transitions stored as the full array P[s, a, s']."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.inputs import least_probability
from jaxdp.core.rounding import mean_error
from jaxdp.core.tree import static
from jaxdp.model.folds import Fold, Terms, finish, fold_last, shares
from jaxdp.model.transitions import Transitions
from jaxdp.xla.arrays import contract, pick, total
from jaxdp.xla.reductions import sums
from jaxdp.xla.thresholds import FEW_ACTIONS


class Dense(Transitions):
    """`scale[s, a]` is one over the row's total, 0 for a row of nothing usable, or None for 1."""

    P: Array
    scale: Array | None = None

    @property
    def width(self) -> int:
        return self.P.shape[-1]

    @property
    def is_dense(self) -> bool:
        return True

    def layout(self) -> tuple[tuple[int, ...], int, int]:
        return self.P.shape[:-3], self.P.shape[-3], self.P.shape[-2]

    def audit(self, states: int) -> list[Array]:
        is_negative = self.P < least_probability(self.P.dtype)
        row_total, negatives = sums(self.P, is_negative.astype(self.P.dtype))
        return [row_total, negatives > 0, jnp.zeros(row_total.shape, bool)]

    def with_scale(self, scale: Array) -> Transitions:
        return self.replace(scale=scale)

    def normalized(self) -> Transitions:
        return Dense(shares(self.P))

    def _scaled(self, table: Array) -> Array:
        return table if self.scale is None else _times(self.scale, table)

    def expect(self, v: Array) -> Array:
        return self._scaled(contract("sat,t->sa", self.P, v))

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        P, v = lax.optimization_barrier((self.P, v))  # or a loop would keep a copy of `P > 0`
        return finish(fold_last(P, terms(v[:, None, None], v[None, None]), how), how)

    def stay(self, states: int) -> Array:
        return self._scaled(jnp.diagonal(self.P, axis1=0, axis2=2).T)

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        return jnp.arange(self.width, dtype=jnp.int32), self.P[state, action]

    def restrict(self, policy: Array) -> Transitions:
        actions = self.P.shape[1]
        if policy.ndim == 1:
            rows = pick(self.P, policy)
            rows = rows if self.scale is None else _times(pick(self.scale, policy)[:, None], rows)
            return Matrix(rows)
        weights = self._scaled(policy)
        if actions <= FEW_ACTIONS:
            rows = total([_times(weights[:, a, None], self.P[:, a]) for a in range(actions)])
        else:
            rows = contract("sa,sat->st", weights, self.P)
        return Matrix(rows, mean_error(actions))


class Matrix(Transitions):
    """A policy's chain P[s, s'], with normalised rows.

    It isn't a `Dense` with one action because XLA copies an array of that shape between loops.
    """

    P: Array
    mixing_error: float = static(default=0.0)

    @property
    def width(self) -> int:
        return self.P.shape[-1]

    @property
    def error(self) -> float:
        return mean_error(self.width) + self.mixing_error

    @property
    def is_dense(self) -> bool:
        return True

    def expect(self, v: Array) -> Array:
        return contract("st,t->s", self.P, v)[:, None]

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        return Dense(self.P[:, None]).fold(terms, v, how)

    def stay(self, states: int) -> Array:
        return Dense(self.P[:, None]).stay(states)

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        return jnp.arange(self.width, dtype=jnp.int32), self.P[state]

    def restrict(self, policy: Array) -> Transitions:
        return self

    def narrow(self) -> tuple[Transitions, Any]:
        return self.astype(jnp.float32), jnp.float32

    def as_matrix(self, states: int, dtype: Any) -> Array:
        return self.P


def _times(weight: Array, values: Array) -> Array:
    """A product in which a weight of 0 hides the NaN of an ignored row."""
    return jnp.where(weight > 0, weight * values, 0)
