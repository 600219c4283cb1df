"""The main run, and then whatever more it takes to prove its answer.

Usually the last backup's bound will do. Where rounding, times the horizon, keeps it above the
tolerance, or where gamma is 1 and the horizon is unknown, the error is solved for: v* - v is the
value of the same model with the advantages at v as its rewards. Those are known to within a small
error each. Solved with the errors added, it gives an upper bound on v*; with them taken away, a
lower bound, and a policy that earns it. The midpoint is the new answer.

Such a round is accurate only beside the largest value. An answer that is right state by state is
kept as it is, and the round merely bounds its error. If the horizon is too long for that too, a
polishing round solves both equations state by state.

The main run and these upper and lower runs all go through one compiled loop.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import (
    LENIENCY,
    NEAR_ENOUGH,
    Horizon,
    default_tolerance,
    least_size,
    roundoff,
)
from jaxdp.core.status import Status, first_failure
from jaxdp.criteria.criterion import WIDE, Criterion
from jaxdp.driver.loop import Result, iterate
from jaxdp.driver.monitor import Monitor
from jaxdp.driver.run import Estimate, Run
from jaxdp.driver.stopping import StoppingRule
from jaxdp.methods.handover import with_handover
from jaxdp.methods.method import Method
from jaxdp.operators.bellman import BellmanOperator, Values
from jaxdp.operators.by_state import StateErrors, without_remnants
from jaxdp.operators.policy import as_probs
from jaxdp.xla.control import placeholder, repeat, select, true_unless_batched, varying, when
from jaxdp.xla.fusion import together
from jaxdp.xla.reductions import magnitude, magnitudes

ATTEMPTS, POLISHES = 5, 4  # rounds, each of an upper and a lower run, to prove and to polish
FAITHFUL_ATTEMPTS = 2  # that try the policy of an answer that is right state by state
LEAST_ITERATIONS = 10**6  # that those are allowed: the caller's cap is for the main run
LONGEST_ROW = 4096  # whose rounding, at worst, stays within the tolerance over a short horizon
FIRST_AIM, LATER_AIM = 2 / 3, 1 / 16  # the part of the tolerance that they may use up
THINNING = 1e-3  # of the margin per step, at first and each time that it proves too wide
LEAST_MARGIN = 4  # rounding errors of a solution for the error, which must fit well within it
POLISH_ROUNDING = (
    5  # roundoffs a step; over the horizon, the share of an error that polishing leaves
)
REWARD_SHARE, ENTROPY_SHARE = 0.1, 0.01  # an answer of 0 counts as this part of a step's worth


class Plan(NamedTuple):
    """What the rounds so far leave for the next.

    Attributes:
        attempt: Its number, from 1, among the attempts to prove the present answer.
        margin_share: The margin per step, as a part of the tolerance.
        is_hopeful: Whether another attempt may help.
    """

    attempt: Array
    polishes: Array
    margin_share: Array
    is_hopeful: Array


class Certification(NamedTuple):
    """The best `answer` after some `runs`: the main one, and then upper and lower ones in turn.

    Attributes:
        last: What the last run found.
        advantages: Those at the answer, with their errors, if they are costly to compute twice.
    """

    runs: Array
    answer: Estimate
    last: Result
    advantages: tuple[Array, Array] | None
    plan: Plan

    @property
    def is_main_next(self) -> Array:
        return self.runs == 0

    @property
    def is_upper_next(self) -> Array:
        return self.runs & 1 == 1

    @property
    def is_lower_next(self) -> Array:
        return ~self.is_main_next & ~self.is_upper_next

    @property
    def polishes(self) -> Array:
        """Whether this round does. At gamma 1 an attempt must first have found the horizon."""
        answer = self.answer
        is_uneven = answer.relative_error > NEAR_ENOUGH * default_tolerance(answer.size.dtype)
        return is_uneven & (answer.horizon < jnp.inf) & (self.plan.polishes < POLISHES)

    @property
    def is_faithful(self) -> Array:
        """Whether this round tries to prove the answer as it is, with its own policy."""
        return (self.answer.errors.per_step > 0) & (self.plan.attempt <= FAITHFUL_ATTEMPTS)


def run_alone(
    criterion: Criterion, operator: BellmanOperator, method: Method, main: Run, monitor: Monitor
) -> Result:
    """The main run without a certificate. It fails wherever one could help."""
    result = iterate(criterion, method, main, monitor, jnp.bool_(True))
    return _judged(result, _near_enough(result.answer, main.stopping), NEAR_ENOUGH)


def run_and_certify(
    criterion: Criterion, operator: BellmanOperator, method: Method, main: Run, monitor: Monitor
) -> Result:
    """The main run, and as many more as its answer needs."""
    stopping = main.stopping
    if _needs_no_certificate(operator):
        result = iterate(criterion, method, main, monitor, jnp.bool_(True))
        return _judged_leniently(criterion, operator, stopping, result)

    def is_unfinished(state: Certification) -> Array:
        answer, plan = state.answer, state.plan
        is_unproven = ~(answer.error_bound <= _near_enough(answer, stopping))
        is_unproven |= (answer.horizon == jnp.inf) & (answer.errors.per_step > 0)
        proves = is_unproven & plan.is_hopeful & (plan.attempt <= ATTEMPTS)
        return state.is_main_next | (answer.has_finished & (proves | state.polishes))

    def run_once(state: Certification) -> Certification:
        if state.advantages is not None:
            fresh = when(
                state.is_upper_next,
                lambda _: operator.advantages(_base(operator, state)),
                state.advantages,
            )
            state = state._replace(advantages=fresh)

        def error_run(_: Run) -> Run:
            return _with_P(None, _error_run(criterion, operator, main, state))

        run = _with_P(operator.P, when(~state.is_main_next, error_run, _with_P(None, main)))
        is_needed = true_unless_batched(is_unfinished(state))
        last = iterate(
            criterion, with_handover(method, run.is_main), run, state.last.monitor, is_needed
        )

        last, answer = together((last, select(run.is_main, last.answer, state.answer)))
        answer, plan = when(
            state.is_lower_next,
            lambda _: _close_round(criterion, operator, stopping, state, last.answer),
            (answer, state.plan),
        )
        return Certification(state.runs + 1, answer, last, state.advantages, plan)

    blank = placeholder(
        iterate, criterion, with_handover(method, main.is_main), main, monitor, main.is_main
    )
    advantages = None if blank.future is None else (blank.future, blank.future)
    share = jnp.full((), THINNING, operator.R.dtype)
    plan = Plan(jnp.int32(1), jnp.int32(0), share, jnp.bool_(True))
    state = Certification(jnp.int32(0), blank.answer, blank, advantages, plan)
    state = repeat(is_unfinished, run_once, varying(state, main.status))

    answer, future = state.answer, state.last.future
    if future is not None:
        future = when(state.runs > 1, lambda _: operator.expect(answer.v.w), future)
    result = Result(answer, future, state.last.monitor)
    return _judged_leniently(criterion, operator, stopping, result)


def _needs_no_certificate(operator: BellmanOperator) -> bool:
    is_short = operator.discount.horizon is Horizon.SHORT
    return is_short and operator.reward_error is None and operator.P.width <= LONGEST_ROW


def _judged_leniently(
    criterion: Criterion, operator: BellmanOperator, stopping: StoppingRule, result: Result
) -> Result:
    """Once nothing more can be done, the default tolerance stretches.

    An answer may be 0 because its terms cancel, so they count too, and so does its entropy.
    """
    answer = result.answer
    hidden = REWARD_SHARE * criterion.hidden_size(operator, answer.rule.policy)
    entropy = ENTROPY_SHARE * operator.selection.error(operator.R.shape[1])
    size = jnp.maximum(LENIENCY * answer.size, jnp.maximum(hidden, entropy))
    return _judged(result, stopping.tolerance(size), LENIENCY)


def _judged(result: Result, tolerance: Array, stretch: float) -> Result:
    """The result with its final status."""
    answer = result.answer
    is_within = answer.has_finished & (answer.error_bound <= tolerance)
    is_within &= answer.relative_error <= stretch * default_tolerance(tolerance.dtype)
    failure = first_failure(answer.status, Status.PRECISION)
    status = jnp.where(is_within, jnp.int32(Status.CONVERGED), failure)
    return result._replace(answer=answer._replace(status=status))


def _with_P(P: Any, run: Run) -> Run:
    """All runs have the same P, which a branch would copy."""
    return run._replace(operator=run.operator.replace(P=P))


def _near_enough(answer: Estimate, stopping: StoppingRule) -> Array:
    """Without a common level w is up to twice as large, and so is the bound."""
    stretch = jnp.where(answer.errors.per_step > 0, 2 * NEAR_ENOUGH, NEAR_ENOUGH)
    return stopping.tolerance(stretch.astype(answer.size.dtype) * answer.size)


def _base(operator: BellmanOperator, state: Certification) -> Values:
    """The values whose error is solved for. The main run's may be those of an unreduced model."""
    w, gain = state.answer.v
    return Values(operator.project(w), gain)


