"""The main run, and then whatever more it takes to prove its answer.

Usually the last backup's bound will do. Where rounding, times the horizon, keeps it above the
tolerance, or where gamma is 1 and the horizon is unknown, the error is solved for: v* - v is the
value of the same model with the advantages at v as its rewards. Those are known to within a small
error each. Solved with the errors added, it gives an upper bound on v*; with them taken away, a
lower bound, and a policy that earns it. The midpoint is the new answer.

The main run and these upper and lower runs all go through one compiled loop.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import default_tolerance, roundoff
from jaxdp.core.status import Status, first_failure
from jaxdp.criteria.criterion import Criterion
from jaxdp.driver.loop import Result, iterate
from jaxdp.driver.monitor import Monitor
from jaxdp.driver.run import Estimate, Run
from jaxdp.driver.stopping import StoppingRule
from jaxdp.methods.handover import with_handover
from jaxdp.methods.method import Method
from jaxdp.operators.bellman import BellmanOperator, Values
from jaxdp.operators.policy import as_probs
from jaxdp.xla.arrays import pick
from jaxdp.xla.control import placeholder, repeat, select, true_unless_batched, varying, when
from jaxdp.xla.fusion import together
from jaxdp.xla.reductions import magnitude, rough_sums

ROUNDS = 5  # of an upper and a lower run
LEAST_ITERATIONS = 10**6  # that those are allowed: the caller's cap is for the main run
FIRST_AIM, LATER_AIM = 2 / 3, 1 / 16  # the part of the tolerance that they may use up
THINNING = 1e-3  # of the margin per step, at first and each time that it proves too wide
LEAST_MARGIN = 4  # rounding errors of a solution for the error, which must fit well within it
NEAR_ENOUGH = 2  # the default tolerance stretches this far to save two more runs
LENIENCY = 10  # and this far where rounding allows no better
REWARD_SHARE, ENTROPY_SHARE = 0.1, 0.01  # an answer of 0 counts as this part of a step's worth


class Certification(NamedTuple):
    """The best `answer` after some `runs`: the main one, and then upper and lower ones in turn.

    Attributes:
        last: What the last run found.
        advantages: Those at the answer, with their errors, if they are costly to compute twice.
        margin_share: The margin per step, as a part of the tolerance.
        is_hopeful: Whether another round may help.
    """

    runs: Array
    answer: Estimate
    last: Result
    advantages: tuple[Array, Array] | None
    margin_share: Array
    is_hopeful: Array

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
    def round(self) -> Array:
        """The round, from 1, that the next run belongs to."""
        return (self.runs + 1) >> 1


def run_alone(
    criterion: Criterion, operator: BellmanOperator, method: Method, main: Run, monitor: Monitor
) -> Result:
    """The main run without a certificate. It fails wherever one could help."""
    result = iterate(criterion, method, main, monitor, jnp.bool_(True))
    return _judged(result, _near_enough(result.answer, main.stopping))


def run_and_certify(
    criterion: Criterion, operator: BellmanOperator, method: Method, main: Run, monitor: Monitor
) -> Result:
    """The main run, and as many more as its answer needs."""
    stopping = main.stopping

    def is_unfinished(state: Certification) -> Array:
        may_improve = state.is_hopeful & (state.round <= ROUNDS)
        return state.is_main_next | (_needs_certificate(state.answer, stopping) & may_improve)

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
        answer, margin_share, is_hopeful = when(
            state.is_lower_next,
            lambda _: _close_round(criterion, operator, stopping, state, last.answer),
            (answer, state.margin_share, state.is_hopeful),
        )
        return Certification(
            state.runs + 1, answer, last, state.advantages, margin_share, is_hopeful
        )

    blank = placeholder(
        iterate, criterion, with_handover(method, main.is_main), main, monitor, main.is_main
    )
    advantages = None if blank.future is None else (blank.future, blank.future)
    share = jnp.full((), THINNING, operator.R.dtype)
    state = Certification(jnp.int32(0), blank.answer, blank, advantages, share, jnp.bool_(True))
    state = repeat(is_unfinished, run_once, varying(state, main.status))

    answer, future = state.answer, state.last.future
    if future is not None:
        future = when(state.runs > 1, lambda _: operator.expect(answer.v.w), future)
    tolerance = stopping.tolerance(_lenient_size(operator, answer))
    return _judged(Result(answer, future, state.last.monitor), tolerance)


def _judged(result: Result, tolerance: Array) -> Result:
    """The result with its final status."""
    answer = result.answer
    is_within = answer.has_finished & (answer.error_bound <= tolerance)
    failure = first_failure(answer.status, Status.PRECISION)
    status = jnp.where(is_within, jnp.int32(Status.CONVERGED), failure)
    return result._replace(answer=answer._replace(status=status))


def _with_P(P: Any, run: Run) -> Run:
    """All runs have the same P, which a branch would copy."""
    return run._replace(operator=run.operator.replace(P=P))


def _near_enough(answer: Estimate, stopping: StoppingRule) -> Array:
    return stopping.tolerance(NEAR_ENOUGH * answer.size)


def _needs_certificate(answer: Estimate, stopping: StoppingRule) -> Array:
    return answer.has_finished & ~(answer.error_bound <= _near_enough(answer, stopping))


def _base(operator: BellmanOperator, state: Certification) -> Values:
    """The values whose error is solved for. The main run's may be those of an unreduced model."""
    w, gain = state.answer.v
    return Values(operator.project(w), gain)


def _goal_and_margin(
    operator: BellmanOperator, stopping: StoppingRule, state: Certification
) -> tuple[Array, Array]:
    """The bound that this round is after, and the margin per step where gamma is 1."""
    size = jnp.maximum(state.answer.size, stopping.least_size)
    goal = jnp.clip(
        stopping.tolerance(size), roundoff(size.dtype) * size, default_tolerance(size.dtype) * size
    )
    least = LEAST_MARGIN * operator.rounding_error(goal, goal)
    return goal, jnp.maximum(goal * state.margin_share, least)


