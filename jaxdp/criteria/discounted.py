"""Discounted reward."""

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import roundoff
from jaxdp.core.status import Status, status_if
from jaxdp.criteria.criterion import Criterion, ErrorBound, centred
from jaxdp.operators.bellman import Backup, BellmanOperator


class Discounted(Criterion[BellmanOperator]):
    """E sum_t gamma^t r_t, for gamma < 1."""

    def check(self, operator: BellmanOperator) -> Array:
        is_one = operator.discount.is_one & (not operator.discount.may_grow)
        return status_if(is_one, Status.TRACED_GAMMA_ONE)

    def bound(self, operator: BellmanOperator, backup: Backup) -> ErrorBound:
        return macqueen(operator, backup)


def macqueen(operator: BellmanOperator, backup: Backup) -> ErrorBound:
    """v* - v lies between the least and the greatest residual, over 1 - gamma."""
    (gain, residual), discount = centred(operator, backup), operator.discount
    low, high = (w + discount.level(gain) for w in (backup.least_w, backup.greatest_w))
    size, horizon = jnp.maximum(-low, high), discount.longest_horizon

    def accumulated(per_step: Array) -> Array:
        total = jnp.where(horizon < jnp.inf, per_step * horizon, jnp.inf)
        return total + 2 * roundoff(size.dtype) * size

    per_step = residual + backup.rounding_error + discount.error * size
    proven = accumulated(per_step + operator.summation_error(backup.w_norm))
    least_size = abs(jnp.clip(0, low, high))
    return ErrorBound(gain, proven, accumulated(per_step), residual, size, least_size, horizon)
