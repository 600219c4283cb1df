"""Transitions made from others: under a policy, or with terminal states."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import mean_error
from jaxdp.model.band import Band
from jaxdp.model.folds import Fold, Terms, finish, fold_last, normalised
from jaxdp.model.transitions import Transitions
from jaxdp.xla.arrays import lookup, pick


class Wrapper(Transitions):
    """Transitions that are other transitions, changed a little."""

    P: Transitions

    @property
    def width(self) -> int:
        return self.P.width

    @property
    def error(self) -> float:
        return self.P.error

    @property
    def is_dense(self) -> bool:
        return self.P.is_dense

    @property
    def is_costly(self) -> bool:
        return self.P.is_costly

    def narrow(self) -> tuple[Transitions, Any]:
        P, dtype = self.P.narrow()
        return self.replace(P=P), dtype

    def banded(self, states: int) -> Band | None:
        return self.P.banded(states)


class Followed(Wrapper):
    """The chain of a policy, int [S] or float [S, A], on top of any transitions."""

    policy: Array

    @property
    def width(self) -> int:
        return self.P.width * (self.policy.shape[1] if self.policy.ndim == 2 else 1)

    @property
    def error(self) -> float:
        return self.P.error + (mean_error(self.policy.shape[1]) if self.policy.ndim == 2 else 0)

    @property
    def is_costly(self) -> bool:
        return True

    def _combine(self, tables: Sequence[Array], how: Fold) -> list[Array]:
        if self.policy.ndim == 1:
            return [pick(table, self.policy)[:, None] for table in tables]
        if how != "max":  # an ignored row may hold NaN
            tables = [jnp.where((self.policy > 0) | jnp.isfinite(x), x, 0) for x in tables]
        return [x[:, None] for x in finish(fold_last(self.policy, tables, how), how)]

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        return self._combine(self.P.fold(terms, v, how), how)

    def expect(self, v: Array) -> Array:
        return self._combine([self.P.expect(v)], "mean")[0]

    def stay(self, states: int) -> Array:
        return self._combine([self.P.stay(states)], "mean")[0]

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        if self.policy.ndim == 1:
            return self.P.row(state, self.policy[state])
        actions = jnp.arange(self.policy.shape[1])
        successors, p = jax.vmap(self.P.row, (None, 0))(state, actions)
        return successors.ravel(), (self.policy[state, :, None] * normalised(p)).ravel()

    def restrict(self, policy: Array) -> Transitions:
        return self.compact()

    def compact(self) -> Transitions:
        return self.P.restrict(self.policy)


class Absorbing(Wrapper):
    """Any transitions, with the rows of terminal states replaced by self-loops."""

    terminal: Array

    def _loop(self, at_terminal: Array, table: Array) -> Array:
        return jnp.where(self.terminal[:, None], at_terminal[:, None].astype(table.dtype), table)

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        return list(map(self._loop, terms(v, v), self.P.fold(terms, v, how)))

    def expect(self, v: Array) -> Array:
        return self._loop(v, self.P.expect(v))

    def stay(self, states: int) -> Array:
        return self._loop(jnp.ones(states), self.P.stay(states))

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        successors, p = self.P.row(state, action)
        ended = self.terminal[state]
        certain = (jnp.arange(len(p)) == 0).astype(p.dtype)
        return jnp.where(ended, state, successors), jnp.where(ended, certain, p)

    def restrict(self, policy: Array) -> Transitions:
        return self.replace(P=self.P.restrict(policy))

    def as_matrix(self, states: int, dtype: Any) -> Array:
        loops = jnp.eye(states, dtype=dtype)
        return jnp.where(self.terminal[:, None], loops, self.P.as_matrix(states, dtype))

    def sole_successor(self) -> Array | None:
        following = self.P.sole_successor()
        if following is None:
            return None
        return jnp.where(self.terminal, jnp.arange(len(following), dtype=jnp.int32), following)


class Redirected(Wrapper):
    """A chain in which state s has the row of `source[s]`, for its linear system."""

    source: Array

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        return [lookup(table, self.source) for table in self.P.fold(terms, v, how)]

    def expect(self, v: Array) -> Array:
        return lookup(self.P.expect(v)[:, 0], self.source)[:, None]

    def expect_change(self, v: Array) -> Array:
        return lookup(self.P.expect_change(v), self.source) + (lookup(v, self.source) - v)[:, None]

    def stay(self, states: int) -> Array:
        own_row = self.source == jnp.arange(states, dtype=jnp.int32)
        return jnp.where(own_row[:, None], self.P.stay(states), 0)

    def compact(self) -> Transitions:
        return self.replace(P=self.P.compact())

    def as_matrix(self, states: int, dtype: Any) -> Array:
        return lookup(self.P.as_matrix(states, dtype), self.source)

    def sole_successor(self) -> Array | None:
        following = self.P.sole_successor()
        return None if following is None else lookup(following, self.source)
