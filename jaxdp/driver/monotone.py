"""Value iteration from below, with directed rounding, for total reward in which no loop costs.

A player on a slippery lake can dawdle for 1e15 steps at no loss, so any margin per step adds up to
too much. This needs none. Values that only rise, rounded down, are earned by the policy that raised
them. Rounded up from there, they end with T v <= v, and so bound what any policy earns. Advantages
come from differences, so they are exactly 0 where the values are level, and there the rise stops.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import LENIENCY, default_tolerance, least_size, roundoff
from jaxdp.core.status import Status
from jaxdp.criteria.criterion import Criterion
from jaxdp.driver.run import Estimate
from jaxdp.driver.stopping import StoppingRule
from jaxdp.operators.bellman import BellmanOperator, Values
from jaxdp.operators.policy import DecisionRule
from jaxdp.xla.control import select, until_stable, varying
from jaxdp.xla.reductions import anywhere, magnitude

MOST_SWEEPS, MOST_READS = 10**6, 10**10  # the second counts entries of P


class Rise(NamedTuple):
    """`rule` earns `lower`. Those rise while `is_lower`, and then `upper` goes on alone."""

    lower: Array
    upper: Array
    rule: DecisionRule
    is_lower: Array
    is_done: Array
    sweeps: Array


def enclose(
    criterion: Criterion, operator: BellmanOperator, stopping: StoppingRule, old: Estimate
) -> Estimate:
    """The answer between the two, if the criterion has values to rise from."""
    start, zero = criterion.lowest_values(operator), jnp.zeros_like(old.v.gain)
    most_sweeps = min(MOST_SWEEPS, MOST_READS // (operator.R.size * operator.P.width))
    applies, first_rule = ~anywhere(start == -jnp.inf), criterion.safe_rule(operator) or old.rule

    def is_narrow(state: Rise) -> Array:
        # With prizes and pits, a value may be 0 by chance.
        pit = jnp.minimum(-start, magnitude(state.lower))
        sizes = jnp.maximum(abs(state.lower), pit) + least_size(zero.dtype)
        allowed = LENIENCY * default_tolerance(zero.dtype) * sizes
        return ~anywhere(
            state.upper - state.lower > jnp.where(stopping.has_tol, stopping.tol, allowed)
        )

    def sweep(state: Rise) -> tuple[Rise, Array]:
        v = Values(state.upper, zero)
        advantage, error = operator.advantages(v)
        equation, _ = criterion.with_margin(operator, v, zero, zero, zero)
        (least, greedy), (most, _) = (
            equation.decide(*equation.selection(advantage + x)) for x in (-error, error)
        )

        rise = jnp.maximum(least, 0)
        new = lax.optimization_barrier(v.w + rise)  # or XLA would take `new - w` to be `rise`
        new = jnp.where(new - v.w > rise, jnp.nextafter(new, -jnp.inf), new)
        # The least step up never passes the best neighbour, which would then have to follow.
        is_nudged = ~state.is_lower & (most > 0) & (new == v.w)
        new = jnp.where(is_nudged, jnp.maximum(jnp.nextafter(new, jnp.inf), new + most / 2), new)

        has_risen, count = new > v.w, state.sweeps + 1
        lower = jnp.where(state.is_lower, new, state.lower)
        rule, goes_on = select(has_risen & state.is_lower, greedy, state.rule), anywhere(has_risen)
        is_done = ~state.is_lower & ~anywhere(most > 0)
        state = Rise(lower, new, rule, state.is_lower & goes_on, is_done, count)
        return state, ~is_done & (count < most_sweeps) & is_narrow(state)

    first = Rise(start, start, first_rule, jnp.bool_(True), jnp.bool_(False), jnp.int32(0))
    last = until_stable(sweep, varying(first, old), applies)
    bound = magnitude(last.upper - last.lower) * (1 + 4 * roundoff(zero.dtype))
    is_within = last.is_done & is_narrow(last) & (~stopping.has_tol | (bound <= stopping.tol))
    status = jnp.where(is_within, jnp.int32(Status.CONVERGED), old.status)
    v = Values(last.lower, zero)
    return old._replace(v=v, rule=last.rule, error_bound=bound, loss_bound=bound, status=status)
