"""Worst cases over a polytope of distributions. Each gives mass to the worst outcomes first."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxdp.core.tree import static
from jaxdp.model.checks import SUM_TOLERANCE
from jaxdp.risk.measure import Measure, Rule
from jaxdp.xla.calculus import with_derivative_of
from jaxdp.xla.rows import first_least, mass_below, row_sum


def fill(z: Array, room: Array, mass: Array) -> Array:
    """Where `mass` goes, if each outcome takes up to its `room`, from the least z up."""
    left = mass - mass_below(z, room)
    # At a kink, rounding may leave two outcomes partly filled, or none. A derivative needs one.
    is_reached = (left >= 0) & (room > 0)
    is_last = first_least(-z[::-1], is_reached[::-1])[::-1]
    smooth = jnp.where(is_last, left, jnp.where(is_reached, room, 0))
    return with_derivative_of(jnp.clip(left, 0, room), smooth)


class Polyhedral(Measure):
    """The mean under the `weights`, which a subclass defines."""

    fears_the_worst: ClassVar[bool] = True

    def __call__(self, z: Array, p: Array) -> Array:
        return row_sum(self.weights(z, p) * z)


class L1(Polyhedral):
    """The worst row q with sum|q - p| <= radius, or if `optimistic` the best.

    Mass moves among the row's possible successors, or with `anywhere` to any state. If outcomes
    have their own rewards, one that the model doesn't list pays the pair's mean.
    """

    radius: Any
    optimistic: bool = static(default=False)
    anywhere: bool = static(default=False)

    def weights(self, z: Array, p: Array) -> Array:
        taken = fill(-z, p, jnp.where(self.radius < 2, self.radius / 2, 2))
        return (p - taken) + jnp.where(first_least(z, self.support(p)), row_sum(taken), 0)

    def rules(self) -> list[Rule]:
        return [(self.radius >= 0, "the radius is {radius}; it must be 0 or more")]


class CVaR(Polyhedral):
    """The mean of the worst `level` of the mass, or if `optimistic` of the best. 1 is the mean."""

    level: Any
    optimistic: bool = static(default=False)

    def weights(self, z: Array, p: Array) -> Array:
        # Counting from the nearer end keeps the digits of small probabilities.
        is_most = self.level > 0.5
        part = fill(jnp.where(is_most, -z, z), p, jnp.where(is_most, 1 - self.level, self.level))
        return jnp.where(is_most, p - part, part) / self.level

    def rules(self) -> list[Rule]:
        is_fine = (self.level > 0) & (self.level <= 1)
        return [(is_fine, "the level is {level}; it must be above 0, and at most 1")]


class Interval(Polyhedral):
    """The worst row q with lower <= q <= upper, or if `optimistic` the best.

    The bounds are shaped like the stored probabilities: a dense P, `Sparse.probabilities`, or the
    shock. For a model from SciPy matrices they are such matrices, with the same entries.
    """

    lower: Any
    upper: Any
    optimistic: bool = static(default=False)
    is_by_outcome: ClassVar[bool] = True

    def weights(self, z: Array, p: Array) -> Array:
        return _between(z, self.lower, self.upper)

    def support(self, p: Array) -> Array:
        return (self.upper > 0) & ((self.lower > 0) | (row_sum(jnp.clip(self.lower, 0, 1)) < 1))

    def rules(self) -> list[Rule]:
        least, most = (row_sum(jnp.clip(x, 0, 1)) for x in (self.lower, self.upper))
        is_ordered = (self.lower <= self.upper) & (self.upper >= 0) & (self.lower <= 1)
        return [
            (is_ordered, "no probability lies between lower={lower} and upper={upper}"),
            (least <= 1 + SUM_TOLERANCE, "the lower bounds sum to more than 1; lower some"),
            (most >= 1 - SUM_TOLERANCE, "the upper bounds sum to less than 1; raise some"),
        ]


class Linf(Polyhedral):
    """`Interval(p - radius, p + radius)` among the row's possible successors, for any kind of P."""

    radius: Any
    optimistic: bool = static(default=False)
    is_by_state: ClassVar[bool] = True

    def weights(self, z: Array, p: Array) -> Array:
        return _between(z, p - self.radius, jnp.where(p > 0, p + self.radius, 0))

    rules = L1.rules


def _between(z: Array, lower: Array, upper: Array) -> Array:
    lower, upper = (jnp.where(x >= 0, jnp.where(x <= 1, x, 1), 0) for x in (lower, upper))
    q = lower + fill(z, upper - lower, 1 - row_sum(lower))
    total = row_sum(q)  # the bounds may allow 1 only to within rounding
    return q * (1 / jnp.where(total > 0, total, 1))
