"""The one pipeline: check, iterate, certify, attach the derivative, report."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.arrays import magnitude
from jaxdp.core.calculus import spoiled
from jaxdp.core.rounding import roundoff
from jaxdp.core.status import Check, Status, enforce, first_failure, status_if, status_of
from jaxdp.core.tree import Tree, is_concrete, static
from jaxdp.equation.choice import as_actions, logarithm, soften
from jaxdp.equation.ending import absorbing
from jaxdp.equation.problem import Problem, action_values
from jaxdp.model.checked import Model
from jaxdp.model.checks import policy_checks, value_checks
from jaxdp.solvers import progress
from jaxdp.solvers.adaptive import Adaptive
from jaxdp.solvers.derivative import differentiable, harmless
from jaxdp.solvers.method import Method
from jaxdp.solvers.request import Scalars, effective
from jaxdp.solvers.search import Found, Task, search
from jaxdp.solvers.solution import Solution
from jaxdp.solvers.stopping import Limits


class Request(Tree):
    """One call of a solver. With a `policy`, its values are asked for, not the optimal ones."""

    model: Model
    scalars: Scalars
    method: Method
    policy: Array | None
    policy0: Array | None
    v0: Array | None
    tol: Any
    max_iterations: Any
    watch: Any
    strict: Any
    trace: int = static(default=0)
    progress: bool = static(default=False)
    average: bool = static(default=False)
    resumed: bool = static(default=False)

    @property
    def may_be_total(self) -> bool:
        """Whether the criterion is total reward, or may turn out to be."""
        return self.scalars.may_be_one(self.model) and not self.average

    def checks(self) -> list[Check]:
        """The rules for everything but the model."""
        model, checks = self.model, self.scalars.checks()
        for policy in (self.policy, self.policy0):
            if policy is not None:
                checks += policy_checks(policy, model.rewards, model.terminal)
        if self.v0 is not None:
            checks += value_checks(model.ended(self.v0), "v0")
        broken = jnp.isnan(self.tol) | (self.max_iterations < 0)
        return [*checks, Check(Status.BAD_LIMIT, broken, lambda: Status.BAD_LIMIT.advice)]


def fulfil(request: Request) -> Solution:
    """Solve. A plain call raises on failure; a traced one reports it in the solution."""
    if not is_concrete(request):
        return _solve(request, thorough=True)[0]
    lenient = request.replace(strict=0.0)  # an error carries the last iterate
    # Most problems never need `sharpen`, so a plain call compiles it only when one does.
    solution, outcome = _solve(lenient, thorough=request.may_be_total)
    if not is_concrete(outcome):  # a caller's jit closed over every argument
        return _solve(request, thorough=True)[0]
    if outcome.item() < 0:
        sharp, outcome = _solve(_resumed(lenient, solution), thorough=True)
        solution = sharp.replace(iterations=solution.iterations, trace=solution.trace)
    if outcome.item():
        if Status(outcome.item()).is_bad_input:
            enforce(request.model.checks() + request.checks())
        if request.strict:
            solution.check()
    return solution


def _resumed(request: Request, rough: Solution) -> Request:
    """The request that takes up where a solution left off."""
    hard = request.policy is None and request.scalars.temperature is None
    return request.replace(
        method=Adaptive(),
        v0=rough.v,
        policy0=rough.policy if hard else None,
        max_iterations=math.inf,
        watch=0.0,
        trace=0,
        resumed=True,
    )


@functools.partial(jax.jit, static_argnames="thorough")
def _solve(request: Request, thorough: bool) -> tuple[Solution, Array]:
    """The solution, and its status or -1 if it needs a `thorough` solve."""
    model, dtype = request.model, request.model.rewards.dtype
    whole = problem = request.scalars.problem(model)
    if request.policy is not None:
        temperature = whole.temperature
        if temperature is not None and request.may_be_total:
            ended = absorbing(*lax.stop_gradient((whole.P, whole.R))) & (whole.discount.delta == 0)
            temperature = jnp.where(ended, 0, temperature)
        problem = whole.follow(effective(request.policy, model), temperature)
    problem = problem.replace(is_average=request.average)

    unhandled = (problem.discount.delta == 0) & (not request.may_be_total and not request.average)
    status = first_failure(
        model.status, status_of(request.checks()), status_if(unhandled, Status.TRACED_GAMMA_ONE)
    )
    cap = jnp.minimum(jnp.asarray(request.max_iterations, float), 2.0**30).astype(jnp.int32)
    watch = jnp.asarray(request.watch).astype(jnp.int32)
    tol, shown = jnp.asarray(request.tol, dtype), (request.trace, request.progress)
    limits = Limits(tol, cap, watch, jnp.zeros_like(tol), *shown, request.resumed)
    policy0 = None if request.policy0 is None else effective(request.policy0, model)
    v0 = request.v0
    if v0 is not None:
        v0 = model.ended(jnp.where(v0 == -jnp.inf, 0, v0)).astype(dtype)
        limits = limits.replace(least_size=roundoff(dtype) ** 2 * magnitude(v0))

    strict = jnp.asarray(request.strict) != 0
    task = Task(
        problem, request.method, v0, policy0, limits, status, strict, request.may_be_total, thorough
    )
    found = search(lax.stop_gradient(task))
    if request.progress:
        progress.close(found.status == 0, found.bound)
    return _report(request, whole, problem, found), jnp.where(found.rough, -1, found.status)


def _report(request: Request, whole: Problem, problem: Problem, found: Found) -> Solution:
    model, root, shown = request.model, found.root, found.shown
    w, level, gain, q = differentiable(problem, root)
    level = -w[0] if request.average else level
    v = model.ended(w + level) if not request.average else w + level
    if found.doomed is not None:
        v = jnp.where(found.doomed, -jnp.inf, v)

    policy, mixed = root.actions, None
    if request.policy is not None:
        given = effective(request.policy, model)
        policy = as_actions(lax.stop_gradient(given))
        q = action_values(harmless(whole, shown), v, found.doomed is not None) - gain
        if given.ndim == 2:
            mixed = given, logarithm(given)
    else:
        if (temperature := harmless(problem, shown).temperature) is not None:
            log_probs = soften(q, temperature)[1]
            if found.doomed is not None:  # every action is as bad as any other
                only = jnp.arange(q.shape[1]) == policy[:, None]
                log_probs = jnp.where(found.doomed[:, None] & only, 0, log_probs)
            mixed = jnp.exp(log_probs), log_probs
        q = q + level
    q = model.ended_q(q, v[:, None] if request.average else 0)

    v, q, gain, mixed = spoiled((v, q, gain, mixed), shown)
    trace = found.trace
    if trace is not None and not request.average:
        trace = trace._replace(v=model.ended(trace.v))
    return Solution(
        v,
        q,
        jnp.where(shown, policy, -1),
        found.bound,
        found.loss if request.policy is None else jnp.full_like(found.loss, jnp.inf),
        found.status,
        found.iterations,
        trace,
        gain if request.average else None,
        mixed,
    )