def _goal_and_margin(
    operator: BellmanOperator, stopping: StoppingRule, state: Certification
) -> tuple[Array, Array]:
    """The bound that this round is after, and the margin per step where gamma is 1."""
    size = jnp.maximum(state.answer.size, least_size(operator.R.dtype))
    goal = jnp.clip(
        stopping.tolerance(size), roundoff(size.dtype) * size, default_tolerance(size.dtype) * size
    )
    least = LEAST_MARGIN * operator.rounding_error(goal, goal)
    return goal, jnp.maximum(goal * state.plan.margin_share, least)


def _error_run(
    criterion: Criterion, operator: BellmanOperator, main: Run, state: Certification
) -> Run:
    """The upper or the lower equation for the answer's error, whichever is next."""
    answer, dtype, is_lower = state.answer, operator.R.dtype, state.is_lower_next
    v, side = _base(operator, state), jnp.where(is_lower, -1, 1).astype(dtype)
    advantage, error = state.advantages or operator.advantages(v)
    R, is_first = advantage + side * error, (state.plan.attempt == 1) & ~state.polishes
    if not operator.selection.is_stochastic:
        # At first the lower run tries the upper run's policy alone, whose ties are settled by rule.
        tried = jnp.where(state.is_faithful, answer.rule.policy, state.last.answer.rule.policy)
        is_alone = is_lower & (is_first | state.is_faithful) & ~state.polishes
        R = jnp.where(is_alone & (as_probs(tried, R) == 0), -jnp.inf, R)
    equation = operator.replace(
        R=R,
        reward_error=None if operator.reward_error is None else jnp.zeros((), dtype),
    )

    goal, margin = _goal_and_margin(operator, main.stopping, state)
    tol = goal * jnp.where(is_first, FIRST_AIM, LATER_AIM)
    margin = jnp.where(state.polishes, 0, margin)
    equation, tol = criterion.with_margin(equation, v, side, margin, tol)

    stopping = main.stopping.replace(
        tol=tol,
        has_tol=~state.polishes,
        max_iterations=jnp.maximum(main.stopping.max_iterations, LEAST_ITERATIONS),
        wants_iterate=jnp.bool_(False),
        watched_iterations=jnp.int32(0),
    )
    return main._replace(
        operator=equation,
        stopping=stopping,
        w=None if main.w is None else jnp.zeros_like(main.w),
        incumbent=state.last.answer.rule.policy,
        # The first round tries to keep the main run's ties as they were settled.
        tie_slack=jnp.where(is_first, answer.tie_slack, 0),
        is_main=jnp.bool_(False),
    )


