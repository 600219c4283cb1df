"""Average reward per step."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.status import Status, status_if
from jaxdp.criteria.criterion import Criterion, ErrorBound, FixedPoint, Root, centred
from jaxdp.graph.reachability import closed_part, may_enter
from jaxdp.linear.system import LinearSystem
from jaxdp.model.checked import Model
from jaxdp.operators.bellman import Backup, BellmanOperator, Improvement, Values
from jaxdp.operators.policy import DecisionRule, likely
from jaxdp.xla.arrays import pick
from jaxdp.xla.control import when
from jaxdp.xla.reductions import anywhere, extremes, rough_sums

LINES = 0.1, 0.5, 0.9  # where, in the range of possible gains, to look for two that differ
SAMPLE = 15  # states, whose median bias stands for the usual one


class RelativeOperator(BellmanOperator):
    """T at gamma 1, where w is the bias, and matters only up to a constant."""

    @property
    def has_gain(self) -> Array:
        return jnp.bool_(True)

    def normalize(self, v: Values, last: Backup) -> Values:
        """With the usual state's bias at 0, so that a huge penalty rounds no other away."""
        sample = v.w[:: max(len(v.w) // SAMPLE, 1)]
        return v._replace(w=v.w - jnp.sort(sample)[len(sample) // 2])

    def without_level(self, last: Backup, v: Values, may_be_zero: Array) -> Values:
        return self.normalize(v, last)

    def linear_system(
        self, rule: DecisionRule, w: Array, damping: Array | float = 0.0
    ) -> LinearSystem:
        damped = self.discount.damped(damping)
        return LinearSystem.relative(self.chain(rule, w), len(w), damped.gamma, damped.delta)


class Average(Criterion[BellmanOperator]):
    """lim (1 / n) E sum_{t < n} r_t, which must be the same from every state."""

    is_one_number: ClassVar[bool] = True

    def operator(self, operator: BellmanOperator, policy: Array | None) -> BellmanOperator:
        return RelativeOperator(**vars(super().operator(operator, policy)))

    def bound(self, operator: BellmanOperator, backup: Backup) -> ErrorBound:
        """Odoni: the gain lies between the least and the greatest entry of T w - w."""
        gain, residual = centred(operator, backup)
        expected = residual + backup.rounding_error
        proven = expected + operator.summation_error(backup.w_norm)
        # The bias has states of every size, and nothing bounds the time over which it adds up.
        zero = jnp.zeros_like(gain)
        return ErrorBound(gain, proven, expected, residual, abs(gain), zero, zero + jnp.inf)

    def diagnose(
        self,
        operator: BellmanOperator,
        backup: Backup,
        improvement: Improvement,
        needed: Array,
        most_passes: Array,
    ) -> Array:
        """A closed set's gain is a mean of its residuals, so two sets may prove to differ."""
        (rule, residual), R, error = improvement, operator.R, backup.rounding_error

        def search(_: Array) -> Array:
            policy = likely(rule.policy)
            chain = operator.P.restrict(policy)

            def policy_leaks(outside: Array) -> Array:
                return may_enter(chain, outside, R.dtype)[:, 0]

            def any_action_leaks(outside: Array) -> Array:
                return (may_enter(operator.P, outside, R.dtype) & (R != -jnp.inf)).any(1)

            # Every gain lies within the residuals, and within the rewards.
            least, most = extremes(operator.selection.mean(R, policy) - backup.v.gain)
            low = jnp.maximum(backup.least_residual, least)
            high = jnp.minimum(backup.greatest_residual, most)

            def separates(share: Array) -> Array:
                """Whether the policy can stay above a line that some states can't get up to."""
                line = low + share * (high - low)
                rich = anywhere(
                    closed_part(policy_leaks, residual > line + error, needed, most_passes)
                )
                below = rich & (residual < line - error)
                return anywhere(closed_part(any_action_leaks, below, needed, most_passes))

            return status_if(lax.map(separates, np.array(LINES, R.dtype)), Status.GAIN_VARIES)

        return when(needed, search, jnp.int32(Status.CONVERGED))

    def norms(self, operator: BellmanOperator, *values: Values) -> list[Array]:
        return [abs(v.gain) for v in values]

    def hidden_size(self, operator: BellmanOperator, policy: Array) -> Array:
        """The usual reward, if the gain can be 0: a tiny chance of a reward is no such case."""
        rewards, chain = pick(operator.R, policy), operator.P.restrict(policy)

        def leaks(outside: Array) -> Array:
            return may_enter(chain, outside, rewards.dtype)[:, 0]

        least, most = extremes(rewards)
        may_cancel = (least < 0) & (most > 0)
        may_rest = anywhere(closed_part(leaks, rewards == 0, ~may_cancel))
        # A power mean, which a few huge rewards don't move.
        roots = jnp.where(rewards == 0, 0, lax.rsqrt(abs(rewards)))
        count, total = rough_sums((rewards != 0).astype(rewards.dtype), roots)
        usual = jnp.where((may_cancel | may_rest) & (count > 0), (count / total) ** 2, 0)
        return usual + super().hidden_size(operator, policy)

    def restore(
        self, given: BellmanOperator, v: Values, q: Array, rule: DecisionRule, converged: Array
    ) -> FixedPoint:
        return FixedPoint(Root(v.w - v.w[0], jnp.zeros_like(v.gain), v.gain, q - v.w[0]), rule)

    def present(self, root: Root) -> tuple[Array, Array | None]:
        return -root.w[0], root.gain  # 0 already, but so must its derivative be

    def ended(self, model: Model, v: Array) -> Array:
        return v  # a terminal state has a bias like any other
