"""A plain call, outside any transformation: it can look at its result, and raise."""

from jaxdp.core.rounding import Horizon
from jaxdp.core.status import Status, enforce
from jaxdp.core.tree import is_concrete
from jaxdp.driver.problem import Problem, Step
from jaxdp.driver.solution import Solution
from jaxdp.driver.solve import solve
from jaxdp.methods.inexact import InexactPolicyIteration


def solve_now(problem: Problem) -> Solution:
    """The solution, or an error. What few answers need is compiled only once one does."""
    if Step.SWEEP in (steps := problem.settings.steps):
        solution = solve(problem.with_settings(steps=Step.SWEEP))
        if not is_concrete(solution.status):
            return solve(problem)
        if solution.status.item() == Status.CONVERGED:
            return solution
        problem = problem.with_settings(steps=steps & ~Step.SWEEP)

    certifies = problem.criterion.often_needs_certificate
    lenient = problem.with_settings(strict=False)  # an error carries the last iterate
    parameters = problem.parameters
    is_rough = bool(problem.model.timing) and parameters.horizon <= Horizon.MODERATE
    first_try = lenient.replace(
        parameters=parameters.replace(horizon=Horizon.LONG, is_rough=is_rough)
    )
    solution = solve(first_try.with_settings(certifies=certifies))
    if not is_concrete(solution.status):  # a caller's jit closed over every argument
        return solve(problem)

    status = Status(solution.status.item())
    is_endless = problem.parameters.horizon is Horizon.ENDLESS
    if status in (Status.PRECISION, Status.STALLED) and (not certifies or is_endless):
        certified = solve(_continued(lenient, solution))
        solution = certified.replace(iterations=solution.iterations, trace=solution.trace)
    elif status == Status.CONVERGED:
        return solution
    return checked(solution, problem)


def checked(solution: Solution, problem: Problem) -> Solution:
    """The solution; or, in a plain call, the error that its status stands for."""
    if not is_concrete(solution.status, problem):
        return solution
    if Status(solution.status.item()).is_bad_input:
        enforce(problem.model.checks() + problem.checks())
    return solution.check() if problem.settings.strict else solution


def _continued(problem: Problem, solution: Solution) -> Problem:
    """The same problem, for the default method to take up from a solution."""
    horizon = max(problem.parameters.horizon, Horizon.LONG)
    return problem.replace(parameters=problem.parameters.replace(horizon=horizon)).with_settings(
        method=InexactPolicyIteration(),
        v0=solution.v,
        policy0=solution.policy if problem.policy is None else None,
        max_iterations=float("inf"),
        wants_iterate=False,
        trace=0,
        steps=Step.ITERATE,
    )
