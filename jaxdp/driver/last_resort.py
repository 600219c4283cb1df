"""What is left to try when the horizon is too long for the certificate."""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array

from jaxdp.core.status import Status, is_among
from jaxdp.criteria.criterion import Criterion
from jaxdp.driver.eliminating import eliminate
from jaxdp.driver.monotone import enclose
from jaxdp.driver.run import Estimate
from jaxdp.driver.stopping import StoppingRule
from jaxdp.linear.choice import Eliminator
from jaxdp.operators.bellman import BellmanOperator
from jaxdp.xla.batching import when_seldom
from jaxdp.xla.control import select

QUICK_ELIMINATION = 100  # sweeps; along so narrow a band, an enclosure would take millions


def or_last_resort(
    criterion: Criterion,
    operator: BellmanOperator,
    stopping: StoppingRule,
    answer: Estimate,
    future: Array | None,
) -> tuple[Estimate, Array | None]:
    """The answer and its E w[s']; or, if rounding has defeated it, the first that succeeds."""
    if operator.selection.is_stochastic or not operator.expectation.is_linear:
        return answer, future
    eliminator = Eliminator(operator.linear_system(answer.rule, answer.v.w))
    resorts: list[Callable[..., Estimate]] = []
    if criterion.may_dawdle and operator.R.shape[1] > 1:
        resorts.append(enclose)
    if eliminator:
        place = 0 if eliminator.cost <= QUICK_ELIMINATION else len(resorts)
        resorts.insert(place, functools.partial(eliminate, eliminator))

    def attempt(
        resort: Callable[..., Estimate], old: Any, criterion: Any, operator: Any, *rest: Any
    ) -> Any:
        new = resort(criterion, operator, *rest, old[0])
        future = None if old[1] is None else operator.expect(new.v.w)
        return select(new.status == 0, (new, future), old)

    for resort in resorts:
        answer, future = when_seldom(
            is_among(answer.status, Status.PRECISION, Status.STALLED) & ~operator.discount.grows,
            functools.partial(attempt, resort),
            (answer, future),
            *(criterion, operator, stopping),
            workspace=max(eliminator.workspace, operator.workspace),
        )
    return answer, future
