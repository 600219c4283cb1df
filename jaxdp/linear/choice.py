"""Solving a policy's system by the cheapest means that works.

Iteration comes first. When it has cost as much as a direct solve would, the direct solve is made,
and is preferred from then on.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import roundoff
from jaxdp.linear.banded import Banded
from jaxdp.linear.dense import LU, DenseElimination
from jaxdp.linear.doubling import Doubling
from jaxdp.linear.elimination import Elimination
from jaxdp.linear.iterative import solve_iteratively
from jaxdp.linear.solver import Correction, DirectSolver, Experience, Request
from jaxdp.linear.system import LinearSystem
from jaxdp.xla.batching import when_seldom
from jaxdp.xla.control import batch_mean, select, when
from jaxdp.xla.fusion import together
from jaxdp.xla.reductions import anywhere
from jaxdp.xla.thresholds import SMALL_BUDGET, SMALL_STATES, TRIVIAL_COST, few_members, few_states

DIRECT_SOLVERS: list[DirectSolver] = [Doubling(), Banded(), LU(), DenseElimination()]
# Elimination's error, in roundoffs, is about this much and a share of its depth; measured.
LEAST_ERROR, ERROR_PER_STEP = 16, 1 / 32

Solver = TypeVar("Solver", bound=DirectSolver)


def _in_turn(solvers: Sequence[Solver], system: LinearSystem) -> list[tuple[Solver, int]]:
    """Those to try, with their costs: the cheapest, and the next for as long as one may fail."""
    costs = [(solver, cost) for solver in solvers if (cost := solver.cost(system))]
    costs.sort(key=lambda item: item[1])
    is_sure = [not solver.may_fail(system) for solver, _ in costs]
    return costs[: [*is_sure, True].index(True) + 1]


def _is_trivial(solver: DirectSolver, system: LinearSystem) -> bool:
    """Whether nothing else is worth compiling."""
    return (solver.cost(system) or 0) <= TRIVIAL_COST and not solver.may_fail(system)


def _first_finite(solvers: Sequence[Solver], solve: Callable[[Solver], Array]) -> Array:
    x = solve(solvers[0])
    if len(solvers) == 1:
        return x
    return when(anywhere(~jnp.isfinite(x)), lambda _: _first_finite(solvers[1:], solve), x)


@jax.jit
def solve_approximately(
    system: LinearSystem, b: Array, request: Request, experience: Experience
) -> Correction:
    """Solve until the residual is within the target, or the budget is spent."""
    suited = [x for x in DIRECT_SOLVERS if x.cost(system) and x.suits_steps(system)]
    if not suited:
        return solve_iteratively(system, b, request, experience)
    solvers, (cost, *_) = zip(*_in_turn(suited, system), strict=True)

    def directly(old: Correction, system: LinearSystem, b: Array) -> Correction:
        x = _first_finite(solvers, lambda solver: solver.solve(system, b))
        solved = ~anywhere(~jnp.isfinite(x))
        learnt = old.experience._replace(prefers_direct=solved, has_direct_failed=~solved)
        new = Correction(x, jnp.zeros((), b.dtype), jnp.bool_(False), learnt)
        return select(solved, new, old._replace(experience=learnt))

    is_wanted = request.target < jnp.inf
    if system.size <= few_states() or _is_trivial(solvers[0], system):
        one_sweep = system.from_sweeps(system.to_sweeps(b))
        otherwise = Correction(one_sweep, system.norm(b), jnp.bool_(False), experience)
        return when(is_wanted, lambda old: directly(old, system, b), otherwise)

    if system.size <= SMALL_STATES:  # it is cheap to solve in full, one way or the other
        is_straggler = batch_mean(is_wanted.astype(b.dtype)) < few_members()
        is_affordable, budget = is_wanted, jnp.where(is_straggler, 0, jnp.int32(SMALL_BUDGET))
    else:
        is_cheap = cost <= TRIVIAL_COST
        is_affordable = is_wanted & ((request.budget >= cost) | is_cheap)
        skips = is_affordable & (experience.prefers_direct | is_cheap)
        budget = jnp.where(skips, 0, jnp.minimum(request.budget, cost))
        budget = jnp.where(experience.has_direct_failed, request.budget, budget)
        is_affordable, budget = together((is_affordable, budget))
    result = solve_iteratively(system, b, request._replace(budget=budget), experience)
    is_needed = is_affordable & (result.residual_norm > request.target)
    workspace = max(solver.workspace(system) for solver in solvers)
    return when_seldom(is_needed, directly, result, system, b, workspace=workspace)


class Eliminator:
    """The solvers without subtraction that take a system. It is false if there is none."""

    def __init__(self, system: LinearSystem) -> None:
        solvers = [solver for solver in DIRECT_SOLVERS if isinstance(solver, Elimination)]
        self.costs = _in_turn(solvers, system)
        if len(self.costs) > 1 and not self.costs[0][0].suits_steps(system):
            del self.costs[0]  # it would seldom save what it takes to compile
        self.solvers = [solver for solver, _ in self.costs]
        self.is_trivial = bool(self) and _is_trivial(self.solvers[0], system)
        self.depth = max((solver.depth(system) for solver in self.solvers), default=0)
        self.workspace = max((solver.workspace(system) for solver in self.solvers), default=0)

    def __bool__(self) -> bool:
        return bool(self.solvers)

    @property
    def cost(self) -> int:
        """In sweeps."""
        return self.costs[0][1]

    def solve(self, system: LinearSystem, b: Array) -> Array:
        """The solution; not finite if none of them finds it."""
        return _first_finite(self.solvers, lambda solver: solver.solve_exactly(system, b))

    def error(self, delta: Array) -> Array:
        """About the relative error of a solution. A discount forgets all but the last steps."""
        steps = jnp.minimum(ERROR_PER_STEP * self.depth, 1 / delta)
        return roundoff(delta.dtype) * (LEAST_ERROR + steps)
