"""The one loop: step, back up, and decide whether to go on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.control import batch_max, repeat, varying, when
from jaxdp.core.rounding import default_tolerance
from jaxdp.core.status import Status, first_failure, status_if
from jaxdp.core.tree import Tree, static
from jaxdp.equation.bounds import Enclosure, enclose
from jaxdp.equation.choice import as_actions, as_probs
from jaxdp.equation.diagnosis import diagnose
from jaxdp.equation.problem import Point, Problem, back_up, level_within
from jaxdp.solvers import progress
from jaxdp.solvers.method import Method
from jaxdp.solvers.solution import Trace


class Limits(Tree):
    """When to stop.

    Attributes:
        tol: The bound to reach; negative for the default.
        watch: Before this iteration only the iterate itself counts, not an estimate made from it.
    """

    tol: Array
    max_iterations: Array
    watch: Array
    trace: int = static(0)
    progress: bool = static(False)

    def tolerance(self, size: Array) -> Array:
        """The bound to reach, for an answer of this size."""
        return jnp.where(self.tol < 0, default_tolerance(size.dtype) * size, self.tol)


class Run(NamedTuple):
    """The state of the loop. A run that ends with status 0 has done what rounding lets it do."""

    point: Point
    enclosure: Enclosure
    memory: Any
    iterations: Array
    record: Array  # the least spread so far
    idle: Array  # iterations since that was set
    was_flat: Array
    running: Array
    status: Array


def first_point(problem: Problem, method: Method, v0: Array | None, policy0: Array | None) -> Point:
    """The backup of the starting values, with the policy to evaluate first."""
    zero = jnp.zeros((), problem.R.dtype)
    point = back_up(problem, None if v0 is None else level_within(problem, v0), zero)
    if v0 is None:
        gain = method.first_gain(problem, point)
        names = "top_value", "residual", "low", "high"
        point = point.replace(gain=gain, **{name: getattr(point, name) - gain for name in names})
    if policy0 is not None:
        policy0 = policy0 if problem.temperature is None else as_probs(policy0, problem.R)
        return point.following(problem, point.decision.replace(policy=policy0))
    return point if method.ties == "any" else point.settled(problem, point.noise / 2)


def iterate(
    problem: Problem, method: Method, point: Point, limits: Limits, status: Array
) -> tuple[Run, Trace | None]:
    """Run a method from a point, unless `status` already says that there is no use."""

    def aim(enclosure: Enclosure) -> Array:
        return limits.tolerance(enclosure.size) * jnp.where(limits.tol < 0, method.overshoot, 1)

    def judged(run: Run) -> Run:
        point, enclosure, count = run.point, run.enclosure, run.iterations
        progressed = enclosure.spread < 0.999 * run.record
        idle = jnp.where(progressed, 0, run.idle + 1)
        watched = count < limits.watch
        lag = jnp.where(watched & method.is_textbook, abs(enclosure.gain - point.gain), 0)
        guess = enclosure.guess + problem.level(lag)
        flat = enclosure.spread + lag <= point.noise
        stalled = flat & (run.was_flat | (guess <= limits.tolerance(enclosure.size)))
        done = (guess <= aim(enclosure)) | stalled | (~watched & (idle > 2 * len(point.w) + 64))

        hopeless = jnp.int32(0)
        if problem.ending is not None or problem.is_average:
            due = ((idle >= 2) & (idle & (idle - 1) == 0)) | (stalled & (idle > 0))
            due &= ~watched & (guess > aim(enclosure)) & (problem.discount.delta == 0)
            hopeless = when(due, lambda _: diagnose(problem, point, due), hopeless)
        status = first_failure(
            run.status,
            status_if(~jnp.isfinite(enclosure.spread + enclosure.size), Status.OVERFLOW),
            hopeless,
            status_if(~done & (count >= limits.max_iterations), Status.MAX_ITERATIONS),
        )
        running = ~done & (status == 0)
        if limits.progress:
            progress.show(count, guess, limits.tolerance(enclosure.size), running)
        record = jnp.where(progressed, enclosure.spread, run.record)
        return run._replace(record=record, idle=idle, was_flat=flat, running=running, status=status)

    def advance(run: Run) -> Run:
        old, enclosure = run.point, run.enclosure
        enough = (enclosure.spread + old.noise) * (aim(enclosure) / enclosure.guess) - old.noise
        # Under `vmap` a finished member is stepped too, and should hold nobody up.
        enough = jnp.where(run.running, jnp.fmax(enough, old.noise / 4), jnp.inf)
        w, gain, memory = method.step(problem, old, run.memory, enough)
        shift = _common_level(problem, old, enclosure)
        gain += problem.discount.delta * shift
        point = back_up(problem, level_within(problem, w - shift), gain)
        if method.ties != "any":
            current = old.decision if method.ties == "current" else None
            point = point.settled(problem, point.noise / 2, current)
        if old.decision.policy.ndim == 2:  # it may have started from probabilities
            policy = as_probs(point.decision.policy, problem.R)
            point = point.replace(decision=point.decision.replace(policy=policy))
        following = point, enclose(problem, point), memory, run.iterations + 1
        return judged(Run(*following, *run[len(following) :]))

    zero, never = jnp.int32(0), jnp.asarray(jnp.inf, point.w.dtype)
    memory = method.first_memory(problem, point)
    run = Run(
        point, enclose(problem, point), memory, zero, never, zero, never < 0, never > 0, status
    )
    run = varying(judged(run), (problem, limits))
    if not limits.trace:
        return repeat(lambda run: run.running, advance, run), None

    def row(run: Run) -> Trace:
        point = (
            run.point if method.ties != "any" else run.point.settled(problem, run.point.noise / 2)
        )
        gain = (
            point.gain
            if method.is_textbook or problem.is_average
            else jnp.where(run.iterations > 0, run.enclosure.gain, point.gain)
        )
        residual = jnp.maximum(
            abs(point.low + point.gain - gain), abs(point.high + point.gain - gain)
        )
        return Trace(point.w + problem.level(gain), as_actions(point.decision.policy), residual)

    def advance_and_record(state: tuple[Run, Trace]) -> tuple[Run, Trace]:
        run = when(state[0].running, advance, state[0])
        write = jax.tree.map(
            lambda rows, x: rows.at[run.iterations].set(x, mode="drop"), state[1], row(run)
        )
        return run, write

    # One predicate for the batch, or `vmap` would copy the whole trace at every step.
    trace = jax.tree.map(lambda x: jnp.broadcast_to(x, (limits.trace, *x.shape)), row(run))
    run, trace = repeat(lambda state: batch_max(state[0].running), advance_and_record, (run, trace))
    filled = jnp.minimum(jnp.arange(limits.trace), run.iterations)
    return run, jax.tree.map(lambda rows: rows[filled], trace)


def _common_level(problem: Problem, point: Point, enclosure: Enclosure) -> Array:
    """The part of w to move into the gain, where it causes no rounding.

    Until the end is near, values that include 0 stay as they are: tiny ones carry the first news
    of a distant reward.
    """
    near = enclosure.spread < 1e3 * point.noise
    level = jnp.where(near, point.bottom / 2 + point.top / 2, jnp.clip(0, point.bottom, point.top))
    return jnp.where(problem.is_total, 0, level)