def _close_round(
    criterion: Criterion,
    operator: BellmanOperator,
    stopping: StoppingRule,
    state: Certification,
    lower: Estimate,
) -> tuple[Estimate, Plan]:
    """The better of the old answer and the new one, and the plan for the next round."""
    old, plan, polishes = state.answer, state.plan, state.polishes
    margin = _goal_and_margin(operator, stopping, state)[1]
    new, correction = _midpoint(criterion, operator, old, state.last.answer, lower, polishes)
    # At gamma 1, each step of an episode has put a margin into the bound.
    is_measured = new.has_finished & ~operator.has_gain & ~polishes
    horizon = jnp.fmin(old.horizon, jnp.where(is_measured, new.error_bound / margin, jnp.inf))
    old, new = old._replace(horizon=horizon), new._replace(horizon=horizon)

    proved = _proved(criterion, operator, stopping, old, new, correction, state.is_faithful)
    new = select(polishes, _polished(operator, old, new), proved)
    if operator.selection.is_stochastic:
        new = _with_regret(operator, new, margin)

    is_unproven = old.error_bound == jnp.inf
    is_better = new.has_finished & ((new.error_bound < old.error_bound) | is_unproven | polishes)
    # A margin that is too wide makes a cheap loop pay, so only the last failure is believed.
    is_last = (plan.attempt == ATTEMPTS) & ~polishes
    has_failed = is_last & is_unproven & criterion.believes(operator, new.status)
    is_better, new = together((is_better, new), old)
    old = old._replace(status=jnp.where(has_failed, new.status, old.status))

    # Then a loop paid, or the margins of a long episode added up to more than the tolerance.
    is_too_wide = ~new.has_finished | ((new.error_bound < jnp.inf) & (plan.attempt > 1))
    is_too_wide |= margin * horizon > _near_enough(new, stopping)
    is_hopeful = (new.error_bound < old.error_bound / 2) | (plan.attempt == 1) | ~operator.has_gain
    after_proof = plan._replace(
        attempt=plan.attempt + 1,
        margin_share=plan.margin_share * jnp.where(is_too_wide, THINNING, 1),
        is_hopeful=is_hopeful | state.is_faithful,
    )
    after_polish = Plan(jnp.int32(1), plan.polishes + 1, plan.margin_share, jnp.bool_(True))
    return select(is_better, new, old), select(polishes, after_polish, after_proof)


