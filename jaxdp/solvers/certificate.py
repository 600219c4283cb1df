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

from jaxdp.core.arrays import magnitude, pick
from jaxdp.core.control import repeat, select, when
from jaxdp.core.rounding import default_tolerance, roundoff
from jaxdp.core.status import Status, first_failure, status_if
from jaxdp.equation.bounds import GUESSED_HORIZON, advantages
from jaxdp.equation.choice import as_actions, as_probs, choice_error
from jaxdp.equation.detail import tie_slack
from jaxdp.equation.problem import Decision, Problem, level_within
from jaxdp.solvers.adaptive import Adaptive
from jaxdp.solvers.loop import Run, first_point, iterate
from jaxdp.solvers.method import Method
from jaxdp.solvers.stopping import Limits

ROUNDS = 5
THINNING = 1e-3  # of the margin per step, each time that it proves too wide
NEAR_ENOUGH = 2  # the default tolerance stretches this far to save two more solves
LENIENCY = 10  # and this far where rounding allows no better


class Answer(NamedTuple):
    """Values within `bound` of the truth, and a decision that loses `loss` at most."""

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
    finished = run.standing.status == 0
    # True ties differ by about the residual that is left.
    tight = enclosure.guess <= default_tolerance(point.w.dtype) * enclosure.size
    current = None if policy0 is None else Decision(policy0)
    current = point.decision if method.ties == "current" else current
    slack = point.noise + jnp.where(tight, enclosure.spread, 0)
    point = point.settled(problem, tie_slack(problem, point, slack), current)
    raw = ~finished & method.is_textbook
    gain = jnp.where(raw, point.gain, enclosure.gain)
    lag = abs(problem.level(enclosure.gain - gain))
    bound = enclosure.bound + lag * (1 + 4 * roundoff(lag.dtype))
    loss = 4 * enclosure.bound
    return Answer(
        point.w,
        gain,
        point.future,
        point.decision,
        bound,
        loss,
        enclosure.size,
        run.standing.status,
    )


def verdict(problem: Problem, answer: Answer, limits: Limits) -> Array:
    """The final status, once nothing more can be done."""
    # An answer may be 0, so it can't be the only measure of size.
    rewards = abs(problem.R) + (0 if problem.reward_error is None else problem.reward_error)
    earned = pick(rewards, as_actions(answer.decision.policy))
    size = jnp.maximum(
        LENIENCY * answer.size, jnp.where(earned < jnp.inf, earned, 0).mean() / LENIENCY
    )
    size = jnp.maximum(size, choice_error(problem.R.shape[1], problem.temperature) / 100)
    missed = ~(answer.bound <= limits.tolerance(size))
    return first_failure(answer.status, status_if(missed, Status.PRECISION))


def is_rough(answer: Answer, limits: Limits) -> Array:
    """Whether `sharpen` has work to do."""
    return (answer.status == 0) & ~(answer.bound <= limits.tolerance(NEAR_ENOUGH * answer.size))


class _Round(NamedTuple):
    answer: Answer
    number: Array
    thinness: Array
    hopeful: Array


def sharpen(problem: Problem, answer: Answer, limits: Limits) -> Answer:
    """Solve for the error of an answer until its bound is within tolerance, or stops falling."""

    may_pay = problem.ending is None or problem.ending.cost <= 0

    def going(state: _Round) -> Array:
        return is_rough(state.answer, limits) & state.hopeful & (state.number < ROUNDS)

    def improve(state: _Round) -> _Round:
        old, first = state.answer, state.number == 0
        new = _enclosed(problem, old, limits, state.thinness, first)
        # A margin that is too wide makes a cheap loop pay, so only the last failure is believed.
        failed = (state.number == ROUNDS - 1) & jnp.isinf(old.bound) & may_pay
        better = (new.status == 0) & ((new.bound < old.bound) | jnp.isinf(old.bound))
        answer = select(better, new, old._replace(status=jnp.where(failed, new.status, 0)))
        too_wide = (new.status != 0) | (jnp.isfinite(new.bound) & ~first)
        hopeful = (new.bound < old.bound / 2) | first | problem.is_total
        return _Round(
            answer, state.number + 1, state.thinness * jnp.where(too_wide, THINNING, 1), hopeful
        )

    def rounds(answer: Answer) -> Answer:
        first = _Round(answer, jnp.int32(0), jnp.full_like(answer.bound, THINNING), jnp.bool_(True))
        return repeat(going, improve, first).answer

    # Without the branch, XLA would hoist work out of the loop, and do it even when not entered.
    return when(is_rough(answer, limits), rounds, answer)


