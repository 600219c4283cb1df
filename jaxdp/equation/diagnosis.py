"""Recognising, from a guess that won't converge, that the problem has no answer."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.arrays import extremes, lookup
from jaxdp.core.rounding import roundoff
from jaxdp.core.status import Status, status_if
from jaxdp.equation.choice import weigh
from jaxdp.equation.graph import closed_part, may_enter
from jaxdp.equation.problem import Point, Problem


def diagnose(problem: Problem, point: Point, needed: Array, patience: Array) -> Array:
    """UNBOUNDED, GAIN_VARIES, or 0. A closed set's gain is a mean of its residuals."""
    R, decision = problem.R, point.decision
    policy = decision.policy
    if policy.ndim == 2:  # a soft policy leaves every loop, but perhaps too rarely to matter
        policy = jnp.where(policy > 64 * roundoff(R.dtype), policy, 0)
    chain = problem.P.restrict(policy)

    def acting(values: Array) -> Array:
        return values if decision.source is None else lookup(values, decision.source)

    def policy_leaks(outside: Array) -> Array:
        return acting(may_enter(chain, outside, R.dtype)[:, 0])

    if problem.ending is not None:
        stops = problem.ending.stop > -jnp.inf if decision.stops is None else decision.stops
        pays = acting(weigh(R, policy, problem.temperature)) > 0
        loop = closed_part(
            policy_leaks, needed & ~stops & (point.residual >= -point.noise), pays, patience
        )
        return status_if(problem.is_total & (loop & pays), Status.UNBOUNDED)

    def any_action_leaks(outside: Array) -> Array:
        return (may_enter(problem.P, outside, R.dtype) & (R != -jnp.inf)).any(1)

    # Every gain lies within the residuals, and within the rewards.
    least, most = extremes(weigh(R, policy, problem.temperature) - point.gain)
    low, high = jnp.maximum(point.low, least), jnp.minimum(point.high, most)

    def separates(share: Array) -> Array:
        """Whether the policy can stay above a line, while some states can't get up to it."""
        line = low + share * (high - low)
        rich = closed_part(
            policy_leaks, point.residual > line + point.noise, needed, patience
        ).any()
        below = rich & (point.residual < line - point.noise)
        return rich & closed_part(any_action_leaks, below, needed, patience).any()

    found = lax.map(separates, jnp.array([0.1, 0.5, 0.9], R.dtype))
    return status_if(needed & found, Status.GAIN_VARIES)
