"""Solving a policy's system by the cheapest means that works.

Iteration comes first. When it has cost as much as a direct solve would, the direct solve is made,
and is preferred from then on.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.linear.doubling import Doubling
from jaxdp.linear.iterative import solve_iteratively
from jaxdp.linear.lu import LU
from jaxdp.linear.solver import Correction, DirectSolver, Experience, Request
from jaxdp.linear.system import LinearSystem
from jaxdp.xla.batching import when_seldom
from jaxdp.xla.control import select, when
from jaxdp.xla.fusion import together
from jaxdp.xla.reductions import anywhere
from jaxdp.xla.thresholds import SMALL_BUDGET, SMALL_STATES, few_states

DIRECT_SOLVERS: list[DirectSolver] = [Doubling(), LU()]


@jax.jit
def solve_approximately(
    system: LinearSystem, b: Array, request: Request, experience: Experience
) -> Correction:
    """Solve until the residual is within the target, or the budget is spent."""
    costs = {solver: cost for solver in DIRECT_SOLVERS if (cost := solver.cost(system))}
    if not costs:
        return solve_iteratively(system, b, request, experience)
    direct, cost = min(costs.items(), key=lambda item: item[1])

    def directly(old: Correction, system: LinearSystem, b: Array) -> Correction:
        x = direct.solve(system, b)
        solved = ~anywhere(~jnp.isfinite(x))
        old = old._replace(experience=old.experience._replace(prefers_direct=solved))
        return select(
            solved, Correction(x, jnp.zeros((), b.dtype), jnp.bool_(False), old.experience), old
        )

    is_wanted = request.target < jnp.inf
    if system.size <= few_states():
        one_sweep = system.from_sweeps(system.to_sweeps(b))
        otherwise = Correction(one_sweep, system.norm(b), jnp.bool_(False), experience)
        return when(is_wanted, lambda old: directly(old, system, b), otherwise)

    if system.size <= SMALL_STATES:  # it is cheap to solve in full, one way or the other
        is_affordable, budget = is_wanted, jnp.int32(SMALL_BUDGET)
    else:
        is_affordable = is_wanted & (request.budget >= cost)
        skips = is_affordable & experience.prefers_direct
        budget = jnp.where(skips, 0, jnp.minimum(request.budget, cost))
        is_affordable, budget = together((is_affordable, budget))
    result = solve_iteratively(system, b, request._replace(budget=budget), experience)
    is_needed = is_affordable & (result.residual_norm > request.target)
    return when_seldom(is_needed, directly, result, system, b, workspace=direct.workspace(system))
