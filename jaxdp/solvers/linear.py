"""Solving a policy's system by the cheapest means that works.

Sweeps come first, because they are safe and on a fast-mixing chain nothing beats them. When they
slow down BiCGSTAB takes over. When that has cost as much as a direct solve would, the direct solve
is made, and is preferred from then on.
"""

import enum
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.arrays import scrambled
from jaxdp.core.batching import in_chunks
from jaxdp.core.control import repeat, when
from jaxdp.core.kernel import is_tiny
from jaxdp.core.rounding import default_tolerance, roundoff
from jaxdp.solvers.direct import direct_cost, solve_directly
from jaxdp.solvers.iterative import BLOCK, bicgstab, sweeps
from jaxdp.solvers.system import System

FEW_STATES = 12, 64  # up to here a direct solve is always the cheapest: on a CPU, on a GPU
SLOW = 0.6  # sweeps are slow when a block of them leaves more than this of the residual
KRYLOV_BUDGET = 32  # with fewer products to spend, BiCGSTAB is not worth starting
MOST_BUDGET = 1 << 16
WORST_ERROR = 0.01  # relative; an exact solve that may be further off than this has failed


class Means(enum.IntEnum):
    """What to try on the next system."""

    ANY = 0
    SWEEPS = 1
    DIRECT = 2


class Effort(NamedTuple):
    """How many products the next solve may spend, and on what."""

    budget: Array
    means: Array


class Correction(NamedTuple):
    """An approximate solution, the norm of its residual, and what to try next."""

    x: Array
    left: Array
    means: Array


@functools.partial(jax.jit, static_argnames="always_direct")
def approximate(
    system: System, b: Array, target: Array, effort: Effort, always_direct: bool = False
) -> Correction:
    """Solve until the residual is within `target`, or the budget is spent."""
    S, cost = len(b), direct_cost(system)

    def directly(needed: Array, old: Correction) -> Correction:
        x = solve_directly(system, b, needed)
        solved = jnp.isfinite(x).all()
        means = jnp.where(solved, jnp.int32(Means.DIRECT), jnp.int32(Means.SWEEPS))
        return Correction(jnp.where(solved, x, old.x), jnp.where(solved, 0, old.left), means)

    if always_direct or FEW_STATES[jax.default_backend() != "cpu"] >= S:
        one_sweep = system.from_sweeps(system.to_sweeps(b))
        return directly(target < jnp.inf, Correction(one_sweep, system.norm(b), effort.means))
    if is_tiny(S):
        # Here a budget would save little. Sweeps go on if they are on course to be the cheaper.
        result = _iterate(system, b, target, Effort(jnp.int32(cost), effort.means))
        needed = result.left > target
        return when(needed, functools.partial(directly, needed), result)

    iterate = in_chunks(
        _iterate_if_needed if system.chain.is_dense else _iterate,
        4 * S * (system.chain.is_dense * S + 24),
    )
    if cost is None:
        return iterate(system, b, target, effort)
    affordable = effort.budget >= cost
    preferred = affordable & (effort.means == Means.DIRECT) & (target < jnp.inf)
    budget = jnp.where(preferred, 0, jnp.minimum(effort.budget, cost))
    result = iterate(system, b, target, Effort(budget, effort.means))
    needed = preferred | (affordable & (result.left > target))
    return when(needed, functools.partial(directly, needed), result)


@jax.jit
def _iterate_if_needed(system: System, b: Array, target: Array, effort: Effort) -> Correction:
    """Gathering a dense chain is costly enough to skip for a chunk of finished members."""
    nothing = Correction(jnp.zeros_like(b), jnp.zeros_like(target), effort.means)
    needed = (target < jnp.inf) & (effort.budget > 0)
    return when(needed, lambda _: _iterate(system, b, target, effort), nothing)


