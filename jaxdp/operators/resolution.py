"""Keeping ordinary states accurate beside a few with huge values, such as a trap that costs 1e7.

The error bound and the tolerance follow the largest value, and would let the others be anything.
So by default a run also goes on until each state's residual is small beside the usual reward, or
beside the rounding of that state's own value.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import default_tolerance, roundoff
from jaxdp.operators.bellman import USUAL_ROUNDING, Backup, BellmanOperator
from jaxdp.xla.reductions import extremes, rough_sums

SAMPLE = 1 << 14  # rewards, which are enough to tell the usual one


def resolution(R: Array) -> Array:
    """The residual that is small beside the usual reward: a power mean, which ignores the huge."""
    sizes = abs(R[:: max(R.size // SAMPLE, 1)]).ravel()
    counted = (sizes > 0) & (sizes < jnp.inf)
    count, total = rough_sums(counted.astype(R.dtype), jnp.where(counted, lax.rsqrt(sizes), 0))
    return jnp.where(count > 0, default_tolerance(R.dtype) * (count / total) ** 2, jnp.inf)


def resolved_extremes(operator: BellmanOperator, backup: Backup) -> tuple[Array, Array]:
    """The extremes of the residuals, each shrunk by the rounding that its state can't avoid.

    They grow instead where w is over three times the value: there the level causes the rounding.
    """
    w, residual = backup.v.w, operator.counted(backup.greedy.residual)
    v = w + operator.discount.level(backup.v.gain)
    unavoidable = USUAL_ROUNDING * roundoff(v.dtype) * (3 * abs(v) - abs(w))
    low, _, _, high = extremes(residual + unavoidable, residual - unavoidable)
    return low, high
