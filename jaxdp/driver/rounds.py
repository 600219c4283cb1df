"""One round of the certificate: an upper and a lower solution for an answer's error.

v* - v is the value of the same model with the advantages at v as its rewards. Those are known to
within a small error each. Solved with the errors added, it gives an upper bound on v*; with them
taken away, a lower bound, and a policy that earns it. The midpoint is the new answer.

That is accurate only beside the largest value. So an answer that is right state by state is kept
as it is, and the round merely bounds its error. If the horizon is too long for it to be right, a
polishing round solves both equations state by state.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import (
    NEAR_ENOUGH,
    default_tolerance,
    least_size,
    roundoff,
)
from jaxdp.core.status import first_failure
from jaxdp.criteria.criterion import WIDE, Criterion
from jaxdp.driver.loop import Result
from jaxdp.driver.run import Estimate, Run
from jaxdp.driver.stopping import StoppingRule
from jaxdp.operators.bellman import CANCELLED, BellmanOperator, Values, without_remnants
from jaxdp.operators.by_state import StateErrors
from jaxdp.operators.policy import as_probs
from jaxdp.xla.control import select
from jaxdp.xla.fusion import together
from jaxdp.xla.reductions import anywhere, extremes, magnitude, magnitudes

ATTEMPTS, POLISHES = 5, 4  # rounds, each of an upper and a lower run, to prove and to polish
FAITHFUL_ATTEMPTS = 2  # that try the policy of an answer that is right state by state
LEAST_ITERATIONS = 10**6  # that those are allowed: the caller's cap is for the main run
FIRST_AIM, LATER_AIM = 2 / 3, 1 / 16  # the part of the tolerance that they may use up
THINNING = 1e-3  # of the margin per step, at first and each time that it proves too wide
LEAST_MARGIN = 4  # rounding errors of a solution for the error, which must fit well within it
HOPELESS = 16  # margins; a run whose rounding is this large has run away
POLISH_ROUNDING = 5  # roundoffs; times the horizon, the share of an error that polishing leaves


class Plan(NamedTuple):
    """What the rounds so far leave for the next.

    Attributes:
        attempt: Its number, from 1, among the attempts to prove the present answer.
        polished: How many rounds have polished it.
        margin_share: The margin per step, as a part of the tolerance.
        is_hopeful: Whether another attempt may help.
    """

    attempt: Array
    polished: Array
    margin_share: Array
    is_hopeful: Array

    @classmethod
    def first(cls, dtype: Any) -> "Plan":
        """Before any round."""
        return cls(jnp.int32(1), jnp.int32(0), jnp.full((), THINNING, dtype), jnp.bool_(True))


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
        return is_uneven & (answer.horizon < jnp.inf) & (self.plan.polished < POLISHES)

    @property
    def restarts(self) -> Array:
        """Whether it polishes from 0, because the small values may have no right digit."""
        return self.polishes & (self.answer.relative_error == jnp.inf)

    @property
    def is_linearised(self) -> Array:
        """Whether it keeps the answer's own worst case, under a measure of risk."""
        return self.polishes & ~self.restarts

    @property
    def is_faithful(self) -> Array:
        """Whether this round tries to prove the answer as it is, with its own policy."""
        return self.answer.is_by_state & (self.plan.attempt <= FAITHFUL_ATTEMPTS)

    def is_unfinished(self, stopping: StoppingRule) -> Array:
        """Whether there is another run to make."""
        answer, plan = self.answer, self.plan
        is_unproven = ~(answer.error_bound <= near_enough(answer, stopping))
        is_unproven |= (answer.horizon == jnp.inf) & answer.is_by_state
        proves = is_unproven & plan.is_hopeful & (plan.attempt <= ATTEMPTS)
        return self.is_main_next | (answer.has_finished & (proves | self.polishes))

    def base(self, operator: BellmanOperator) -> Values:
        """The values whose error is solved for. The main run's may be an unreduced model's."""
        w, gain = jax.tree.map(lambda x: jnp.where(self.restarts, 0, x), self.answer.v)
        return Values(operator.project(w), gain)


def near_enough(answer: Estimate, stopping: StoppingRule) -> Array:
    """The bound that needs no round. State by state there is no level, so w is twice as large."""
    stretch = jnp.where(answer.is_by_state, 2 * NEAR_ENOUGH, NEAR_ENOUGH)
    return stopping.tolerance(stretch.astype(answer.size.dtype) * answer.size)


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


