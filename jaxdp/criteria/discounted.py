"""Discounted reward."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import roundoff
from jaxdp.core.status import Status, status_if
from jaxdp.criteria.criterion import Criterion, ErrorBound
from jaxdp.operators.bellman import Backup, BellmanOperator
from jaxdp.operators.resolution import resolution, resolved_extremes


class Discounted(Criterion[BellmanOperator]):
    """E sum_t gamma^t r_t, for gamma < 1."""

    def check(self, operator: BellmanOperator) -> Array:
        return status_if(operator.discount.is_one, Status.TRACED_GAMMA_ONE)

    def reduce(self, operator: BellmanOperator, needed: Array) -> tuple[Self, BellmanOperator]:
        return self, operator.replace(resolution=resolution(operator.R))

    def bound(self, operator: BellmanOperator, backup: Backup) -> ErrorBound:
        return macqueen(operator, backup, *resolved_extremes(operator, backup))


def macqueen(operator: BellmanOperator, backup: Backup, low: Array, high: Array) -> ErrorBound:
    """v* - v lies between the least and the greatest residual, over 1 - gamma.

    The estimate is their midpoint, but within the resolved extremes, `low` and `high`, so that the
    rounding of huge values doesn't move the others.
    """
    least, greatest, discount = backup.least_residual, backup.greatest_residual, operator.discount
    shift = jnp.clip(backup.mid_residual, jnp.minimum(low, high), jnp.maximum(low, high))
    gain, residual = backup.v.gain + shift, jnp.maximum(greatest - shift, shift - least)
    level = discount.level(gain)
    size = jnp.maximum(abs(backup.least_w + level), abs(backup.greatest_w + level))

    def accumulated(per_step: Array) -> Array:
        horizon = discount.longest_horizon
        total = jnp.where(horizon < jnp.inf, per_step * horizon, jnp.inf)
        return total + 2 * roundoff(size.dtype) * size

    per_step = residual + backup.rounding_error + discount.error * size
    proven = accumulated(per_step + operator.summation_error(backup.w_norm))
    return ErrorBound(gain, proven, accumulated(per_step), residual, high / 2 - low / 2, size)
