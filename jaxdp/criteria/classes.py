"""Average reward in several closed classes at once, each of which communicates."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import in_units
from jaxdp.criteria.average import RelativeOperator, instant_steps
from jaxdp.criteria.criterion import Criterion, ErrorBound
from jaxdp.linear.system import LinearSystem
from jaxdp.operators.bellman import Backup, BellmanOperator, Values
from jaxdp.operators.policy import DecisionRule
from jaxdp.xla.arrays import lookup
from jaxdp.xla.reductions import magnitude, magnitudes


class AnchoredOperator(RelativeOperator, kw_only=True):
    """(T w)(s) = max_a R[s, a] + E w[s'] - w[anchor[s]], as in relative value iteration

    At the fixed point, w is the bias plus the gain of the class, and the bias of an anchor is 0.
    """

    anchor: Array

    def gains(self, w: Array) -> Array:
        """That of each state's class."""
        return lookup(w, self.anchor)

    def class_mean(self, x: Array) -> Array:
        """The mean of x over each state's class."""
        total, count = jax.ops.segment_sum(
            jnp.stack([x, jnp.ones_like(x)], 1), self.anchor, len(x)
        ).T
        return lookup(total / count, self.anchor)

    def expect(self, w: Array) -> Array:
        return super().expect(w) - self.discount.charge(self.gains(w)[:, None])

    def greatest_charge(self, v: Values) -> Array:
        if self.discount.is_even:  # the gains are part of w, and count with it
            return abs(v.gain)
        return self.discount.greatest_charge(abs(v.gain) + magnitude(self.gains(v.w)))

    def advantages(self, v: Values) -> tuple[Array, Array]:
        advantage, error = super().advantages(v)
        charge = self.discount.charge(self.gains(v.w)[:, None])
        rounding = in_units((1 + self.discount.roundoffs) * abs(charge))
        return advantage - charge, error + jnp.where(advantage > -jnp.inf, rounding, 0)

    def normalize(self, v: Values, last: Backup) -> Values:
        return Values(v.w + v.gain, jnp.zeros_like(v.gain))

    def linear_system(
        self, rule: DecisionRule, w: Array, damping: Array | float = 0.0
    ) -> LinearSystem:
        return super().linear_system(rule, w, damping).replace(anchor=self.anchor)


class ClassGains(Criterion[AnchoredOperator]):
    """The answer is the gains, in the maximum norm."""

    is_one_number: ClassVar[bool] = True

    def bound(self, operator: AnchoredOperator, backup: Backup) -> ErrorBound:
        """Odoni's bound holds in each class."""
        residual, size = backup.residual_norm, magnitude(operator.gains(backup.v.w))
        expected, zero = residual + backup.rounding_error, jnp.zeros_like(size)
        proven = expected + operator.summation_error(backup.w_norm)
        return ErrorBound(zero, proven, expected, residual, size, size, zero + jnp.inf)

    def confirm(self, operator: BellmanOperator, v: Values, q: Array, bound: Array) -> Array | None:
        return instant_steps(operator, v, q, bound)

    def norms(self, operator: BellmanOperator, *values: Values) -> list[Array]:
        assert isinstance(operator, AnchoredOperator)
        return magnitudes(*(operator.gains(v.w) for v in values))
