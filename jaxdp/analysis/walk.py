"""What occupancy and the stationary distribution share."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.status import Check, Status, first_failure, status_if, status_of
from jaxdp.core.tree import Tree
from jaxdp.criteria.criterion import Root
from jaxdp.driver.derivative import differentiable
from jaxdp.model.checks import start_checks
from jaxdp.model.folds import normalised
from jaxdp.operators.bellman import BellmanOperator
from jaxdp.operators.by_state import spans_many_scales
from jaxdp.operators.parameters import Parameters
from jaxdp.operators.policy import DecisionRule, as_probs
from jaxdp.solvers.stages import Stages
from jaxdp.xla.calculus import nan_derivatives, spoiled, with_derivative_of
from jaxdp.xla.control import varying
from jaxdp.xla.reductions import sums


class Walk(Tree):
    """A policy's process, from a start."""

    stages: Stages
    parameters: Parameters
    start: Array | None

    def checks(self) -> list[Check]:
        """The rules for what isn't in the stages."""
        S = len(self.stages.model.rewards)
        rules = [] if self.start is None else start_checks(self.start, S)
        return self.parameters.checks() + rules + self.stages.time_checks(self.parameters)

    def status(self) -> Array:
        """The outcome of all checks."""
        return first_failure(self.stages.status(), status_of(self.checks()))

    def law(self) -> Array:
        """The start distribution."""
        assert self.start is not None
        return normalised(as_probs(self.start, self.stages.model.rewards[:, 0]))

    def chain(self) -> tuple[BellmanOperator, Array]:
        """The operator of a policy that doesn't change, and its probabilities."""
        model, policy = self.stages.at(jnp.int32(0))
        assert policy is not None
        operator = self.parameters.operator(model)
        return operator.follow(policy), normalised(as_probs(policy, operator.R))


def reported(result: Array, status: Array) -> tuple[Array, Array]:
    status = first_failure(status, status_if(~jnp.isfinite(result), Status.PRECISION))
    result = with_derivative_of(jnp.maximum(result, 0), result)
    return spoiled(nan_derivatives(result, status == 0), status == 0), status


def state_visits(
    chain: BellmanOperator,
    law: Array,
    stops: Array | None,
    ok: Array,
    by_state: Array | bool = False,
) -> Array:
    """Discounted visits to each state before the chain enters one that `stops`.

    They are the derivative of the start value in the rewards, so the derivative rule finds them.
    """
    # The barrier keeps XLA from computing on the zeros, slowly, as it compiles.
    nothing, zero = lax.optimization_barrier(jnp.zeros_like(chain.R)), jnp.zeros((), chain.R.dtype)
    root = Root(nothing[:, 0], zero, zero, nothing)
    rule = DecisionRule(jnp.zeros(len(law), jnp.int32), stops)

    is_wide = spans_many_scales(abs(lax.stop_gradient(chain.R[:, 0])))  # users multiply by them

    def start_value(R: Array) -> Array:
        values = differentiable(
            chain.replace(R=R, reward_error=None, is_by_state=is_wide | by_state), root, rule, ok
        )
        return sums(law * (values.w + values.level))[0]

    # A failure asks for no derivative, so its visits are 0 and don't spoil those of shared inputs.
    value, pullback = jax.vjp(start_value, varying(nothing, (chain, law)))
    return pullback(jnp.where(ok, jnp.ones_like(value), 0))[0][:, 0]
