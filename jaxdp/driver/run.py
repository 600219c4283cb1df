"""What the loop is given, and what it gives back."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.status import Status, first_failure, is_among
from jaxdp.driver.stopping import StoppingRule
from jaxdp.operators.bellman import BellmanOperator, Values
from jaxdp.operators.by_state import StateErrors
from jaxdp.operators.policy import DecisionRule


class Run(NamedTuple):
    """An equation for the loop to solve: the main one, or that of an answer's error.

    Attributes:
        w: The first values; None for 0.
        first_rule: The rule that the main run evaluates first; None for a greedy one.
        incumbent: The actions that win ties in the answer, if within `tie_slack` or rounding.
        status: Anything but 0 ends the run at once.
    """

    operator: BellmanOperator
    stopping: StoppingRule
    w: Array | None
    first_rule: DecisionRule | None
    incumbent: Array
    tie_slack: Array
    is_main: Array
    status: Array

    @property
    def starts_at_zero(self) -> Array:
        """Whether w is known to be 0 at first, as it is for every error."""
        return ~self.is_main | (self.w is None)


class Estimate(NamedTuple):
    """Values within `error_bound` of the solution, and a rule that loses `loss_bound` at most.

    Attributes:
        size: The size of the answer, to which the default tolerance is relative.
        errors: Those of the states one by one; 0 if the bound says enough of them.
        horizon: A bound on the steps over which a residual adds up; inf if there is none.
        tie_slack: How near to the best an action had to be, to count as tied.
    """

    v: Values
    rule: DecisionRule
    error_bound: Array
    loss_bound: Array
    size: Array
    errors: StateErrors
    horizon: Array
    tie_slack: Array
    iterations: Array
    status: Array

    @property
    def is_by_state(self) -> Array:
        """Whether it has small values, of which the bound says too little."""
        return self.errors.per_step > 0

    @property
    def relative_error(self) -> Array:
        """About the greatest error of any state, relative to its own size."""
        return self.errors.over(self.horizon)

    @property
    def has_finished(self) -> Array:
        """Whether the method went as far as it could, so that only the bound is left to judge."""
        return is_among(self.status, Status.CONVERGED, Status.STALLED)

    def unproven(self) -> "Estimate":
        """The same values, with no claim to be near the solution."""
        unknown = jnp.full_like(self.error_bound, jnp.inf)
        status = first_failure(self.status, Status.MAX_ITERATIONS)
        return self._replace(error_bound=unknown, loss_bound=unknown, status=status)