def _midpoint(
    criterion: Criterion,
    operator: BellmanOperator,
    old: Estimate,
    upper: Estimate,
    lower: Estimate,
    polishes: Array,
) -> tuple[Estimate, Array]:
    """The old answer plus the mean of the two solutions for its error, and the size of that."""
    unsolved = jnp.maximum(upper.error_bound, lower.error_bound)
    half_gap = Values(*(high / 2 - low / 2 for high, low in zip(upper.v, lower.v, strict=True)))
    # Without a proof, the upper side alone is the better start for the next round.
    below = jnp.where((unsolved < jnp.inf) | polishes, half_gap.w, 0)
    change = Values(upper.v.w - below, upper.v.gain - half_gap.gain)
    v = Values(operator.project(old.v.w + change.w), old.v.gain + change.gain)
    v, half_gap, change = together((v, half_gap, change))
    moved = Values(v.w - old.v.w, change.gain)
    size, gap, correction = criterion.norms(operator, v, half_gap, moved)
    levels = operator.discount.level(abs(v.gain) + abs(upper.v.gain))
    # Halving, subtracting and adding the correction each round once.
    bound = gap + unsolved + 3 * roundoff(size.dtype) * (size + gap + correction + levels)
    status = first_failure(
        *(jnp.where(x.has_finished, 0, x.status) for x in (upper, lower)),
        upper.status,
        lower.status,
    )
    new = old._replace(
        v=v, rule=lower.rule, error_bound=bound, loss_bound=2 * bound, size=size, status=status
    )
    return new, correction


def _proved(
    criterion: Criterion,
    operator: BellmanOperator,
    stopping: StoppingRule,
    old: Estimate,
    new: Estimate,
    correction: Array,
    is_faithful: Array,
) -> Estimate:
    """The old answer with the new bound, if it needs no more correction than it claimed."""
    tolerance, least = default_tolerance(new.size.dtype), criterion.least_size(operator, new.v)
    claimed = NEAR_ENOUGH * jnp.maximum(old.relative_error, tolerance) * old.size
    is_kept = is_faithful & (correction <= new.error_bound + claimed)
    is_kept &= new.error_bound + claimed < jnp.inf
    kept = new._replace(v=old.v, size=old.size, error_bound=new.error_bound + correction)

    is_even = stopping.has_tol | (new.size < WIDE * least) | (new.error_bound <= tolerance * least)
    unknown = jnp.where(is_even, 0, jnp.inf).astype(least.dtype)
    return select(is_kept, kept, new._replace(errors=StateErrors(unknown, unknown)))


def _polished(operator: BellmanOperator, old: Estimate, new: Estimate) -> Estimate:
    """The new answer, which has a share of the error that the old one claimed or showed."""
    before, after, rewards = (
        operator.plain(old.v),
        operator.plain(new.v),
        operator.rewards(new.rule),
    )
    w, u = without_remnants(before, after, rewards == 0), roundoff(after.dtype)
    sizes = abs(w) + abs(rewards) + least_size(w.dtype)
    shown, dropped = magnitudes(abs(after - before) / sizes, w - after)

    share = jnp.minimum(POLISH_ROUNDING * u * new.horizon, 1)
    error = jnp.where(dropped > 0, shown, jnp.fmin(old.relative_error, shown)) * share
    errors = StateErrors(jnp.full_like(error, jnp.inf), jnp.where(new.status == 0, error, jnp.inf))
    bound = new.error_bound + dropped + u * new.size
    return new._replace(v=Values(w, jnp.zeros_like(bound)), errors=errors, error_bound=bound)


def _with_regret(operator: BellmanOperator, answer: Estimate, margin: Array) -> Estimate:
    """Users get the probabilities of the rounded answer, not those of the lower run."""
    size = magnitude(answer.v.w)
    error = answer.error_bound + operator.rounding_error(size, abs(answer.v.gain))
    # At gamma 1, each step of an episode has put a margin into the bound.
    steps = jnp.where(
        operator.has_gain, operator.discount.longest_horizon, 2 * answer.error_bound / margin
    )
    return answer._replace(loss_bound=answer.loss_bound + operator.selection.regret(error) * steps)
