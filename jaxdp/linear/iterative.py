"""Sweeps, and when they slow down, BiCGSTAB."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.core.rounding import roundoff
from jaxdp.linear.bicgstab import bicgstab
from jaxdp.linear.solver import LEAST_KRYLOV_BUDGET, Correction, Experience, Request
from jaxdp.linear.sweeps import Attempt, block_of, sweeps
from jaxdp.linear.system import LinearSystem
from jaxdp.xla.batching import in_chunks
from jaxdp.xla.control import select, true_unless_batched, when
from jaxdp.xla.fusion import together
from jaxdp.xla.thresholds import SMALL_STATES

SLOW = 0.6  # sweeps are slow when a block of them leaves more than this of the residual
REACHABLE = 32  # roundoffs of b: iteration can't tell a smaller residual from its own rounding
VECTORS = 24  # about as many as the two methods keep


def solve_iteratively(
    system: LinearSystem, b: Array, request: Request, experience: Experience
) -> Correction:
    """Iterate until the residual is within the target, or the budget is spent."""
    S, is_dense = system.size, system.chain.is_dense
    workspace = np.dtype(np.float32).itemsize * S * (is_dense * S + VECTORS)  # once narrowed
    return in_chunks(_if_wanted if is_dense else _iterate, workspace)(
        system, b, request, experience
    )


def _if_wanted(
    system: LinearSystem, b: Array, request: Request, experience: Experience
) -> Correction:
    """Gathering a dense chain is costly enough to skip for a chunk of finished members."""
    nothing = Correction(
        jnp.zeros_like(b), jnp.full((), jnp.inf, b.dtype), jnp.bool_(False), experience
    )
    wanted = (request.target < jnp.inf) & (request.budget > 0)
    return when(wanted, lambda _: _iterate(system, b, request, experience), nothing)


@jax.jit
def _iterate(
    system: LinearSystem, b: Array, request: Request, experience: Experience
) -> Correction:
    # With b scaled to 1, a dense chain can be swept in float32.
    narrow, size, budget = system.narrow(), system.norm(b), request.budget
    size, dtype = jnp.where(size > 0, size, 1), narrow.dtype
    goal = jnp.maximum((request.target / size).astype(dtype), REACHABLE * roundoff(dtype))

    has_krylov = system.size > SMALL_STATES
    may_switch = (budget >= experience.krylov_budget) & ~experience.has_krylov_failed
    if has_krylov:
        most = jnp.inf if system.charges is None else jnp.where(system.deflation > 0, 1, jnp.inf)
        slowest = jnp.where(may_switch, SLOW, most).astype(dtype)
    else:  # go on only while on course to beat a direct solve
        slowest = goal ** (block_of(system) / budget.astype(dtype))
    size, goal, may_switch, slowest = together((size, goal, may_switch, slowest))
    swept, before = sweeps(
        narrow, narrow.to_sweeps((b / size).astype(dtype)), goal, budget, slowest
    )

    switch = may_switch & (swept.residual_norm > goal) & (swept.spent < budget)

    def try_krylov(_: object) -> tuple[Attempt, Array, Experience]:
        own_budget = jnp.where(true_unless_batched(switch), budget, 0)
        found = bicgstab(narrow, swept, before, goal, own_budget)
        is_taken = request.may_overshoot | (found.residual_norm <= goal)
        has_paid = is_taken & (found.residual_norm <= jnp.maximum(goal, swept.residual_norm / 2))
        least = jnp.where(has_paid, LEAST_KRYLOV_BUDGET, experience.krylov_budget)
        learnt = experience._replace(krylov_budget=least, has_krylov_failed=~has_paid)
        return select(is_taken, found, swept), is_taken, learnt

    outcome = swept, jnp.bool_(False), experience._replace(has_krylov_failed=jnp.bool_(False))
    found, may_overshoot, learnt = when(switch, try_krylov, outcome) if has_krylov else outcome
    norm = size * found.residual_norm.astype(b.dtype)
    norm = jnp.where(found.residual_norm <= goal, jnp.minimum(norm, request.target), norm)
    return Correction(
        size * system.from_sweeps(found.x.astype(b.dtype)), norm, may_overshoot, learnt
    )
