"""One call of an infinite-horizon solver, in a form that `jit` takes."""

import enum
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.status import Check, Status
from jaxdp.core.tree import Tree, static
from jaxdp.criteria.criterion import Criterion
from jaxdp.driver.run import Run
from jaxdp.driver.stopping import StoppingRule
from jaxdp.methods.method import Method, Start
from jaxdp.model.checked import Model
from jaxdp.model.checks import policy_checks, value_checks
from jaxdp.model.listing import Listing
from jaxdp.operators.bellman import BellmanOperator
from jaxdp.operators.discount import Discount
from jaxdp.operators.parameters import Parameters
from jaxdp.operators.policy import DecisionRule, as_actions, as_probs, effective
from jaxdp.operators.varying import Durations

MOST_ITERATIONS = 2.0**30  # a larger cap would overflow the counter


class Step(enum.Flag):
    """The ways to solve that are compiled. Each is taken only if those before it fail.

    Attributes:
        SWEEP: In the model's order, without a search of its graph.
        SWEEP_REDUCED: The same, after a search that has found free loops or traps.
        ITERATE: By the method, on the whole model.
    """

    SWEEP, SWEEP_REDUCED, ITERATE = 1, 2, 4
    ALL = SWEEP | SWEEP_REDUCED | ITERATE


class Settings(Tree):
    """How a solve is to run. `solvers.infinite.Options` has the user's side of these.

    Attributes:
        wants_iterate: Whether to return the last iterate itself, not an estimate made from it.
        certifies: Whether to compile the certificate; without it, an answer that needs one fails.
    """

    method: Method
    v0: Array | None
    policy0: Array | None
    tol: Any
    has_tol: Any
    max_iterations: Any
    wants_iterate: Any
    strict: Any
    trace: int = static()
    progress: bool = static()
    certifies: bool = static(default=True)
    steps: Step = static(default=Step.ITERATE)

    def main_run(
        self, criterion: Criterion, given: BellmanOperator, reduced: BellmanOperator, status: Array
    ) -> Run:
        """The run that the caller asked for."""
        rule = None
        if self.policy0 is not None and self.method.is_textbook:  # otherwise it only wins ties
            rule = DecisionRule(self.policy0)
        operator, start = criterion.adapt(given, reduced, self.method, Start(self.v0, rule))
        if operator.reward_error is not None:  # the loop needs only the greatest
            operator = operator.replace(reward_error=operator.reward_error.max())
        first = jnp.zeros(len(given.R), jnp.int32)
        incumbent = first if self.policy0 is None else as_actions(self.policy0)
        no_slack = jnp.zeros(len(given.R), given.R.dtype)
        stopping = self.stopping_rule(reduced)
        return Run(
            operator, stopping, start.w, start.rule, incumbent, no_slack, jnp.bool_(True), status
        )

    def in_units_of(self, discount: Discount) -> "Settings":
        """With the tolerance of a gain in the discount's own unit of time."""
        if not isinstance(discount, Durations):
            return self
        return self.replace(tol=jnp.asarray(self.tol, discount.unit.dtype) * discount.unit)

    def stopping_rule(self, operator: BellmanOperator) -> StoppingRule:
        """What the caller asked for, in the operator's precision."""
        dtype = operator.R.dtype
        cap = jnp.minimum(jnp.asarray(self.max_iterations, float), MOST_ITERATIONS)
        return StoppingRule(
            tol=jnp.asarray(self.tol, dtype),
            has_tol=jnp.asarray(self.has_tol, bool),
            max_iterations=cap.astype(jnp.int32),
            wants_iterate=jnp.asarray(self.wants_iterate, bool),
            watched_iterations=jnp.int32(self.trace - 1 if self.method.is_textbook else 0),
            most_rounding=jnp.full((), jnp.inf, dtype),
            aim=self.method.aim,
        )


class Problem(Tree):
    """A model and a criterion. With a `policy`, its values are asked for, not the optimal ones."""

    model: Model
    parameters: Parameters
    criterion: Criterion
    policy: Array | None
    settings: Settings

    def checks(self) -> list[Check]:
        """The rules for everything but the model."""
        model, settings, checks = self.model, self.settings, self.parameters.checks()
        for policy in (self.policy, settings.policy0):
            if policy is not None:
                checks += policy_checks(policy, model.rewards, model.idle)
        checks += self.parameters.time_checks(model, self.policy, is_finite=False)
        checks += self.parameters.risk_checks(model, False, is_endless=True)
        if settings.v0 is not None:
            checks += value_checks(model.ended(settings.v0), "v0")
        broken = jnp.logical_not((settings.tol >= 0) & (settings.max_iterations >= 0))
        return [*checks, Check(Status.BAD_LIMIT, broken, lambda: Status.BAD_LIMIT.advice)]

    def with_settings(self, **changes: Any) -> "Problem":
        """The same problem, solved in another way."""
        return self.replace(settings=self.settings.replace(**changes))

    def in_order(self) -> "Problem":
        """The same problem, with sweeps in order first, if the model is layered and they apply."""
        order, settings = self.model.order, self.settings
        is_watched = settings.method.is_textbook or settings.trace or settings.progress
        is_soft = self.parameters.temperature is not None and self.policy is None
        if (
            not (order and order.is_layered)
            or is_watched
            or is_soft
            or self.parameters.risk
            or self.criterion.is_one_number
        ):
            return self
        return self.with_settings(
            steps=Step.ALL if self.criterion.searches else ~Step.SWEEP_REDUCED
        )

    def listing(self, discount: Discount) -> Listing | None:
        """The entries of the model, or of the policy's chain, in order, if they will be of use."""
        is_used = self.criterion.searches or Step.SWEEP in self.settings.steps
        listing = self.model.listing() if is_used else None
        if listing is None or self.policy is None:
            return listing
        weights = lax.stop_gradient(discount.tilted(self.policy))
        return listing.follow(as_probs(weights, self.model.rewards))

    def in_effect(self) -> "Problem":
        """The same problem in the model's precision, without what it says of terminal states."""
        model, v0 = self.model, self.settings.v0
        policy, policy0 = (
            None if x is None else effective(x, model) for x in (self.policy, self.settings.policy0)
        )
        if v0 is not None:
            v0 = model.ended(jnp.where(v0 == -jnp.inf, 0, v0)).astype(model.rewards.dtype)
        return self.replace(policy=policy).with_settings(v0=v0, policy0=policy0)