@jax.jit
def _iterate(system: System, b: Array, target: Array, effort: Effort) -> Correction:
    size = system.norm(b)
    size = jnp.where(size > 0, size, 1)
    narrow = system.narrow()
    rhs = narrow.to_sweeps((b / size).astype(narrow.dtype))
    wanted = (target / size).astype(narrow.dtype)
    reachable = jnp.maximum(wanted, 32 * roundoff(narrow.dtype))

    if not is_tiny(len(b)):
        may_switch = (effort.means != Means.SWEEPS) & (effort.budget >= KRYLOV_BUDGET)
        swept = sweeps(narrow, rhs, reachable, effort.budget, jnp.where(may_switch, SLOW, jnp.inf))
        switch = may_switch & (swept.left > reachable) & (swept.spent < effort.budget)
        budget = jnp.where(switch, effort.budget, 0)
        x, left, _ = when(switch, lambda x: bicgstab(narrow, rhs, x, reachable, budget), swept)
        in_vain = switch & (left > jnp.maximum(reachable, swept.left / 2))
        means = jnp.where(in_vain, jnp.int32(Means.SWEEPS), jnp.int32(Means.ANY))
    else:
        on_course = reachable ** (BLOCK / effort.budget.astype(narrow.dtype))
        (x, left, _), means = sweeps(narrow, rhs, reachable, effort.budget, on_course), effort.means
    left = jnp.where(left <= reachable, jnp.minimum(size * left, target), size * left)
    return Correction(size * system.from_sweeps(x.astype(b.dtype)), left, means)


def solve_exactly(system: System, b: Array, needed: Array | bool = True) -> tuple[Array, Array]:
    """The solution to about the precision of b, and whether its true residual confirms that."""
    workspace = b.dtype.itemsize * len(b) * (system.chain.is_dense * 2 * len(b) + 24)
    return in_chunks(_refine, workspace, tiny=is_tiny(len(b)))(system, b, jnp.asarray(needed))


class _Refinement(NamedTuple):
    x: Array
    residual: Array
    left: Array
    effort: Effort
    idle: Array


@jax.jit
def _refine(system: System, b: Array, needed: Array) -> tuple[Array, Array]:
    system, u, start = system.compact().with_rare_moves(), roundoff(b.dtype), system.norm(b)

    def size(x: Array) -> Array:
        return system.norm(jnp.where(system.moving, x, 0)) + start

    def passable(state: _Refinement) -> Array:
        rounding = 8 * (system.chain.error + 4) * u * size(state.x)
        return state.left <= jnp.maximum(rounding, default_tolerance(b.dtype) / 16 * start)

    def near_floor(state: _Refinement) -> Array:
        # The error is the residual times the horizon, so merely passable is no place to stop.
        roundoffs = 4 if system.is_average else 4 + system.chain.error / 2
        return state.left <= roundoffs * u * size(state.x)

    def aim(state: _Refinement) -> Array:
        return max(u / 4 if system.is_average else 4 * u, 1e-14) * size(state.x)

    def going(state: _Refinement) -> Array:
        patience = jnp.where(near_floor(state), 1, jnp.where(passable(state), 4, 12))
        return needed & (state.left > aim(state)) & (state.idle < patience)

    def improve(state: _Refinement) -> _Refinement:
        step = approximate(system, state.residual, aim(state) / 2, state.effort)
        x = state.x + step.x
        residual = system.residual(x, b)
        left = system.norm(residual)
        progress = left < jnp.where(passable(state), 0.7, 0.99) * state.left
        misled = step.left < left / 16  # float32 can't see this system's slow modes
        means = jnp.where(misled & ~progress, jnp.int32(Means.DIRECT), step.means)
        most = jnp.where(passable(state), MOST_BUDGET // 16, MOST_BUDGET)
        effort = Effort(jnp.minimum(2 * state.effort.budget, most), means)
        return _Refinement(x, residual, left, effort, jnp.where(progress, 0, state.idle + 1))

    first = Effort(jnp.int32(256), jnp.int32(Means.ANY))
    state = repeat(going, improve, _Refinement(jnp.zeros_like(b), b, start, first, jnp.int32(0)))
    # A small residual says little of x once the condition number nears 1 / u.
    trusted = passable(state) & (u * size(state.x) <= WORST_ERROR * start) & jnp.isfinite(start)
    if b.dtype == jnp.float32 and system.is_average:
        # See what noise the size of rounding does to the solution.
        noise = u * state.x * (scrambled(len(b)).astype(b.dtype) / 32768 - 1)
        target = jnp.where(needed & trusted, system.norm(noise) / 1000, jnp.inf)
        effort = state.effort._replace(budget=jnp.minimum(state.effort.budget, MOST_BUDGET // 16))
        effect = approximate(system, noise, target, effort).x
        trusted &= system.norm(effect) <= WORST_ERROR / 4 * system.norm(state.x)
    return state.x, trusted
