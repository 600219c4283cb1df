"""Transitions whose rows are spread over devices."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from jaxdp.core.tree import static
from jaxdp.model.band import Band
from jaxdp.model.folds import Fold, Terms
from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Wrapper


class Split(Wrapper):
    """P holds `padding` rows more than the model has states, so that each device has as many."""

    states: int = static()
    padding: int = static()
    sharding: NamedSharding = static()

    def _padded(self, table: Array) -> Array:
        return jnp.pad(table, [(0, self.padding)] + [(0, 0)] * (table.ndim - 1))

    def _own(self, table: Array) -> Array:
        return lax.with_sharding_constraint(table[: self.states], self.sharding)

    def layout(self) -> tuple[tuple[int, ...], int, int | None]:
        batch, _, actions = self.P.layout()
        return batch, self.states, actions

    def audit(self, states: int) -> list[Array]:
        return [self._own(table) for table in self.P.audit(states + self.padding)]

    def with_scale(self, scale: Array) -> Transitions:
        return self.replace(P=self.P.with_scale(self._padded(scale)))

    def normalized(self) -> Transitions:
        return self.replace(P=self.P.normalized())

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        return [self._own(table) for table in self.P.fold(terms, self._padded(v), how)]

    def expect(self, v: Array) -> Array:
        return self._own(self.P.expect(self._padded(v)))

    def stay(self, states: int) -> Array:
        return self._own(self.P.stay(states + self.padding))

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        return self.P.row(state, action)

    def restrict(self, policy: Array) -> Transitions:
        return self.replace(P=self.P.restrict(self._padded(policy)))

    def as_matrix(self, states: int, dtype: Any) -> Array:
        return self.P.as_matrix(states + self.padding, dtype)[:states, :states]

    def banded(self, states: int) -> Band | None:
        band = self.P.banded(states + self.padding)
        if band is None or band.order is None:
            return band
        return band.replace(order=band.order[jnp.argsort(band.order >= states)[:states]])

    def sole_successor(self) -> Array | None:
        following = self.P.sole_successor()
        return None if following is None else following[: self.states]
