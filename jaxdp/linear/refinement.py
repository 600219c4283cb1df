"""Iterative refinement: approximate solves, repeated on the true residual until it is rounding."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import roundoff
from jaxdp.linear.choice import solve_approximately
from jaxdp.linear.iterative import VECTORS
from jaxdp.linear.solver import MOST_BUDGET, Experience, Request
from jaxdp.linear.system import LinearSystem
from jaxdp.xla.batching import in_chunks
from jaxdp.xla.control import repeat, varying
from jaxdp.xla.fusion import together

FIRST_BUDGET = 256  # products; it doubles with each round
POLISHING_BUDGET = MOST_BUDGET // 16  # the most, once the residual is acceptable
FINEST = 1e-14  # relative; the last two digits of a double are not worth another round
MISLED = 16  # a solver that claims a residual this much too small can't see the slow modes
AIM, WORST = 4, 8  # roundoffs of the terms of a residual; the second for each that a row may lose

# What a round must leave of the residual to count as progress, and how many in a row may fail to,
# while the residual is large, acceptable, and near its floor.
PROGRESS, ACCEPTABLE_PROGRESS = 0.99, 0.7
PATIENCE, ACCEPTABLE_PATIENCE, FLOOR_PATIENCE = 12, 4, 1


class Goal(NamedTuple):
    """How far to refine.

    Attributes:
        share: A residual that is this part of b will do, even if it is above rounding.
        by_state: Whether each state's residual is to be within its own rounding.
        most_budget: Give up when a round would need more products than this.
    """

    is_needed: Array | bool = True
    share: Array | float = 0.0
    by_state: Any = None
    most_budget: int = 2 * MOST_BUDGET


class Refined(NamedTuple):
    """A solution and its residual.

    Attributes:
        size: The norm of the terms of the residual, to which its rounding is relative.
        is_acceptable: Whether the residual meets the goal, or rounding could explain it.
    """

    x: Array
    residual: Array
    residual_norm: Array
    size: Array
    is_acceptable: Array


class _State(NamedTuple):
    found: Refined
    unsolved: Array  # the residual that the next round works on
    least_norm: Array  # of those so far
    target: Array
    budget: Array
    experience: Experience
    idle: Array
    is_running: Array


def workspace(system: LinearSystem) -> int:
    """The bytes that refinement needs."""
    return system.dtype.itemsize * system.size * (system.chain.is_dense * 2 * system.size + VECTORS)


def solve_to_rounding(system: LinearSystem, b: Array) -> Array:
    """A solution whose residual is as small as can be had. That doesn't bound its error."""

    def solve(system: LinearSystem, b: Array) -> Array:
        return refine(system.compact().with_rare_moves(), b, Goal()).x

    return in_chunks(solve, workspace(system))(system, b)


@jax.jit
def refine(system: LinearSystem, b: Array, goal: Goal) -> Refined:
    """Refine from 0, for as long as that makes progress."""
    u, b_norm, row_error = roundoff(b.dtype), system.norm(b), system.chain.error
    aim, enough = max(AIM * u, FINEST), goal.share * b_norm

    def improve(state: _State) -> _State:
        request = Request(state.target / 2, jnp.minimum(state.budget, MOST_BUDGET))
        step = solve_approximately(system, state.unsolved, request, state.experience)
        x = state.found.x + step.x
        residual = system.residual(x, b)
        norm, size = system.norm(residual), system.norm(jnp.where(system.moving, x, 0)) + b_norm
        is_acceptable = norm <= jnp.maximum(max(WORST * (row_error + 4) * u, aim) * size, enough)
        is_near_floor = norm <= (AIM + row_error / 2) * u * size

        unsolved, left, target = residual, norm, jnp.maximum(aim * size, enough)
        if goal.by_state is not None:
            # Without the residuals that are mere rounding, each round gets to smaller states.
            is_rounding = abs(residual) <= max(aim, (AIM + row_error) * u) * system.terms(x, b)
            unsolved = jnp.where(goal.by_state & is_rounding, 0, residual)
            left = jnp.where(goal.by_state, system.norm(unsolved), norm)
            target = jnp.where(goal.by_state, aim * left, target)
            is_acceptable &= ~goal.by_state | (left == 0)
            is_near_floor &= ~goal.by_state

        was_acceptable = state.found.is_acceptable
        share = jnp.where(was_acceptable, ACCEPTABLE_PROGRESS, PROGRESS)
        has_progressed = left < share.astype(b.dtype) * state.least_norm
        idle = jnp.where(has_progressed, 0, state.idle + 1)
        patience = jnp.where(is_acceptable, ACCEPTABLE_PATIENCE, PATIENCE)
        patience = jnp.where(is_near_floor, FLOOR_PATIENCE, patience)

        is_misled = (MISLED * step.residual_norm < left) & ~has_progressed
        learnt = step.experience._replace(prefers_direct=step.experience.prefers_direct | is_misled)
        needs_more = ~has_progressed | (step.residual_norm > request.target)
        budget = jnp.where(needs_more, 2 * state.budget, state.budget)
        budget = jnp.minimum(budget, jnp.where(is_acceptable, POLISHING_BUDGET, 2 * MOST_BUDGET))
        is_running = (left > target) & (idle < patience) & (budget <= goal.most_budget)
        found = Refined(x, residual, norm, size, is_acceptable)
        least = jnp.where(has_progressed, left, state.least_norm)
        return together(_State(found, unsolved, least, target, budget, learnt, idle, is_running))

    start = _State(
        found=Refined(jnp.zeros_like(b), b, b_norm, b_norm, b_norm == 0),
        unsolved=b,
        least_norm=b_norm,
        target=jnp.maximum(aim * b_norm, enough),
        budget=jnp.int32(FIRST_BUDGET),
        experience=Experience.none(),
        idle=jnp.int32(0),
        is_running=goal.is_needed & (b_norm > 0),
    )
    return repeat(lambda state: state.is_running, improve, varying(start, (system, b))).found
