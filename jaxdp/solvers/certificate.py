"""From the end of a run to an answer with a bound that holds.

Usually the last backup's bound will do. Where rounding, times the horizon, keeps it above the
tolerance, or where gamma is 1 and the horizon is unknown, the error is solved for: v* - v is the
value of the same model with the advantages at v as its rewards. Those are known to within a small
error each, so two solves, with the errors added and taken away, enclose v*.

At gamma 1 each also pays a margin per step, and is solved to within that margin. The upper one
then proves that every loop costs, and the lower one that its policy ends and earns its value.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.arrays import magnitude
from jaxdp.core.control import repeat, select, when
from jaxdp.core.rounding import default_tolerance, roundoff
from jaxdp.core.status import Status, first_failure, status_if
from jaxdp.equation.bounds import GUESSED_HORIZON, advantages
from jaxdp.equation.choice import as_probs, choice_error
from jaxdp.equation.problem import Decision, Problem, level_within
from jaxdp.solvers.adaptive import Adaptive
from jaxdp.solvers.loop import Limits, Run, first_point, iterate
from jaxdp.solvers.method import Method

ROUNDS = 4
LENIENCY = 10  # the default tolerance stretches this far where rounding allows no better


class Answer(NamedTuple):
    """Values w + level(gain), within `bound` of the truth, and a decision that loses `loss` at most."""

    w: Array
    gain: Array
    future: Array | None
    decision: Decision
    bound: Array
    loss: Array
    size: Array
    status: Array


def first_answer(problem: Problem, method: Method, run: Run, policy0: Array | None) -> Answer:
    """What the run's last backup certifies. Ties go to the policy that the user or method holds."""
    point, enclosure = run.point, run.enclosure
    finished = run.status == 0
    # True ties differ by about the residual that is left.
    tight = enclosure.guess <= default_tolerance(point.w.dtype) * enclosure.size
    current = None if policy0 is None else Decision(policy0)
    current = point.decision if method.ties == "current" else current
    point = point.settled(problem, point.noise + jnp.where(tight, enclosure.spread, 0), current)
    raw = ~finished & method.is_textbook
    gain = jnp.where(raw, point.gain, enclosure.gain)
    lag = abs(problem.level(enclosure.gain - gain))
    bound = enclosure.bound + lag * (1 + 4 * roundoff(lag.dtype))
    loss = 4 * enclosure.bound
    return Answer(
        point.w, gain, point.future, point.decision, bound, loss, enclosure.size, run.status
    )


def verdict(answer: Answer, limits: Limits) -> Array:
    """The final status."""
    allowed = limits.tolerance(answer.size) * jnp.where(limits.tol < 0, LENIENCY, 1)
    return first_failure(answer.status, status_if(~(answer.bound <= allowed), Status.PRECISION))


def is_rough(answer: Answer, limits: Limits) -> Array:
    """Whether `sharpen` has work to do."""
    return (answer.status == 0) & ~(answer.bound <= limits.tolerance(answer.size))


def sharpen(problem: Problem, answer: Answer, limits: Limits) -> Answer:
    """Solve for the error of an answer until its bound is within the tolerance, or stops falling."""

    def going(state: tuple[Answer, Array, Array]) -> Array:
        answer, attempt, hopeful = state
        return is_rough(answer, limits) & hopeful & (attempt < ROUNDS)

    def improve(state: tuple[Answer, Array, Array]) -> tuple[Answer, Array, Array]:
        old, attempt, _ = state
        new = _enclosed(problem, old, limits, attempt)
        # A margin that was too wide makes a cheap loop pay, so only the last attempt is believed.
        failed = (new.status != 0) & (attempt == ROUNDS - 1) & jnp.isinf(old.bound)
        better = (new.status == 0) & ((new.bound < old.bound) | jnp.isinf(old.bound))
        answer = select(better, new, old._replace(status=jnp.where(failed, new.status, 0)))
        return answer, attempt + 1, (new.bound < old.bound / 2) | (attempt == 0) | problem.is_total

    def rounds(answer: Answer) -> Answer:
        return repeat(going, improve, (answer, jnp.int32(0), jnp.bool_(True)))[0]

    # Without the branch, XLA would hoist work out of the loop and do it even when it isn't entered.
    return when(is_rough(answer, limits), rounds, answer)


def _enclosed(problem: Problem, old: Answer, limits: Limits, attempt: Array) -> Answer:
    w, ending, dtype = old.w, problem.ending, old.w.dtype
    u = roundoff(dtype)
    advantage, error = advantages(problem, w, old.gain)
    goal = jnp.minimum(limits.tolerance(old.size), default_tolerance(dtype) * old.size)
    goal = jnp.maximum(goal, u * old.size)
    least = (
        4
        * u
        * ((problem.P.error + 10) * goal + choice_error(problem.R.shape[1], problem.temperature))
    )
    least += 16 * jnp.finfo(dtype).tiny * (old.size > 0)
    margin = jnp.maximum(goal * 1e-3 ** (1 + attempt).astype(dtype), least)
    margin = jnp.where(problem.is_total, margin, 0)
    tol = jnp.where(problem.is_total, margin * GUESSED_HORIZON, goal / 16)
    inner = Limits(tol, jnp.maximum(limits.max_iterations, 10**6), jnp.int32(0))

    def side(sign: Array) -> tuple[Array, Array, Array, Decision, Array]:
        rewards = advantage + sign * (error + margin)
        if problem.temperature is None:
            # The lower side first tries the answer's own policy, whose ties are settled by rule.
            others = as_probs(old.decision.policy, rewards) == 0
            rewards = jnp.where((sign < 0) & (attempt == 0) & others, -jnp.inf, rewards)
        stage = problem.replace(R=rewards, reward_error=None)
        if ending is not None:
            stop = ending.stop - w + sign * margin
            stage = stage.replace(ending=ending.replace(stop=stop, cost=0 * margin))
        method = Adaptive(brief=True)
        run, _ = iterate(stage, method, first_point(stage, method, None, None), inner, jnp.int32(0))
        unproved = jnp.where(run.enclosure.guess <= tol, 0, jnp.inf)
        bound = jnp.where(problem.is_total, unproved, run.enclosure.bound)
        return run.point.w, run.enclosure.gain, bound, run.point.decision, run.status

    ws, gains, bounds, decisions, statuses = lax.map(side, jnp.array([1, -1], dtype))
    reach = bounds[0] / 2 + bounds[1] / 2
    tilt = jnp.where(jnp.isfinite(reach), bounds[0] / 2 - bounds[1] / 2, 0)
    width = gains[0] / 2 - gains[1] / 2
    if problem.is_average:
        gain = old.gain + (gains.mean() + tilt)
        size = jnp.maximum(abs(gain), problem.typical_reward / 16)
        half = abs(width) + reach + 2 * u * abs(gain)
    else:
        gain = old.gain + (gains.mean() + problem.discount.delta * tilt)
        size = magnitude(w + ws.mean(0) + problem.level(gain))
        sizes = size + magnitude(ws[0]) + abs(problem.level(gain)) + abs(problem.level(gains[0]))
        half = magnitude(ws[0] / 2 - ws[1] / 2 + problem.level(width)) + reach + 3 * u * sizes
    w = level_within(problem, w + ws.mean(0))
    decision = jax.tree.map(lambda x: x[1], decisions)
    future = None if old.future is None else problem.P.expect(w)
    return Answer(w, gain, future, decision, half, 2 * half, size, first_failure(*statuses))
