"""Measures whose worst case tilts the row by exp(-aversion * z)."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import LENIENCY, default_tolerance, faint, roundoff
from jaxdp.core.tree import static
from jaxdp.risk.measure import Measure, Rule
from jaxdp.risk.polyhedral import L1
from jaxdp.xla.arrays import rounded
from jaxdp.xla.control import batch_max, varying
from jaxdp.xla.rows import row_least, row_sum
from jaxdp.xla.unroll import unrolled

MOST_EXPONENT = 60.0  # a sum of such powers of e fits float32, with room for the centre's rounding
LEAST_EXPONENT = -1000.0  # its power underflows, and its square doesn't overflow
# In the search for KL's aversion: the longest step, the steps that needn't halve, and all steps
LEAP, TRUSTED, MOST_STEPS = 2.0, 16, 128


class Tilt(NamedTuple):
    """-log E exp(-aversion z) / aversion, and its gradient."""

    value: Array
    weights: Array


def _exponents(z: Array, p: Array, aversion: Array) -> tuple[Array, Array, Array, Array]:
    """A centre c; x = aversion (c - z); log E exp(x); and the tilted row. The aversion is above 0.

    The centre is the mean, which rounds least, unless that would overflow.
    """
    centre = jnp.minimum(row_sum(p * z), row_least(z, p > 0) + MOST_EXPONENT / aversion)
    centre = lax.stop_gradient(centre)
    x = jnp.clip(aversion * (centre - z), LEAST_EXPONENT, 1.25 * MOST_EXPONENT)
    terms, excess = p * jnp.exp(x), row_sum(p * jnp.expm1(x))
    total, is_near_one = row_sum(terms), excess > -0.5
    logarithm = jnp.where(is_near_one, jnp.log1p(jnp.where(is_near_one, excess, 0)), jnp.log(total))
    return centre, x, logarithm, terms * (1 / total)


def tilt(z: Array, p: Array, aversion: Array) -> Tilt:
    """For an aversion above 0."""
    centre, _, logarithm, weights = _exponents(z, p, aversion)
    return Tilt(centre - logarithm / aversion, weights)


def _spread(z: Array, p: Array) -> tuple[Array, Array]:
    """The least outcome that is possible, and the distance to the greatest."""
    least = row_least(z, p > 0)
    return least, -row_least(-z, p > 0) - least


class Entropic(Measure):
    """-log E exp(-aversion z) / aversion: the certainty equivalent of exponential utility.

    An aversion of 0 is the mean. One below 0 seeks risk, and so does `optimistic`.
    """

    aversion: Any
    optimistic: bool = static(default=False)
    fears_the_worst: ClassVar[bool] = True
    keeps_outcomes: ClassVar[bool] = True

    def _tilt(self, z: Array, p: Array) -> Tilt:
        a, mean = self.aversion, row_sum(p * z)
        is_slight = abs(a) * _spread(z, p)[1] <= roundoff(z.dtype) ** (1 / 3)
        sign = jnp.where(a < 0, -1, 1).astype(z.dtype)
        value, weights = tilt(sign * z, p, jnp.where(is_slight, 1, sign * a))

        # There the derivative in a would be lost in rounding, so the cumulants stand in.
        deviation = jnp.where(is_slight & (p > 0), z - mean, 0)
        x = a * deviation
        series = mean - row_sum(p * deviation * x * (1 / 2 - x / 6))
        nearly = p * (1 - x + (x * x - row_sum(p * x * x)) / 2)
        return Tilt(
            jnp.where(is_slight, series, sign * value), jnp.where(is_slight, nearly, weights)
        )

    def __call__(self, z: Array, p: Array) -> Array:
        return self._tilt(z, p).value

    def weights(self, z: Array, p: Array) -> Array:
        return self._tilt(z, p).weights

    def rules(self) -> list[Rule]:
        return [(jnp.isfinite(self.aversion), "the aversion is {aversion}; it must be finite")]

    @property
    def is_averse(self) -> Array:
        return self.aversion <= 0 if self.optimistic else self.aversion >= 0


class KL(Measure):
    """The worst row q with KL(q, p) <= radius, or if `optimistic` the best.

    That is the greatest, over aversions a, of the entropic measure less radius / a.
    """

    radius: Any
    optimistic: bool = static(default=False)
    fears_the_worst: ClassVar[bool] = True
    searches: ClassVar[bool] = True

    def _tilt(self, z: Array, p: Array) -> Tilt:
        least, spread = lax.stop_gradient(_spread(z, p))
        at_worst = jnp.where(z == least, lax.stop_gradient(p), 0)
        is_zero = jnp.less(self.radius, faint(z.dtype) ** 2)
        is_free = ~is_zero & (
            (self.radius >= -jnp.log(row_sum(at_worst))) | ~(1 / spread < jnp.inf)
        )
        is_binding = ~is_zero & ~is_free

        scale = jnp.where(1 / spread < jnp.inf, spread, 1)
        mean, radius = row_sum(rounded(p * z)), jnp.where(is_binding, self.radius, 1)
        centre = lax.optimization_barrier(lax.stop_gradient(mean))
        y = lax.optimization_barrier(jnp.where(p > 0, z - centre, 0) / scale)
        aversion = _aversion(y, p, radius, is_binding)
        value, weights = tilt(y, p, aversion)

        variance = row_sum(p * jnp.square(y - row_sum(p * y)))
        slight = jnp.sqrt(2 * jnp.where(is_zero & (variance > 0), self.radius, 1))
        slight *= jnp.sqrt(jnp.where(variance > 0, variance, 1))  # of infinite slope at radius 0
        at_zero = Tilt(mean - jnp.where(variance > 0, scale * slight, 0), p)
        at_worst /= row_sum(at_worst)
        binding = Tilt(centre + scale * (value - radius / aversion), weights)
        cases = zip(at_zero, (row_sum(at_worst * z), at_worst), binding, strict=True)
        return Tilt(*(jnp.where(is_zero, a, jnp.where(is_free, b, c)) for a, b, c in cases))

    def __call__(self, z: Array, p: Array) -> Array:
        return self._tilt(z, p).value

    def weights(self, z: Array, p: Array) -> Array:
        return self._tilt(z, p).weights

    rules = L1.rules


def _divergence(y: Array, p: Array, aversion: Array) -> tuple[Array, Array]:
    """KL(q, p) of the tilted row, and its slope in the logarithm of the aversion."""
    _, x, logarithm, q = _exponents(y, p, aversion)
    mean = row_sum(q * x)
    return mean - logarithm, row_sum(q * jnp.square(x - mean))


def _aversion(y: Array, p: Array, radius: Array, needed: Array) -> Array:
    """The one at which the divergence is the radius, for outcomes that span 1, about 0.

    Newton's method on the logarithms of both, which bisects where it would leave its bracket.
    """
    fixed_y, fixed_p, goal = lax.stop_gradient((y, p, radius))
    tolerance = default_tolerance(y.dtype)

    def step(state: Any) -> Any:
        t, low, high, last, count = state
        found = unrolled(_divergence, fixed_y, fixed_p, jnp.exp(t))
        divergence, slope = lax.optimization_barrier(found)
        low, high = jnp.where(divergence < goal, t, low), jnp.where(divergence < goal, high, t)
        newton = t + jnp.clip(jnp.log(goal / divergence) * (divergence / slope), -LEAP, LEAP)
        is_safe = (
            (newton >= low) & (newton <= high) & ((count < TRUSTED) | (abs(newton - t) < last / 2))
        )
        new = jnp.where(last > tolerance, jnp.where(is_safe, newton, low / 2 + high / 2), t)
        return new, low, high, abs(new - t), count + 1

    def is_unsettled(state: Any) -> Array:
        return batch_max(state[3] > tolerance) & (state[4] < MOST_STEPS)

    # Hoeffding's lemma gives the lower end. Beyond the upper one, the least outcome is all.
    low, high = jnp.log(8 * goal) / 2, jnp.full_like(goal, -jnp.log(roundoff(y.dtype) ** 2))
    guess = jnp.clip(jnp.log(2 * goal / row_sum(fixed_p * fixed_y * fixed_y)) / 2, low, high)
    first = jnp.where(needed, guess, 0), low, high, jnp.where(needed, high - low, 0)
    t = lax.while_loop(is_unsettled, step, (*varying(first, first), jnp.int32(0)))[0]

    # One more step, of length 0, carries the derivative.
    divergence, slope = _divergence(y, p, jnp.exp(t))
    is_off = needed & ~(
        abs(radius - divergence) <= LENIENCY * tolerance * jnp.maximum(jnp.exp(t), 1)
    )
    t += jnp.where(is_off, jnp.nan, 0).astype(t.dtype)  # a search that fails does so loudly
    miss = jnp.where(needed & (slope > faint(y.dtype)), radius - divergence, 0)
    slope = lax.stop_gradient(jnp.maximum(slope, faint(y.dtype)))
    return jnp.exp(t + (miss - lax.stop_gradient(miss)) / slope)