def _error_run(
    criterion: Criterion, operator: BellmanOperator, main: Run, state: Certification
) -> Run:
    """The upper or the lower equation for the answer's error, whichever is next."""
    answer, dtype, is_lower = state.answer, operator.R.dtype, state.is_lower_next
    v, side = _base(operator, state), jnp.where(is_lower, -1, 1).astype(dtype)
    advantage, error = state.advantages or operator.advantages(v)
    R = advantage + side * error
    if not operator.selection.is_stochastic:
        # At first the lower run tries the upper run's policy alone, whose ties are settled by rule.
        is_other = as_probs(state.last.answer.rule.policy, R) == 0
        R = jnp.where(is_lower & (state.round == 1) & is_other, -jnp.inf, R)
    equation = operator.replace(
        R=R,
        reward_error=None if operator.reward_error is None else jnp.zeros((), dtype),
        resolution=None if operator.resolution is None else jnp.full((), jnp.inf, dtype),
    )

    goal, margin = _goal_and_margin(operator, main.stopping, state)
    tol = goal * jnp.where(state.round == 1, FIRST_AIM, LATER_AIM)
    equation, tol = criterion.with_margin(equation, v, side, margin, tol)

    stopping = main.stopping.replace(
        tol=tol,
        has_tol=jnp.bool_(True),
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
        tie_slack=jnp.where(state.round == 1, answer.tie_slack, 0),
        is_main=jnp.bool_(False),
    )


def _close_round(
    criterion: Criterion,
    operator: BellmanOperator,
    stopping: StoppingRule,
    state: Certification,
    lower: Estimate,
) -> tuple[Estimate, Array, Array]:
    """The better of the old answer and the new one, the next margin, and whether to go on."""
    old, new = state.answer, _midpoint(criterion, operator, state.answer, state.last.answer, lower)
    if operator.selection.is_stochastic:
        new = _with_regret(operator, new, _goal_and_margin(operator, stopping, state)[1])
    is_unproven = old.error_bound == jnp.inf
    is_better = new.has_finished & ((new.error_bound < old.error_bound) | is_unproven)
    # A margin that is too wide makes a cheap loop pay, so only the last failure is believed.
    has_failed = (state.round == ROUNDS) & is_unproven & criterion.believes(operator, new.status)
    is_better, new = together((is_better, new), old)
    answer = select(
        is_better, new, old._replace(status=jnp.where(has_failed, new.status, old.status))
    )

    # Then a loop paid, or the margins of a long episode added up to more than the tolerance.
    is_too_wide = ~new.has_finished | ((new.error_bound < jnp.inf) & (state.round > 1))
    is_hopeful = (new.error_bound < old.error_bound / 2) | (state.round == 1) | ~operator.has_gain
    return answer, state.margin_share * jnp.where(is_too_wide, THINNING, 1), is_hopeful


def _midpoint(
    criterion: Criterion, operator: BellmanOperator, old: Estimate, upper: Estimate, lower: Estimate
) -> Estimate:
    """The old answer, corrected by the mean of the upper and the lower solution for its error."""
    unsolved = jnp.maximum(upper.error_bound, lower.error_bound)
    half_gap = Values(*(high / 2 - low / 2 for high, low in zip(upper.v, lower.v, strict=True)))
    # Without a proof, the upper side alone is the better start for the next round.
    change = upper.v.w - jnp.where(unsolved < jnp.inf, half_gap.w, 0)
    v = Values(operator.project(old.v.w + change), old.v.gain + (upper.v.gain - half_gap.gain))
    v, half_gap = together((v, half_gap))
    size, gap, correction = criterion.norms(operator, v, half_gap, upper.v)
    levels = operator.discount.level(abs(v.gain) + abs(upper.v.gain))
    # Halving, subtracting and adding the correction each round once.
    bound = gap + unsolved + 3 * roundoff(size.dtype) * (size + correction + levels)
    status = first_failure(
        *(jnp.where(x.has_finished, 0, x.status) for x in (upper, lower)),
        upper.status,
        lower.status,
    )
    return old._replace(
        v=v, rule=lower.rule, error_bound=bound, loss_bound=2 * bound, size=size, status=status
    )


def _with_regret(operator: BellmanOperator, answer: Estimate, margin: Array) -> Estimate:
    """Users get the probabilities of the rounded answer, not those of the lower run."""
    size = magnitude(answer.v.w)
    error = answer.error_bound + operator.rounding_error(size, abs(answer.v.gain))
    # At gamma 1, each step of an episode has put a margin into the bound.
    steps = jnp.where(
        operator.has_gain, operator.discount.longest_horizon, 2 * answer.error_bound / margin
    )
    return answer._replace(loss_bound=answer.loss_bound + operator.selection.regret(error) * steps)


def _lenient_size(operator: BellmanOperator, answer: Estimate) -> Array:
    """What the default tolerance is relative to, once nothing more can be done.

    An answer may be 0, so it can't be the only measure: its rewards and entropy count too.
    """
    rewards = abs(operator.R) + (0 if operator.reward_error is None else operator.reward_error)
    earned = pick(rewards, answer.rule.policy)
    usual_reward = rough_sums(jnp.where(earned < jnp.inf, earned, 0))[0] * (1 / len(earned))
    entropy = operator.selection.error(operator.R.shape[1])
    return jnp.maximum(
        LENIENCY * answer.size, jnp.maximum(REWARD_SHARE * usual_reward, ENTROPY_SHARE * entropy)
    )
