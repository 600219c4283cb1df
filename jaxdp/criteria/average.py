"""Average reward per step, or per unit of time."""

from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.rounding import Horizon, default_tolerance
from jaxdp.core.status import Status, first_failure, status_if
from jaxdp.criteria.criterion import Criterion, ErrorBound, FixedPoint, Root, centred
from jaxdp.graph.reachability import closed_part, may_enter
from jaxdp.linear.system import LinearSystem
from jaxdp.model.checked import Model
from jaxdp.operators.bellman import Backup, BellmanOperator, Improvement, Values
from jaxdp.operators.policy import DecisionRule, likely
from jaxdp.operators.varying import INSTANT_STEPS, Durations
from jaxdp.xla.arrays import pick
from jaxdp.xla.control import until_stable, varying, when
from jaxdp.xla.reductions import anywhere, best, extremes, rough_sums

LINES = 0.1, 0.5, 0.9  # where, in the range of possible gains, to look for two that differ
MOST_STRETCH = 16  # of the bound on a gain, for steps that take no time
MOST_STEPS, MOST_READS = 1 << 18, 10**10  # and entries of P, in the search for the least time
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
        if not operator.expectation.keeps_support:
            return jnp.int32(Status.CONVERGED)  # no set is sure to be closed

        def search(_: Array) -> Array:
            policy = likely(rule.policy)
            splits = _splitter(operator, policy, needed, most_passes)

            # Every gain lies within the residuals, and within the rewards.
            rewards = operator.per_unit(operator.selection.mean(R, policy), policy)
            least, most, low, high = extremes(
                rewards - backup.v.gain, operator.per_unit(residual, policy)
            )
            low, high = jnp.maximum(low, least), jnp.minimum(high, most)

            def separates(share: Array) -> Array:
                """Whether the policy can stay above a line that some states can't get up to."""
                line = low + share * (high - low)
                own = any_action = residual - operator.discount.under(policy).charge(line)
                if not operator.discount.is_even:  # at that gain, another action may be the best
                    raised = backup.v._replace(gain=backup.v.gain + line)
                    any_action = operator(raised).w - raised.w
                return splits(own > error, any_action < -error)

            return status_if(lax.map(separates, np.array(LINES, R.dtype)), Status.GAIN_VARIES)

        return when(needed, search, jnp.int32(Status.CONVERGED))

    def explain(
        self, operator: BellmanOperator, v: Values, policy: Array, needed: Array
    ) -> Array | None:
        low, high, least, most = extremes(v.w, pick(operator.R, policy))
        is_slow = needed & (default_tolerance(v.w.dtype) * (high - low) > most - least)
        status = status_if(
            is_slow & (operator.discount.horizon is Horizon.ENDLESS), Status.SLOW_MIXING
        )
        if operator.discount.is_even:
            return status

        def search(_: Array) -> Array:
            """Uneven durations may hide from `diagnose` that two classes drift apart."""
            middle = low / 2 + high / 2
            is_split = _splitter(operator, policy, needed, None)(v.w > middle, v.w < middle)
            return first_failure(status_if(is_split, Status.GAIN_VARIES), status)

        return when(needed, search, status)

    def norms(self, operator: BellmanOperator, *values: Values) -> list[Array]:
        return [abs(v.gain) for v in values]

    def hidden_size(self, operator: BellmanOperator, policy: Array) -> Array:
        """The usual reward, if the gain can be 0: a tiny chance of a reward is no such case."""
        rewards = operator.per_unit(pick(operator.R, policy), policy)
        chain = operator.P.restrict(policy)

        def leaks(outside: Array) -> Array:
            return may_enter(chain, outside, rewards.dtype)[:, 0]

        least, most = extremes(rewards)
        may_cancel = (least < 0) & (most > 0)
        may_rest = anywhere(closed_part(leaks, rewards == 0, ~may_cancel))
        # A power mean, which a few huge rewards don't move.
        roots = jnp.where(rewards == 0, 0, lax.rsqrt(abs(rewards)))
        count, total = rough_sums((rewards != 0).astype(rewards.dtype), roots)
        usual = jnp.where((may_cancel | may_rest) & (count > 0), (count / total) ** 2, 0)
        return usual + operator.per_unit(super().hidden_size(operator, policy), policy).min()

    def confirm(self, operator: BellmanOperator, v: Values, q: Array, bound: Array) -> Array | None:
        return instant_steps(operator, v, q, bound)

    def restore(
        self, given: BellmanOperator, v: Values, q: Array, rule: DecisionRule, converged: Array
    ) -> FixedPoint:
        return FixedPoint(Root(v.w - v.w[0], jnp.zeros_like(v.gain), v.gain, q - v.w[0]), rule)

    def present(self, root: Root) -> tuple[Array, Array | None]:
        return -root.w[0], root.gain  # 0 already, but so must its derivative be

    def ended(self, model: Model, v: Array) -> Array:
        return v  # a terminal state has a bias like any other


def _splitter(
    operator: BellmanOperator, policy: Array, needed: Array, most_passes: Array | None
) -> Callable[[Array, Array], Array]:
    """Tells whether the policy can stay among some states, while some others can't be left."""
    R, chain = operator.R, operator.P.restrict(policy)

    def policy_leaks(outside: Array) -> Array:
        return may_enter(chain, outside, R.dtype)[:, 0]

    def any_action_leaks(outside: Array) -> Array:
        return (may_enter(operator.P, outside, R.dtype) & (R != -jnp.inf)).any(1)

    def splits(rich: Array, poor: Array) -> Array:
        can_stay = anywhere(closed_part(policy_leaks, rich, needed, most_passes))
        return anywhere(closed_part(any_action_leaks, can_stay & poor, needed, most_passes))

    return splits


def instant_steps(operator: BellmanOperator, v: Values, q: Array, bound: Array) -> Array | None:
    """The factor that makes the bound on a gain sure, though some steps take no time.

    The bound supposes that every policy takes a unit of time a step, on average. What an action
    loses beside the best counts as time too. It is inf if the best can loop in no time.
    """
    if not isinstance(discount := operator.discount, Durations):
        return None
    allowed, durations = q > -jnp.inf, discount.durations
    needed = anywhere(allowed & (durations == 0)) & (bound < jnp.inf)
    gaps = best(q)[0][:, None] - q - 2 * bound - operator.arithmetic_error(abs(v.w), bound)[:, None]
    times = jnp.where(gaps > 0, durations + gaps / (MOST_STRETCH * bound), durations)
    times = jnp.where(allowed, jnp.minimum(times, INSTANT_STEPS), jnp.inf)

    def passes_time(outside: Array) -> Array:
        return ((times > 0) | may_enter(operator.P, outside, q.dtype)).all(1)

    loops = anywhere(closed_part(passes_time, allowed.any(1), needed)) & needed

    def step(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        """The least time that one more step can have taken."""
        least, count = state
        least = -best(jnp.where(allowed, -times - operator.P.expect(least), -jnp.inf))[0]
        return (least, count + 1), (extremes(least)[0] < count + 1) & (count < most_steps)

    most_steps = min(MOST_STEPS, max(MOST_READS // (q.size * operator.P.width), INSTANT_STEPS))
    start = varying((jnp.zeros_like(v.w), jnp.zeros_like(bound)), q)
    least, count = until_stable(step, start, needed & ~loops)
    factor = jnp.where(needed, jnp.maximum(count / extremes(least)[0], 1), 1)
    return jnp.where(loops | ~(factor <= MOST_STRETCH), jnp.inf, factor)
