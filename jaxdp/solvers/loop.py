"""The one loop: step, back up, and decide whether to go on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.control import batch_max, repeat, varying, when
from jaxdp.equation.bounds import Enclosure, enclose
from jaxdp.equation.choice import as_actions, as_probs
from jaxdp.equation.detail import is_swamped, tie_slack
from jaxdp.equation.problem import Point, Problem, back_up, level_within
from jaxdp.solvers.method import Method
from jaxdp.solvers.solution import Trace
from jaxdp.solvers.stopping import Limits, Standing, judge


class Run(NamedTuple):
    """The state of the loop."""

    point: Point
    enclosure: Enclosure
    standing: Standing
    memory: Any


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
    return (
        point
        if method.ties == "any"
        else point.settled(problem, tie_slack(problem, point, point.noise / 2))
    )


def iterate(
    problem: Problem, method: Method, point: Point, limits: Limits, status: Array
) -> tuple[Run, Trace | None]:
    """Run a method from a point, unless `status` already says that there is no use."""

    def reach(point: Point, before: Standing, memory: Any) -> Run:
        enclosure = enclose(problem, point)
        return Run(
            point, enclosure, judge(problem, method, limits, point, enclosure, before), memory
        )

    def advance(run: Run) -> Run:
        old, enclosure, standing, memory = run
        share = limits.aim(enclosure.size, method) / enclosure.guess
        enough = jnp.fmax((enclosure.spread + old.noise) * share - old.noise, old.noise / 4)
        enough = jnp.minimum(enough, limits.finest(problem))
        # Under `vmap` a finished member is stepped too, and should hold nobody up.
        w, gain, memory = method.step(
            problem, old, memory, jnp.where(standing.running, enough, jnp.inf)
        )

        shift = _common_level(problem, old, enclosure)
        point = back_up(
            problem, level_within(problem, w - shift), gain + problem.discount.delta * shift
        )
        if method.ties != "any":
            current = old.decision if method.ties == "current" else None
            point = point.settled(problem, tie_slack(problem, point, point.noise / 2), current)
        if old.decision.policy.ndim == 2:  # the first policy may have been probabilities
            policy = as_probs(point.decision.policy, problem.R)
            point = point.replace(decision=point.decision.replace(policy=policy))
        return reach(point, standing, memory)

    run = reach(
        point,
        Standing.before_start(status, point.gain, limits.resumed),
        method.first_memory(problem, point),
    )
    run = varying(run, (problem, limits))
    if not limits.trace:
        return repeat(lambda run: run.standing.running, advance, run), None

    def advance_and_record(state: tuple[Run, Trace]) -> tuple[Run, Trace]:
        run = when(state[0].standing.running, advance, state[0])
        k, row = run.standing.iterations, _row(problem, method, run)
        return run, jax.tree.map(lambda rows, x: rows.at[k].set(x, mode="drop"), state[1], row)

    first = _row(problem, method, run)
    trace = jax.tree.map(lambda x: jnp.broadcast_to(x, (limits.trace, *x.shape)), first)
    # One predicate for the batch, or `vmap` would copy the whole trace at every step.
    run, trace = repeat(
        lambda state: batch_max(state[0].standing.running), advance_and_record, (run, trace)
    )
    filled = jnp.minimum(jnp.arange(limits.trace), run.standing.iterations)
    return run, jax.tree.map(lambda rows: rows[filled], trace)


def _row(problem: Problem, method: Method, run: Run) -> Trace:
    point = (
        run.point.settled(problem, tie_slack(problem, run.point, run.point.noise / 2))
        if method.ties == "any"
        else run.point
    )
    gain = point.gain
    if not method.is_textbook:  # after the start, its iterate is the best estimate
        gain = jnp.where(run.standing.iterations > 0, run.enclosure.gain, gain)
    low, high = (abs(x + (point.gain - gain)) for x in (point.low, point.high))
    return Trace(
        point.w + problem.level(gain), as_actions(point.decision.policy), jnp.maximum(low, high)
    )


def _common_level(problem: Problem, point: Point, enclosure: Enclosure) -> Array:
    """The part of w to move into the gain, where it causes no rounding.

    Until the end is near, values that include 0 stay as they are: tiny ones carry the first news
    of a distant reward. Beside huge values, w is made no larger than v, so that small ones keep
    their digits.
    """
    swamped, near = is_swamped(problem, point), enclosure.spread < 1e3 * point.noise
    final = jnp.where(swamped, -problem.level(point.gain), point.bottom / 2 + point.top / 2)
    level = jnp.clip(jnp.where(near, final, 0), point.bottom, point.top)
    return jnp.where(problem.is_total, 0, level)
