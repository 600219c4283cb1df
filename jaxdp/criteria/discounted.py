"""Discounted reward."""

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import roundoff
from jaxdp.core.status import Status, status_if
from jaxdp.criteria.criterion import Criterion, ErrorBound
from jaxdp.operators.bellman import Backup, BellmanOperator


class Discounted(Criterion[BellmanOperator]):
    """E sum_t gamma^t r_t, for gamma < 1."""

    def check(self, operator: BellmanOperator) -> Array:
        return status_if(operator.discount.is_one, Status.TRACED_GAMMA_ONE)

    def bound(self, operator: BellmanOperator, backup: Backup) -> ErrorBound:
        return macqueen(operator, backup)


def macqueen(operator: BellmanOperator, backup: Backup) -> ErrorBound:
    """v* - v lies between the least and the greatest residual, over 1 - gamma.

    The estimate is their midpoint. State by state it is v itself, unless that is sure to be off.
    """
    least, greatest, discount = backup.least_residual, backup.greatest_residual, operator.discount
    is_off = abs(jnp.clip(0, least, greatest)) > backup.rounding_error
    shift = jnp.where(operator.is_by_state & ~is_off, 0, backup.mid_residual)
    gain, residual = backup.v.gain + shift, jnp.maximum(greatest - shift, shift - least)
    low, high = (w + discount.level(gain) for w in (backup.least_w, backup.greatest_w))
    size, horizon = jnp.maximum(-low, high), discount.longest_horizon

    def accumulated(per_step: Array) -> Array:
        total = jnp.where(horizon < jnp.inf, per_step * horizon, jnp.inf)
        return total + 2 * roundoff(size.dtype) * size

    per_step = residual + backup.rounding_error + discount.error * size
    proven = accumulated(per_step + operator.summation_error(backup.w_norm))
    least_size = abs(jnp.clip(0, low, high))
    return ErrorBound(gain, proven, accumulated(per_step), residual, size, least_size, horizon)
