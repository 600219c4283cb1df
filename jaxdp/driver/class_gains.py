"""The best gain of each closed class, to its own size.

One solve takes all classes at once, but its bound suits only the largest gain. So the classes that
it leaves in doubt are scaled up, and solved again.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import LENIENCY, NEAR_ENOUGH, default_tolerance, least_size
from jaxdp.core.status import Status, first_failure, is_among
from jaxdp.criteria.classes import AnchoredOperator, ClassGains
from jaxdp.driver.certificate import REWARD_SHARE
from jaxdp.driver.problem import Settings
from jaxdp.driver.solve import search
from jaxdp.xla.arrays import pick
from jaxdp.xla.control import until_stable, varying
from jaxdp.xla.reductions import anywhere, best

MOST_SOLVES = 4  # each resolves gains that are a few digits smaller


class Within(NamedTuple):
    """The operator's fixed point. `errors` bound those of the gains, for each state's class."""

    w: Array
    policy: Array
    errors: Array
    iterations: Array
    status: Array


def solve_classes(operator: AnchoredOperator, settings: Settings, status: Array) -> Within:
    """The settings must not be strict."""
    R, tolerance = operator.R, default_tolerance(operator.R.dtype)

    def in_doubt(found: Within, sizes: Array) -> Array:
        return ~(found.errors <= jnp.where(settings.has_tol, settings.tol, tolerance * sizes))

    def solve(state: tuple[Within, Array, Array]) -> tuple[tuple[Within, Array, Array], Array]:
        old, scale, solves = state
        new = _solve_scaled(operator, scale, settings, status)
        is_better = (scale > 0) & ((new.errors < old.errors) | (solves == 0))
        w, policy, errors = (jnp.where(is_better, *x) for x in zip(new[:3], old[:3], strict=True))
        found = Within(w, policy, errors, old.iterations + new.iterations, new.status)

        sizes = abs(operator.gains(w)) + least_size(R.dtype)
        is_open = in_doubt(found, NEAR_ENOUGH * sizes)
        scale = jnp.ldexp(jnp.ones_like(w), -jnp.frexp(sizes + errors)[1])  # it rounds nothing
        goes_on = anywhere(is_open & is_better) & ~settings.has_tol & (solves + 1 < MOST_SOLVES)
        goes_on &= is_among(new.status, Status.CONVERGED, Status.PRECISION)
        return (found, jnp.where(is_open, scale, 0), solves + 1), goes_on

    zeros, never = jnp.zeros_like(R[:, 0]), jnp.int32(0)
    start = Within(zeros, jnp.zeros_like(operator.anchor), zeros + jnp.inf, never, status)
    found = until_stable(solve, varying((start, zeros + 1, never), operator), jnp.bool_(True))[0]

    # A gain may be 0 because rewards cancel or cease; then their usual size is what counts.
    usual = operator.class_mean(abs(operator.per_unit(pick(R, found.policy), found.policy)))
    sizes = LENIENCY * (abs(operator.gains(found.w)) + least_size(R.dtype))
    has_failed = anywhere(in_doubt(found, jnp.maximum(sizes, REWARD_SHARE * usual)))
    failure = jnp.where(has_failed, first_failure(found.status, Status.PRECISION), 0)
    return found._replace(status=first_failure(status, failure))


def _solve_scaled(
    operator: AnchoredOperator, scale: Array, settings: Settings, status: Array
) -> Within:
    """One solve. A scale of 0 leaves a class out."""
    R, error = operator.R, operator.reward_error
    scaled = operator.replace(
        R=jnp.where(R == -jnp.inf, R, R * scale[:, None]),
        reward_error=None if error is None else error * scale[:, None],
    )
    found = search(ClassGains(), scaled, settings, status)
    root, rule, _ = found.fixed_point

    # Where the best reward of every state is 0, so is the gain, exactly.
    top, greedy = best(R)
    is_idle = operator.class_mean(abs(top)) == 0
    w, errors = (jnp.where(is_idle, 0, x / scale) for x in (root.w, found.error_bound))
    return Within(
        w, jnp.where(is_idle, greedy, rule.policy), errors, found.iterations, found.status
    )
