"""The one pipeline: check, iterate, certify, attach the derivative, report."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.arrays import best
from jaxdp.core.batching import in_chunks
from jaxdp.core.calculus import spoiled, stand_in
from jaxdp.core.status import Check, Status, enforce, first_failure, status_if, status_of
from jaxdp.core.tree import Tree, is_concrete, static
from jaxdp.equation.bounds import enclose
from jaxdp.equation.choice import as_actions, logarithm, soften
from jaxdp.equation.ending import absorbing, reduced, steered, sure_to_stop, survey
from jaxdp.equation.problem import Decision, Problem, action_values, back_up
from jaxdp.model.checked import Model
from jaxdp.model.checks import policy_checks, value_checks
from jaxdp.solvers import progress
from jaxdp.solvers.certificate import first_answer, is_rough, sharpen, verdict
from jaxdp.solvers.derivative import Root, Values, differentiable
from jaxdp.solvers.loop import Limits, first_point, iterate, level_within
from jaxdp.solvers.method import Method
from jaxdp.solvers.request import Scalars, effective
from jaxdp.solvers.solution import Solution, Trace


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
    trace: int = static(0)
    progress: bool = static(False)
    average: bool = static(False)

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
        solution, outcome = _solve(lenient, thorough=True)
    if outcome.item():
        if Status(outcome.item()).is_bad_input:
            enforce(request.model.checks() + request.checks())
        if request.strict:
            solution.check()
    return solution


class Found(NamedTuple):
    """What the search hands to the report. `doomed` states are worth -inf."""

    root: Root
    doomed: Array | None
    bound: Array
    loss: Array
    status: Array
    rough: Array
    iterations: Array
    trace: Trace | None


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
    if request.average:
        top = lax.stop_gradient(best(problem.R)[0])
        problem = problem.replace(typical_reward=abs(top).mean())

    unhandled = (problem.discount.delta == 0) & (not request.may_be_total and not request.average)
    status = first_failure(
        model.status, status_of(request.checks()), status_if(unhandled, Status.TRACED_GAMMA_ONE)
    )
    cap = jnp.minimum(jnp.asarray(request.max_iterations, float), 2.0**30).astype(jnp.int32)
    watch = jnp.asarray(request.watch).astype(jnp.int32)
    limits = Limits(jnp.asarray(request.tol, dtype), cap, watch, request.trace, request.progress)
    policy0 = None if request.policy0 is None else effective(request.policy0, model)
    v0 = request.v0
    if v0 is not None:
        v0 = model.ended(jnp.where(v0 == -jnp.inf, 0, v0)).astype(dtype)

    search = functools.partial(_search, total=request.may_be_total, thorough=thorough)
    if not request.progress:  # a bar follows the whole batch
        S, A = problem.R.shape
        own_chain = S * S * (request.policy is not None and problem.P.is_dense)
        search = in_chunks(search, dtype.itemsize * (2 * S * A + 16 * S + own_chain), shares=True)
    arguments = (
        problem,
        request.method,
        v0,
        policy0,
        limits,
        status,
        jnp.asarray(request.strict) != 0,
    )
    found = search(*lax.stop_gradient(arguments))
    if request.progress:
        progress.close(found.status == 0, found.bound)
    return _report(request, whole, problem, found), jnp.where(found.rough, -1, found.status)


def _is_shown(status: Array, strict: Array) -> Array:
    """Whether a solve has values to show: a success, or with `strict` off, a last iterate."""
    has_iterate = (status <= Status.GAIN_VARIES) & (status != Status.OVERFLOW)
    return (status == 0) | (has_iterate & ~strict)


@functools.partial(jax.jit, static_argnames=("total", "thorough"))
def _search(
    problem: Problem,
    method: Method,
    v0: Array | None,
    policy0: Array | None,
    limits: Limits,
    status: Array,
    strict: Array,
    total: bool,
    thorough: bool,
) -> Found:
    """Everything that has no derivative."""
    given = posed = solved = problem.replace(P=problem.P.compact())
    first = None if policy0 is None else Decision(policy0)
    if total:
        layout = survey(given, (given.discount.delta == 0) & (status == 0))
        posed = solved = reduced(given, layout)
        if method.only_sweeps:
            R = given.R if given.temperature is None else _idling(solved.R, layout.free)
            posed = given.replace(
                R=R, ending=solved.ending.replace(component=None, cost=0 * solved.ending.cost)
            )
        elif v0 is None or method.keeps_policy:
            greedy = (
                best(given.R)[1]
                if v0 is None
                else as_actions(back_up(solved, v0, 0 * v0[0]).decision.policy)
            )
            first = sure_to_stop(solved, layout, policy0)
            if policy0 is None:
                first = first.replace(policy=jnp.where(solved.is_total, first.policy, greedy))

    run, trace = iterate(posed, method, first_point(posed, method, v0, first), limits, status)
    if posed is not solved:
        last = run.point
        point = back_up(solved, level_within(solved, last.w), last.gain)
        kept = method.keeps_policy and last.decision.policy.ndim == point.decision.policy.ndim
        current = point.decision.replace(policy=last.decision.policy) if kept else None
        point = point.settled(solved, point.noise, current)
        run = run._replace(point=point, enclosure=enclose(solved, point))
    answer = first_answer(solved, method, run, limits)
    if thorough:
        answer = sharpen(solved, answer, limits)
    status = verdict(answer, limits)

    w, decision = answer.w, answer.decision
    future = answer.future
    actions, stops, doomed = as_actions(decision.policy), None, None
    if total:
        finished = status == 0
        actions, stops = steered(given, layout, decision), decision.stops | layout.doomed
        doomed = layout.doomed & finished
        w = jnp.where(finished & decision.stops, 0, w)
        if posed is not solved:  # an unfinished run shows the textbook's own iterate
            w, future = jnp.where(run.status == 0, w, last.w), None
    q = given.q(given.P.expect(w) if future is None else future) - answer.gain
    if total:
        q = jnp.where(layout.risky & finished, -jnp.inf, q)
    gain = answer.gain * given.is_average
    values = Values(w, given.level(answer.gain), gain, q)
    values = jax.tree.map(lambda x: jnp.where(_is_shown(status, strict), x, 0), values)
    known = (status <= Status.PRECISION) | (given.is_average & (status == Status.GAIN_VARIES))
    bound, loss = (jnp.where(known & (x >= 0), x, jnp.inf) for x in (answer.bound, answer.loss))
    if total and posed is not solved:
        bound = jnp.where(solved.is_total & (run.status != 0), jnp.inf, bound)
    if total:
        bound = jnp.where(layout.doomed.any() & ~finished, jnp.inf, bound)
    rough = is_rough(answer, limits) & (not thorough)
    root = Root(values, actions, stops, status == 0)
    return Found(root, doomed, bound, loss, status, rough, run.iterations, trace)


def _idling(R: Array, free: Array) -> Array:
    """Rewards in which an absorbing state has one action, so earns no entropy."""
    only = jnp.arange(R.shape[1]) == jnp.argmax(free, axis=1)[:, None]
    return jnp.where(free & only, 0, R)


def _report(request: Request, whole: Problem, problem: Problem, found: Found) -> Solution:
    model, root = request.model, found.root
    shown = _is_shown(found.status, jnp.asarray(request.strict) != 0)
    problem = _harmless(problem, shown)
    w, level, gain, q = differentiable(problem, root)
    level = -w[0] if request.average else level
    v = model.ended(w + level) if not request.average else w + level
    if found.doomed is not None:
        v = jnp.where(found.doomed, -jnp.inf, v)

    policy, mixed = root.actions, None
    if request.policy is not None:
        given = effective(request.policy, model)
        policy = as_actions(lax.stop_gradient(given))
        q = action_values(_harmless(whole, shown), v, found.doomed is not None) - gain
        if given.ndim == 2:
            mixed = given, logarithm(given)
    else:
        if problem.temperature is not None:
            log_probs = soften(q, problem.temperature)[1]
            if found.doomed is not None:  # every action is as bad as any other
                only = jnp.arange(q.shape[1]) == policy[:, None]
                log_probs = jnp.where(found.doomed[:, None] & only, 0, log_probs)
            mixed = jnp.exp(log_probs), log_probs
        q = q + level
    q = q if request.average else model.ended_q(q)

    v, q, gain, mixed = spoiled((v, q, gain, mixed), shown)
    trace = found.trace
    if trace is not None and not request.average:
        trace = trace._replace(v=model.ended(trace.v))
    return Solution(
        v,
        q,
        jnp.where(shown, policy, -1),
        found.bound,
        found.loss,
        found.status,
        found.iterations,
        trace,
        gain if request.average else None,
        mixed,
    )


def _harmless(problem: Problem, ok: Array) -> Problem:
    """The problem, with numbers that can't put NaN into other members' derivatives."""

    def tamed(x: Array) -> Array:
        return stand_in(jnp.where(ok, x, 0.5), x + jnp.zeros_like(ok, x.dtype))

    discount, temperature = jax.tree.map(tamed, (problem.discount, problem.temperature))
    return problem.replace(discount=discount, temperature=temperature)
