"""One solve, from start to end: check, reduce, iterate, certify, restore, differentiate, report."""

import jax
from jax import Array, lax

from jaxdp.core.rounding import Horizon
from jaxdp.core.status import first_failure, status_of
from jaxdp.criteria.criterion import Criterion
from jaxdp.driver.certificate import run_alone, run_and_certify
from jaxdp.driver.dead_ends import without_dead_ends
from jaxdp.driver.derivative import differentiable
from jaxdp.driver.last_resort import or_last_resort
from jaxdp.driver.monitor import Monitor
from jaxdp.driver.problem import Problem, Settings
from jaxdp.driver.report import Outcome, report
from jaxdp.driver.solution import Solution
from jaxdp.operators.bellman import BellmanOperator
from jaxdp.xla.batching import in_chunks
from jaxdp.xla.control import varying
from jaxdp.xla.fusion import together


@jax.jit
def solve(problem: Problem) -> Solution:
    """The solution. A failure is reported in its status."""
    status = first_failure(problem.model.status, status_of(problem.checks()))
    given, (problem, trapped) = problem, without_dead_ends(problem.in_effect())
    criterion, settings = problem.criterion, problem.settings
    operator = criterion.operator(problem.parameters.operator(problem.model), problem.policy)
    status = first_failure(status, criterion.check(operator))

    # A progress bar follows a whole batch; otherwise `vmap` takes a chunk at a time.
    search = _search if settings.progress else in_chunks(_search, operator.workspace, rereads=True)
    outcome = search(*lax.stop_gradient((criterion, operator, settings, status)))

    root, rule, _ = outcome.fixed_point
    return report(
        given, trapped, outcome, differentiable(operator, root, rule, outcome.status == 0)
    )


@jax.jit
def _search(
    criterion: Criterion, operator: BellmanOperator, settings: Settings, status: Array
) -> Outcome:
    """Everything that has no derivative."""
    operator, status = operator.compact(), varying(status, (operator, settings))
    criterion, reduced = criterion.reduce(operator, status == 0)

    run = together(settings.main_run(criterion, operator, reduced, status))
    monitor = Monitor.of(settings.trace, settings.progress, operator.R)
    carry_out = run_and_certify if settings.certifies else run_alone
    answer, future, monitor = carry_out(criterion, reduced, settings.method, run, monitor)
    if operator.discount.horizon is Horizon.ENDLESS:
        answer, future = or_last_resort(criterion, reduced, run.stopping, answer, future)

    q = operator.q_at(answer.v, future)
    fixed_point = criterion.restore(operator, answer.v, q, answer.rule, answer.status == 0)
    return Outcome.of(fixed_point, answer, monitor, settings.strict)
