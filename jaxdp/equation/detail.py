"""Keeping ordinary states accurate beside a few with huge values, such as a trap that costs 1e7.

The error bound and the tolerance follow the largest value, and would let the others be anything.
So by default a run also goes on until each state's residual is small beside the usual reward, or
beside the rounding of that state's own value.
"""

import jax.numpy as jnp
from jax import Array

from jaxdp.core.arrays import extremes, sums
from jaxdp.core.rounding import default_tolerance, roundoff
from jaxdp.equation.problem import Point, Problem

SAMPLE = 1 << 14


def resolution(R: Array) -> Array:
    """The residual that is small beside the usual reward, whatever the largest are."""
    sizes = abs(R[:: max(R.size // SAMPLE, 1)]).ravel()
    counted = (sizes > 0) & (sizes < jnp.inf)
    count, total = sums(counted.astype(R.dtype), jnp.where(counted, sizes**-0.5, 0))
    return jnp.where(count > 0, default_tolerance(R.dtype) * (count / total) ** 2, jnp.inf)


def is_swamped(problem: Problem, point: Point) -> Array:
    """Whether the rounding of the largest values would hide the usual rewards."""
    if problem.resolution is None:
        return jnp.bool_(False)
    size = jnp.maximum(-point.bottom, point.top)
    return 4 * roundoff(size.dtype) * size > problem.resolution


def own_extremes(problem: Problem, point: Point) -> list[Array]:
    """The extremes of the residuals, each shrunk by the rounding that its state can't avoid.

    They grow instead where w is larger than the value, so that the level causes needless rounding.
    """
    v = point.w + problem.level(point.gain)
    give = 4 * roundoff(v.dtype) * (3 * abs(v) - abs(point.w))
    low, _, _, high = extremes(point.residual + give, point.residual - give)
    return [low, high]


def tie_slack(problem: Problem, point: Point, usual: Array) -> Array:
    """How far apart two tied actions may be: the `usual` slack, unless that is swamped."""
    if problem.resolution is None:
        return usual
    own = problem.noise(abs(point.w), abs(point.top_value - point.w) + abs(point.gain))
    return jnp.where(is_swamped(problem, point), jnp.minimum(own, usual), usual)
