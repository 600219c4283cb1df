"""One solve, from start to end: check, reduce, iterate, certify, restore, differentiate, report."""

import jax
from jax import Array, lax

from jaxdp.core.rounding import Horizon
from jaxdp.core.status import Status, first_failure, status_of
from jaxdp.criteria.criterion import Criterion
from jaxdp.driver.certificate import confirmed, run_alone, run_and_certify
from jaxdp.driver.dead_ends import without_dead_ends
from jaxdp.driver.derivative import differentiable
from jaxdp.driver.growth import narrowed, with_ends_at_rest, with_growth_bounded
from jaxdp.driver.last_resort import or_last_resort
from jaxdp.driver.loop import Result
from jaxdp.driver.monitor import Monitor
from jaxdp.driver.ordered import solve_in_order
from jaxdp.driver.problem import Problem, Settings, Step
from jaxdp.driver.report import Outcome, report
from jaxdp.driver.solution import Solution
from jaxdp.operators.bellman import BellmanOperator
from jaxdp.xla.batching import in_chunks
from jaxdp.xla.control import select, varying, when
from jaxdp.xla.fusion import together


@jax.jit
def solve(problem: Problem) -> Solution:
    """The solution. A failure is reported in its status."""
    status = first_failure(problem.model.status, status_of(problem.checks()))
    given, (problem, trapped) = problem, without_dead_ends(problem.in_effect())
    operator, outcome = find(problem, operator_of(problem), status)
    root, rule, _ = outcome.fixed_point
    return report(
        given, trapped, outcome, differentiable(operator, root, rule, outcome.status == 0)
    )


def operator_of(problem: Problem) -> BellmanOperator:
    """The model's Bellman operator."""
    return with_ends_at_rest(problem.parameters.operator(problem.model))


def find(
    problem: Problem, operator: BellmanOperator, status: Array
) -> tuple[BellmanOperator, Outcome]:
    """The operator that the criterion asks about, and the search for its fixed point."""
    criterion = problem.criterion.replace(listing=problem.listing(operator.discount))
    settings = problem.settings.in_units_of(operator.discount)
    operator = criterion.operator(operator, problem.policy)
    status = first_failure(status, criterion.check(operator))

    # A progress bar follows a whole batch; otherwise `vmap` takes a chunk at a time.
    chunked = search if settings.progress else in_chunks(search, operator.workspace, rereads=True)
    return operator, chunked(*lax.stop_gradient((criterion, operator, settings, status)))


@jax.jit
def search(
    criterion: Criterion, operator: BellmanOperator, settings: Settings, status: Array
) -> Outcome:
    """Everything that has no derivative. A layered model is first swept in its order."""
    whole = operator = operator.compact()
    is_unproven = None
    status = varying(status, (operator, settings))
    if operator.discount.may_grow:
        whole, kept, status = with_growth_bounded(operator, status, criterion.searches)
        operator, settings, is_unproven = narrowed(whole, settings, kept)

    def restored(criterion: Criterion, result: Result) -> Outcome:
        answer, future, monitor = result
        q = whole.q_at(answer.v, future)
        if is_unproven is not None:
            answer = select(is_unproven, answer.unproven(), answer)
        answer = confirmed(criterion, whole, settings, answer, q)
        fixed_point = criterion.restore(operator, answer.v, q, answer.rule, answer.status == 0)
        return Outcome.of(fixed_point, answer, monitor, settings.strict)

    def in_order(criterion: Criterion, reduced: BellmanOperator, needed: Array) -> Outcome:
        answer = solve_in_order(criterion.listing, reduced, settings.stopping_rule(reduced), needed)
        answer = answer._replace(status=first_failure(status, answer.status))
        return restored(criterion, Result(answer, None, Monitor(None, False)))

    def in_full(_: Outcome | None) -> Outcome:
        known, reduced = criterion.reduce(operator, status == 0)

        def iterated(_: Outcome | None) -> Outcome:
            return restored(known, _iterate(known, operator, reduced, settings, status))

        if Step.SWEEP_REDUCED not in settings.steps:
            return iterated(None)
        outcome = in_order(known, reduced, (status == 0) & ~known.is_as_presumed())
        return when(outcome.status == Status.STALLED, iterated, outcome)

    if Step.SWEEP not in settings.steps:
        return in_full(None)
    outcome = in_order(*criterion.presume(operator), status == 0)
    if settings.steps is Step.SWEEP:
        return outcome
    return when(outcome.status == Status.STALLED, in_full, outcome)


def _iterate(
    criterion: Criterion,
    given: BellmanOperator,
    reduced: BellmanOperator,
    settings: Settings,
    status: Array,
) -> Result:
    """The main run, the certificate, and the last resort."""
    run = together(settings.main_run(criterion, given, reduced, status))
    monitor = Monitor.of(settings.trace, settings.progress, given.R)
    carry_out = run_and_certify if settings.certifies else run_alone
    answer, future, monitor = carry_out(criterion, reduced, settings.method, run, monitor)
    if given.discount.horizon is Horizon.ENDLESS:
        answer, future = or_last_resort(criterion, reduced, run.stopping, answer, future)
    return Result(answer, future, monitor)
