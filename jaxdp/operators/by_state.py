"""Getting small values right beside large ones.

Norms follow the largest value. Once the residual is down to that value's rounding, a run goes on
state by state: each residual is judged against its own state's size, and those that are mere
rounding are set to 0. The method then sees only what is left, and works down through the scales.
No common level is kept from there on, since it would round the small values away.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import USUAL_ROUNDING, default_tolerance, roundoff, underflow
from jaxdp.operators.bellman import Backup, BellmanOperator
from jaxdp.xla.arrays import lookup
from jaxdp.xla.reductions import anywhere, extremes

MOST_LEVEL = 4  # times a state's size; with more, its residual may hide in the level's rounding


class StateErrors(NamedTuple):
    """About the greatest error of any state, relative to its size, which is its value of |R|.

    Attributes:
        per_step: Times the horizon, this is such an error.
        by_rewards: So is this, whatever the horizon: the greatest residual over its reward.
    """

    per_step: Array
    by_rewards: Array

    def over(self, horizon: Array) -> Array:
        """The better of the two."""
        return jnp.fmin(self.per_step * horizon, self.by_rewards)


def resolve(operator: BellmanOperator, backup: Backup) -> tuple[Backup, StateErrors, Array]:
    """The backup without its rounding, its errors, and whether every state is down to rounding."""
    (w, gain), (rule, residual), u = backup.v, backup.greedy, roundoff(backup.best.dtype)
    level, residual = operator.discount.level(gain), operator.counted(residual)
    v = abs(operator.counted(w + level))
    step = operator.discount_of(rule)
    sizes = jnp.maximum(v, step(operator.chain(rule, w).expect(v)[:, 0]))
    if (more := operator.expectation.sizes(v, rule.policy)) is not None:
        sizes = jnp.maximum(sizes, more if rule.source is None else lookup(more, rule.source))
    sizes += jnp.where(step.is_one, abs(step.charge(gain)), 0) + operator.selection.least_size
    rounding = operator.arithmetic_error(sizes, abs(residual))

    usual = USUAL_ROUNDING * u * sizes
    is_left = abs(residual) > jnp.minimum(rounding, 2 * usual + underflow(w.dtype))
    error = jnp.where(is_left | (sizes > underflow(w.dtype) / u), abs(residual) + usual, 0)
    error += jnp.where(abs(level) > MOST_LEVEL * sizes, abs(level), 0)
    rewards = abs(operator.rewards(rule))
    if rule.stops is not None:
        rewards = jnp.where(rule.stops, sizes, rewards)

    def ratio(size: Array) -> Array:
        return jnp.where(error > 0, error / size, 0)

    left = jnp.where(is_left, residual, 0)
    low, high, least_rounding, _, least, most, _, per_step, _, by_rewards = extremes(
        left,
        jnp.where(is_left, rounding, backup.rounding_error),
        jnp.where(sizes > 0, sizes, jnp.maximum(backup.w_norm, underflow(w.dtype))),
        ratio(sizes),
        ratio(rewards),
    )
    # A value that is e^n times less than the largest may come from n horizons away.
    errors = StateErrors(
        jnp.maximum(per_step, u) * (1 + jnp.log(most) - jnp.log(least)), by_rewards
    )
    backup = backup.replace(
        greedy=backup.greedy._replace(residual=left),
        least_residual=low,
        greatest_residual=high,
        rounding_error=least_rounding,
    )
    return backup, errors, ~anywhere(error > rounding + usual)


def spans_many_scales(sizes: Array) -> Array:
    """Whether the rounding of the largest is beyond the tolerance of another that isn't 0."""
    sizes = jnp.where(sizes < jnp.inf, sizes, 0)
    least, _, _, most = extremes(jnp.where(sizes > 0, sizes, jnp.inf), sizes)
    return USUAL_ROUNDING * roundoff(sizes.dtype) * most > default_tolerance(sizes.dtype) * least
