"""The main run, and then whatever more it takes to prove its answer.

Usually the last backup's bound will do. Where rounding, times the horizon, keeps it above the
tolerance, or where gamma is 1 and the horizon is unknown, the error is solved for, in the rounds of
`rounds.py`. The main run and the runs of those rounds all go through one compiled loop.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import (
    LENIENCY,
    NEAR_ENOUGH,
    Horizon,
    default_tolerance,
)
from jaxdp.core.status import Status, first_failure, is_among, status_if
from jaxdp.criteria.criterion import Criterion
from jaxdp.driver.loop import Result, iterate
from jaxdp.driver.monitor import Monitor
from jaxdp.driver.problem import Settings
from jaxdp.driver.rounds import Certification, Plan, close_round, error_run, near_enough
from jaxdp.driver.run import Estimate, Run
from jaxdp.driver.stopping import StoppingRule
from jaxdp.methods.handover import with_handover
from jaxdp.methods.method import Method
from jaxdp.operators.bellman import BellmanOperator
from jaxdp.xla.control import placeholder, repeat, select, true_unless_batched, varying, when
from jaxdp.xla.fusion import together

LONGEST_ROW = 4096  # whose rounding, at worst, stays within the tolerance over a short horizon
FAR_OFF = 0.1  # of an answer: rounding alone seldom leaves such a bound
REWARD_SHARE, ENTROPY_SHARE = 0.1, 0.01  # an answer of 0 counts as this part of a step's worth


def run_alone(
    criterion: Criterion, operator: BellmanOperator, method: Method, main: Run, monitor: Monitor
) -> Result:
    """The main run without a certificate. It fails wherever one could help."""
    result = iterate(criterion, method, main, monitor, jnp.bool_(True))
    return _judged(result, near_enough(result.answer, main.stopping), NEAR_ENOUGH)


def run_and_certify(
    criterion: Criterion, operator: BellmanOperator, method: Method, main: Run, monitor: Monitor
) -> Result:
    """The main run, and as many more as its answer needs."""
    stopping = main.stopping
    if _needs_no_certificate(operator):
        result = iterate(criterion, method, main, monitor, jnp.bool_(True))
        return _judged_leniently(criterion, operator, stopping, result)
    main = main._replace(
        operator=main.operator.replace(expectation=operator.expectation.ready_for_errors())
    )

    def is_unfinished(state: Certification) -> Array:
        return state.is_unfinished(stopping)

    def run_once(state: Certification) -> Certification:
        if state.advantages is not None:
            fresh = when(
                state.is_upper_next,
                lambda _: operator.advantages(state.base(operator)),
                state.advantages,
            )
            state = state._replace(advantages=fresh)

        def next_run(_: Run) -> Run:
            return _with_P(None, error_run(criterion, operator, main, state))

        run = _with_P(operator, when(~state.is_main_next, next_run, _with_P(None, main)))
        is_needed = true_unless_batched(is_unfinished(state))
        last = iterate(
            criterion, with_handover(method, run.is_main), run, state.last.monitor, is_needed
        )

        last, answer = together((last, select(run.is_main, last.answer, state.answer)))
        answer, plan = when(
            state.is_lower_next,
            lambda _: close_round(criterion, operator, stopping, state, last.answer),
            (answer, state.plan),
        )
        return Certification(state.runs + 1, answer, last, state.advantages, plan)

    blank = placeholder(
        iterate, criterion, with_handover(method, main.is_main), main, monitor, main.is_main
    )
    advantages = None if blank.future is None else (blank.future, blank.future)
    state = Certification(
        jnp.int32(0), blank.answer, blank, advantages, Plan.first(operator.R.dtype)
    )
    state = repeat(is_unfinished, run_once, varying(state, main.status))

    answer, future = state.answer, state.last.future
    if future is not None:
        future = when(state.runs > 1, lambda _: operator.expect(answer.v.w), future)
    result = Result(answer, future, state.last.monitor)
    return _judged_leniently(criterion, operator, stopping, result)


def confirmed(
    criterion: Criterion, operator: BellmanOperator, settings: Settings, answer: Estimate, q: Array
) -> Estimate:
    """The answer, with what the criterion can tell only from the answer itself."""
    if (factor := criterion.confirm(operator, answer.v, q, answer.error_bound)) is not None:
        bound, stopping = factor * answer.error_bound, settings.stopping_rule(operator)
        is_off = (bound > stopping.tolerance(LENIENCY * answer.size)) & (
            factor > jnp.where(stopping.has_tol, 1, LENIENCY)
        )
        has_run = is_among(answer.status, Status.CONVERGED, Status.PRECISION, Status.STALLED)
        status = first_failure(
            status_if(has_run & (factor == jnp.inf), Status.UNBOUNDED),
            answer.status,
            status_if(is_off, Status.PRECISION),
        )
        answer = answer._replace(
            error_bound=bound, loss_bound=factor * answer.loss_bound, status=status
        )
    is_unexplained = is_among(answer.status, Status.PRECISION, Status.STALLED)
    if not operator.expectation.is_linear:
        return _unless_unsettled(criterion, operator, settings, answer)
    cause = criterion.explain(operator, answer.v, answer.rule.policy, is_unexplained)
    return answer if cause is None else answer._replace(status=first_failure(cause, answer.status))


def _unless_unsettled(
    criterion: Criterion, operator: BellmanOperator, settings: Settings, answer: Estimate
) -> Estimate:
    """Undiscounted, a worst case may keep the process from ending, or split it into classes."""
    is_lost = is_among(answer.status, Status.PRECISION, Status.STALLED, Status.OVERFLOW)
    is_lost &= settings.certifies & ~(answer.error_bound < FAR_OFF * answer.size)
    is_lost |= (answer.status == Status.GAIN_VARIES) | criterion.has_traps()
    unsettled = status_if(is_lost & operator.discount.is_one, Status.UNSETTLED)
    return answer._replace(status=first_failure(unsettled, answer.status))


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


def _with_P(source: Any, run: Run) -> Run:
    """With an operator's P, or with none. All runs have the same, which a branch would copy."""
    operator = run.operator.replace(P=source and source.P)
    if not operator.expectation.is_linear:
        rows = source and source.expectation.rows
        operator = operator.replace(expectation=operator.expectation.replace(rows=rows))
    return run._replace(operator=operator)
