"""A solution that is known to be accurate, or none.

A small residual says little on a slow chain: the error is the residual times the time that the
chain takes to end, or to mix. So iteration counts only with a bound on that. Elimination without
subtraction needs none, and is used first where it is cheap, and otherwise when iteration fails.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import (
    LENIENCY,
    NEAR_ENOUGH,
    USUAL_ROUNDING,
    Horizon,
    default_tolerance,
    roundoff,
)
from jaxdp.linear.choice import Eliminator
from jaxdp.linear.refinement import FIRST_BUDGET, Goal, Refined, refine, workspace
from jaxdp.linear.system import LinearSystem
from jaxdp.xla.arrays import noise
from jaxdp.xla.batching import in_chunks, when_seldom
from jaxdp.xla.control import until_stable, varying
from jaxdp.xla.reductions import anywhere

FEW_STATES = 128  # up to here, long-run shares are worth having right however small they are
HIDDEN = 0.1  # of one state's share of a probe: no slow part of a chain can hide in less


class Verified(NamedTuple):
    """A solution, and whether its error is within about sqrt(eps), in relative norm."""

    x: Array
    is_accurate: Array


def solve_verified(system: LinearSystem, b: Array, needed: Array, by_state: Array) -> Verified:
    """Solve, if `needed`. With `by_state`, small entries are to be as accurate as large ones."""
    return in_chunks(_solve, workspace(system))(system, b, needed, by_state)


@jax.jit
def _solve(system: LinearSystem, b: Array, needed: Array, by_state: Array) -> Verified:
    system, goal = system.compact().with_rare_moves(), Goal(needed, by_state=by_state)
    eliminator, tolerance = Eliminator(system), default_tolerance(b.dtype)

    def or_else_eliminate(found: Verified) -> Verified:
        def eliminate(_: Verified, system: LinearSystem, b: Array) -> Verified:
            x = eliminator.solve(system, b)
            is_short = eliminator.error(system.least_delta) <= LENIENCY * tolerance
            return Verified(x, is_short & ~anywhere(~jnp.isfinite(x)))

        is_needed = needed & ~found.is_accurate
        return when_seldom(is_needed, eliminate, found, system, b, workspace=eliminator.workspace)

    if eliminator.is_trivial or (system.is_relative and len(b) <= FEW_STATES):
        return or_else_eliminate(Verified(b, jnp.bool_(False)))
    if system.horizon <= Horizon.MODERATE:
        found = refine(system, b, goal)
        is_within = _discounted_bound(system, found) <= LENIENCY * tolerance * system.norm(found.x)
        return Verified(found.x, found.is_acceptable & is_within)
    if not eliminator:
        return _iterate(system, b, goal, LENIENCY * tolerance, caution=1)
    goal = goal._replace(most_budget=max(2 * eliminator.cost, 4 * FIRST_BUDGET))
    # Rounding errors that all go one way add up to this much more than a probe's.
    caution = math.sqrt(len(b))
    return or_else_eliminate(_iterate(system, b, goal, NEAR_ENOUGH * tolerance, caution))


def _discounted_bound(system: LinearSystem, found: Refined) -> Array:
    """The error is at most the residual and its rounding, over 1 - gamma."""
    rounding = USUAL_ROUNDING * roundoff(system.dtype) * found.size
    return jnp.where(found.size > 0, (found.residual_norm + rounding) / system.least_delta, 0)


def _iterate(
    system: LinearSystem, b: Array, goal: Goal, tolerance: float, caution: float
) -> Verified:
    """Refine. Unless the discount bounds the error, a second solve, the probe, finds it.

    The probe's right side is the residual, with noise for its rounding.
    """
    u = roundoff(b.dtype)

    def solve_once(state: tuple[Verified, Array, Array]) -> tuple[tuple, Array]:
        (x, _), right_side, is_probe = state
        share = jnp.where(is_probe, HIDDEN / len(b), 0).astype(b.dtype)
        by_state = jnp.logical_and(goal.by_state, ~is_probe)
        own_goal = goal._replace(is_needed=True, share=share, by_state=by_state)
        found = refine(system, right_side, own_goal)

        x = jnp.where(is_probe, x, found.x)
        error = jnp.where(is_probe, system.norm(found.x), _discounted_bound(system, found))
        is_accurate = found.is_acceptable & (error <= tolerance * system.norm(x))

        rounding = jnp.where(system.moving, caution * USUAL_ROUNDING * u * noise(x), 0)
        terms = system.terms(x, b)  # a slow part may seem empty only because it is slow to fill
        probe = found.residual + rounding * (terms + terms.mean())
        needs_probe = found.is_acceptable & ~is_accurate & ~is_probe
        return (Verified(x, is_accurate), probe, jnp.bool_(True)), needs_probe

    start = varying(
        (Verified(b, jnp.bool_(False)), b, jnp.bool_(False)), (system, b, goal.by_state)
    )
    return until_stable(solve_once, start, jnp.asarray(goal.is_needed))[0]