def error_run(
    criterion: Criterion, operator: BellmanOperator, main: Run, state: Certification
) -> Run:
    """The upper or the lower equation for the answer's error, whichever is next."""
    answer, dtype, is_lower = state.answer, operator.R.dtype, state.is_lower_next
    v, side = state.base(operator), jnp.where(is_lower, -1, 1).astype(dtype)
    advantage, error = state.advantages or operator.advantages(v)
    R, is_first = advantage + side * error, (state.plan.attempt == 1) & ~state.polishes
    if not operator.selection.is_stochastic:
        # At first the lower run tries the upper run's policy alone, whose ties are settled by rule.
        tried = jnp.where(state.is_faithful, answer.rule.policy, state.last.answer.rule.policy)
        is_alone = is_lower & (is_first | state.is_faithful) & ~state.polishes
        R = jnp.where(is_alone & (as_probs(tried, R) == 0), -jnp.inf, R)
    # Polishing needs an equation without the noise of a worst case that is found anew.
    expectation, at_zero = operator.expectation.of_error(operator.P, v.w, state.is_linearised)
    equation = operator.replace(
        R=R - at_zero,
        expectation=expectation,
        reward_error=None if operator.reward_error is None else jnp.zeros((), dtype),
    )

    if not operator.selection.is_stochastic:  # or a margin could make a small value stop for 0
        equation = equation.with_exits_of(answer.rule, is_alone & state.is_faithful)

    goal, margin = _goal_and_margin(operator, main.stopping, state)
    tol = goal * jnp.where(is_first, FIRST_AIM, LATER_AIM)
    margin = jnp.where(state.polishes, 0, margin)
    equation, tol = criterion.with_margin(equation, v, side, margin, tol)

    # Where dawdling is free, margins may add up without end. The last resort needs none.
    has_resort = ~anywhere(criterion.lowest_values(operator) == -jnp.inf) & (R.shape[1] > 1)
    is_bounded = has_resort & ~state.polishes & (not operator.selection.is_stochastic)
    most_rounding = jnp.where(is_bounded, HOPELESS * margin, jnp.inf)
    if not expectation.is_linear:  # its noise may keep a run from its floor, so cut its patience
        most_rounding = jnp.where(state.polishes, jnp.inf, jnp.finfo(dtype).max).astype(dtype)
    stopping = main.stopping.replace(
        most_rounding=most_rounding,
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


def close_round(
    criterion: Criterion,
    operator: BellmanOperator,
    stopping: StoppingRule,
    state: Certification,
    lower: Estimate,
) -> tuple[Estimate, Plan]:
    """The better of the old answer and the new one, and the plan for the next round."""
    old, plan, polishes = state.answer, state.plan, state.polishes
    margin = _goal_and_margin(operator, stopping, state)[1]
    base, upper = state.base(operator), state.last.answer
    new, correction = _midpoint(criterion, operator, old._replace(v=base), upper, lower, polishes)
    # At gamma 1, each step of an episode has put a margin into the bound.
    is_measured = new.has_finished & ~operator.has_gain & ~polishes
    horizon = jnp.fmin(old.horizon, jnp.where(is_measured, new.error_bound / margin, jnp.inf))
    old, new = old._replace(horizon=horizon), new._replace(horizon=horizon)

    proved = _proved(
        criterion, operator, stopping, old._replace(v=base), new, correction, state.is_faithful
    )
    afresh = new._replace(errors=jax.tree.map(jnp.maximum, upper.errors, lower.errors))
    new = select(polishes, select(state.restarts, afresh, _polished(operator, old, new)), proved)
    if not operator.expectation.is_linear:  # the next round proves it, with a free worst case
        new = new._replace(error_bound=jnp.where(state.is_linearised, jnp.inf, new.error_bound))
    if operator.selection.is_stochastic:
        new = _with_regret(operator, new, margin)

    is_unproven = old.error_bound == jnp.inf
    # Small values that are right aren't given up for a bound that is hardly better.
    spoils = (new.relative_error == jnp.inf) & (old.relative_error < jnp.inf)
    is_tighter = new.error_bound < jnp.where(spoils, old.error_bound / 2, old.error_bound)
    is_better = new.has_finished & (is_tighter | is_unproven | polishes)
    # A margin that is too wide makes a cheap loop pay, so only the last failure is believed.
    is_last = (plan.attempt == ATTEMPTS) & ~polishes
    has_failed = is_last & is_unproven & criterion.believes(operator, new.status)
    is_better, new = together((is_better, new), old)
    old = old._replace(status=jnp.where(has_failed, new.status, old.status))

    # Then a loop paid, or the margins of a long episode added up to more than the tolerance.
    is_too_wide = ~new.has_finished | ((new.error_bound < jnp.inf) & (plan.attempt > 1))
    is_too_wide |= margin * horizon > near_enough(new, stopping)
    is_hopeful = (new.error_bound < old.error_bound / 2) | (plan.attempt == 1) | ~operator.has_gain
    after_proof = plan._replace(
        attempt=plan.attempt + 1,
        margin_share=plan.margin_share * jnp.where(is_too_wide, THINNING, 1),
        is_hopeful=is_hopeful | state.is_faithful,
    )
    after_polish = Plan(jnp.int32(1), plan.polished + 1, plan.margin_share, jnp.bool_(True))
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
    tolerance = default_tolerance(new.size.dtype)
    least = abs(jnp.clip(0, *extremes(operator.plain(new.v))))
    claimed = NEAR_ENOUGH * jnp.maximum(old.relative_error, tolerance) * old.size
    is_kept = is_faithful & (correction <= new.error_bound + claimed)
    is_kept &= new.error_bound + claimed < jnp.inf
    kept = new._replace(v=old.v, size=old.size, error_bound=new.error_bound + correction)

    is_even = stopping.has_tol | (new.size < WIDE * least) | (new.error_bound <= tolerance * least)
    unknown = jnp.where(is_even | criterion.is_one_number, 0, jnp.inf).astype(least.dtype)
    return select(is_kept, kept, new._replace(errors=StateErrors(unknown, unknown)))


def _polished(operator: BellmanOperator, old: Estimate, new: Estimate) -> Estimate:
    """The new answer, which has a share of the error that the old one claimed or showed."""
    before, after = operator.plain(old.v), operator.plain(new.v)
    rewards = operator.rewards(new.rule)
    w, u = without_remnants(before, after, rewards == 0), roundoff(after.dtype)
    sizes = abs(w) + abs(rewards) + operator.selection.least_size + least_size(w.dtype)
    seen, dropped = magnitudes(abs(after - before) / sizes, w - after)

    share = jnp.minimum(POLISH_ROUNDING * u * new.horizon, 1)
    error = jnp.where(dropped > 0, seen, jnp.fmin(old.relative_error, seen)) * share
    # A value that may be mostly error is no measure of its state's size.
    is_known = (new.status == 0) & (seen * share < CANCELLED)
    errors = StateErrors(jnp.full_like(error, jnp.inf), jnp.where(is_known, error, jnp.inf))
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