def _enclosed(
    problem: Problem, old: Answer, limits: Limits, thinness: Array, first: Array
) -> Answer:
    """The answer midway between an upper and a lower solution for the error."""
    w, ending, dtype, u = old.w, problem.ending, old.w.dtype, roundoff(old.w.dtype)
    advantage, error = advantages(problem, w, old.gain)
    size = jnp.maximum(old.size, limits.least_size)
    goal = jnp.clip(limits.tolerance(size), u * size, default_tolerance(dtype) * size)
    margin = jnp.maximum(goal * thinness, 4 * problem.noise(goal, goal))
    margin = jnp.where(problem.is_total, margin, 0)
    tol = jnp.where(problem.is_total, margin * GUESSED_HORIZON, goal / jnp.where(first, 1.5, 16))
    inner = Limits(tol, jnp.maximum(limits.max_iterations, 10**6), jnp.int32(0))

    # Compiling the iterative solvers again would usually take longer than direct solves do.
    always_direct = len(w) <= 400 or (problem.P.is_dense and ending is None)

    def side(sign: Array) -> tuple[Array, Array, Array, Decision, Array]:
        rewards = advantage + sign * (error + margin)
        if problem.temperature is None:
            # The lower side first tries the answer's own policy, whose ties are settled by rule.
            others = as_probs(old.decision.policy, rewards) == 0
            rewards = jnp.where((sign < 0) & first & others, -jnp.inf, rewards)
        stage, method = (
            problem.replace(R=rewards, reward_error=None, resolution=None),
            Adaptive(always_direct),
        )
        if ending is not None:
            stop = ending.stop - w + sign * margin
            stage = stage.replace(ending=ending.replace(stop=stop, cost=jnp.zeros_like(margin)))
        run, _ = iterate(stage, method, first_point(stage, method, None, None), inner, jnp.int32(0))
        within_margin = jnp.where(run.enclosure.guess <= tol, 0, jnp.inf)
        bound = jnp.where(problem.is_total, within_margin, run.enclosure.bound)
        decision = run.point.settled(stage, 0 * margin, Decision(old.decision.policy)).decision
        return run.point.w, run.enclosure.gain, bound, decision, run.standing.status

    ws, gains, bounds, decisions, statuses = lax.map(side, jnp.array([1, -1], dtype))
    proved, half_gap = jnp.isfinite(bounds.sum()), lambda pair: pair[0] / 2 - pair[1] / 2
    tilt = jnp.where(proved, half_gap(bounds), 0)
    # Without a proof, the upper side alone is the better start for the next round.
    w = level_within(problem, w + jnp.where(proved, ws.mean(0), ws[0]))
    if problem.is_average:
        gain = old.gain + (gains.mean() + tilt)
        size = abs(gain)
        bound = abs(half_gap(gains)) + bounds.mean() + 2 * u * size
    else:
        gain = old.gain + (gains.mean() + problem.discount.delta * tilt)
        size = magnitude(w + problem.level(gain))
        sizes = size + magnitude(ws[0]) + problem.level(abs(gain) + abs(gains[0]))
        bound = (
            magnitude(half_gap(ws) + problem.level(half_gap(gains))) + bounds.mean() + 3 * u * sizes
        )
    decision = jax.tree.map(lambda x: x[1], decisions)
    future = None if old.future is None else problem.P.expect(w)
    return Answer(w, gain, future, decision, bound, 2 * bound, size, first_failure(*statuses))
