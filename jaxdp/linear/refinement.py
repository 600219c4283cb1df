"""Iterative refinement: approximate solves, repeated on the true residual until it is rounding."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import default_tolerance, roundoff
from jaxdp.linear.choice import solve_approximately
from jaxdp.linear.iterative import VECTORS
from jaxdp.linear.solver import MOST_BUDGET, Experience, Request
from jaxdp.linear.system import LinearSystem
from jaxdp.xla.arrays import noise
from jaxdp.xla.batching import in_chunks
from jaxdp.xla.control import repeat

FIRST_BUDGET = 256  # products; it doubles with each round
POLISHING_BUDGET = MOST_BUDGET // 16  # the most, once the residual is acceptable
WORST_ERROR = 0.01  # relative; a solve that may be further off than this has failed
FINEST = 1e-14  # relative; the last two digits of a double are not worth another round
MISLED = 16  # a solver that claims a residual this much too small can't see the slow modes

# What a round must leave of the residual to count as progress, and how many in a row may fail to,
# while the residual is large, acceptable, and near its floor.
PROGRESS, ACCEPTABLE_PROGRESS = 0.99, 0.7
PATIENCE, ACCEPTABLE_PATIENCE, FLOOR_PATIENCE = 12, 4, 1


class _Refinement(NamedTuple):
    x: Array
    residual: Array
    residual_norm: Array
    size: Array  # of the terms of the residual, to which its rounding is relative
    budget: Array
    experience: Experience
    idle: Array


def solve_exactly(
    system: LinearSystem, b: Array, needed: Array | bool = True
) -> tuple[Array, Array]:
    """The solution to about the precision of b, and whether its true residual confirms that."""
    workspace = b.dtype.itemsize * len(b) * (system.chain.is_dense * 2 * len(b) + VECTORS)
    return in_chunks(_refine, workspace)(system, b, jnp.asarray(needed))


@jax.jit
def _refine(system: LinearSystem, b: Array, needed: Array) -> tuple[Array, Array]:
    system, u, b_norm = system.compact().with_rare_moves(), roundoff(b.dtype), system.norm(b)
    # In roundoffs of the size. The error is the residual times the horizon, which for relative
    # values nothing bounds, so those go furthest.
    worst_rounding = 8 * (system.chain.error + 4)
    floor, aim = (4, 1 / 4) if system.is_relative else (4 + system.chain.error / 2, 4)

    def target(state: _Refinement) -> Array:
        return max(aim * u, FINEST) * state.size

    def is_acceptable(state: _Refinement) -> Array:
        well_within_tolerance = default_tolerance(b.dtype) / 16 * b_norm
        return state.residual_norm <= jnp.maximum(
            worst_rounding * u * state.size, well_within_tolerance
        )

    def going(state: _Refinement) -> Array:
        patience = jnp.where(is_acceptable(state), ACCEPTABLE_PATIENCE, PATIENCE)
        patience = jnp.where(
            state.residual_norm <= floor * u * state.size, FLOOR_PATIENCE, patience
        )
        return needed & (state.residual_norm > target(state)) & (state.idle < patience)

    def improve(state: _Refinement) -> _Refinement:
        request = Request(target(state) / 2, state.budget)
        step = solve_approximately(system, state.residual, request, state.experience)
        x = state.x + step.x
        residual = system.residual(x, b)
        norm, size = system.norm(residual), system.norm(jnp.where(system.moving, x, 0)) + b_norm
        acceptable = is_acceptable(state)
        progress = norm < jnp.where(acceptable, ACCEPTABLE_PROGRESS, PROGRESS) * state.residual_norm
        misled = (MISLED * step.residual_norm < norm) & ~progress
        experience = step.experience._replace(
            prefers_direct=step.experience.prefers_direct | misled
        )
        budget = jnp.minimum(2 * state.budget, jnp.where(acceptable, POLISHING_BUDGET, MOST_BUDGET))
        idle = jnp.where(progress, 0, state.idle + 1)
        return _Refinement(x, residual, norm, size, budget, experience, idle)

    start = (
        jnp.zeros_like(b),
        b,
        b_norm,
        b_norm,
        jnp.int32(FIRST_BUDGET),
        Experience.none(),
        jnp.int32(0),
    )
    state = repeat(going, improve, _Refinement(*start))
    # A small residual says little of x once the condition number nears 1 / u.
    trusted = is_acceptable(state) & (u * state.size <= WORST_ERROR * b_norm) & (b_norm < jnp.inf)
    if b.dtype == jnp.float32 and system.is_relative:
        trusted &= _withstands_rounding(system, state, needed & trusted)
    return state.x, trusted


def _withstands_rounding(system: LinearSystem, state: _Refinement, needed: Array) -> Array:
    """Whether noise the size of rounding moves the solution by well under `WORST_ERROR`."""
    x = state.x
    rounding = roundoff(x.dtype) * x * noise(x)
    three_digits = jnp.where(needed, system.norm(rounding) / 1000, jnp.inf)
    budget = jnp.minimum(state.budget, POLISHING_BUDGET)
    request = Request(three_digits, budget)
    effect = solve_approximately(system, rounding, request, state.experience).x
    return system.norm(effect) <= WORST_ERROR / 4 * system.norm(x)
