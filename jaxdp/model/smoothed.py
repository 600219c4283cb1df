"""Sparse transitions mixed with a uniform draw, as a prior makes them, without a dense row."""

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import mean_error
from jaxdp.model.band import Band
from jaxdp.model.folds import LOWEST, Fold, Terms
from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Followed
from jaxdp.xla.arrays import pick

LONGEST_SUM = 1024  # a longer one goes in blocks, and rounds no more


class Smoothed(Transitions):
    """A pair moves by P with chance `kept[s, a]`, and to any state alike with `spread[s, a]`."""

    P: Transitions
    kept: Array
    spread: Array

    @property
    def width(self) -> int:
        return self.P.width + self.spread.shape[-2]

    @property
    def error(self) -> float:
        return self.P.error + mean_error(min(self.spread.shape[-2], LONGEST_SUM)) + 4

    def layout(self) -> tuple[tuple[int, ...], int, int]:
        *batch, S, A = self.spread.shape
        return tuple(batch), S, A

    def audit(self, states: int) -> list[Array]:
        total, negative, stray = self.P.audit(states)
        return [self.kept * total + self.spread, negative | (self.spread < 0), stray]

    def normalized(self) -> Transitions:
        return self

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        listed = self.P.fold(terms, v, how)
        if how == "max":
            anywhere = [jnp.where(self.spread > 0, x.max(), LOWEST) for x in terms(None, v)]
            return list(map(jnp.maximum, listed, anywhere))
        if how == "mean":
            anywhere = [x.astype(self.spread.dtype).mean() for x in terms(None, v)]
        else:  # by way of the mean
            there, onward = terms(v[:, None], v.mean()), terms(v.mean(), v)
            anywhere = [x + y.mean() for x, y in zip(there, onward, strict=True)]
        return [self.kept * x + self.spread * y for x, y in zip(listed, anywhere, strict=True)]

    def stay(self, states: int) -> Array:
        return self.kept * self.P.stay(states) + self.spread / states

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        (successors, p), S = self.P.row(state, action), len(self.spread)
        uniform = jnp.full(S, self.spread[state, action] / S)
        everywhere = jnp.arange(S, dtype=jnp.int32)
        return jnp.append(successors, everywhere), jnp.append(self.kept[state, action] * p, uniform)

    def restrict(self, policy: Array) -> Transitions:
        if policy.ndim == 2:
            return Followed(self, policy)
        kept, spread = (pick(x, policy)[:, None] for x in (self.kept, self.spread))
        return Smoothed(self.P.restrict(policy), kept, spread)

    def banded(self, states: int) -> Band | None:
        return None
