"""The operator of total reward, in which a state may stop, or move for free within a component."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Redirected
from jaxdp.operators.bellman import Backup, BellmanOperator, Improvement
from jaxdp.operators.policy import DecisionRule
from jaxdp.xla.arrays import lookup, opaque_range
from jaxdp.xla.control import select, when
from jaxdp.xla.reductions import anywhere


class StoppingOperator(BellmanOperator, kw_only=True):
    """(T v)(s) = max(stop[s], the best exit of any state in the component of s)

    Attributes:
        stop: The reward for stopping in each state; -inf where there is no such option.
        component: A label shared by states between which moving is free. They act as one state.
        ignored: States whose values fall without end, and aren't waited for.
        least_cost: The least that any step costs; negative if some step pays.
        margin: A residual within this proves the values to be a bound. The equation of an error
            makes room for one in its rewards.
    """

    stop: Array
    component: Array
    ignored: Array
    least_cost: Array
    margin: Array

    @classmethod
    def of(cls, operator: BellmanOperator) -> "StoppingOperator":
        """Any operator as one of these. Unless it is one, no state may stop, and none is merged."""
        if isinstance(operator, cls):
            return operator
        S, zero = len(operator.R), jnp.zeros((), operator.R.dtype)
        return cls(
            **vars(operator),
            stop=jnp.full(S, -jnp.inf, zero.dtype),
            component=opaque_range(S),
            ignored=jnp.zeros(S, bool),
            least_cost=zero,
            margin=zero,
        )

    def decide(self, best: Array, policy: Array) -> tuple[Array, DecisionRule]:
        value, source = _best_exit(best, self.component)
        return jnp.maximum(value, self.stop), DecisionRule(policy, value <= self.stop, source)

    def counted(self, x: Array) -> Array:
        return jnp.where(self.ignored, 0, x)

    def project(self, w: Array) -> Array:
        return lookup(w, self.component)

    def rewards(self, rule: DecisionRule) -> Array:
        stops, source = exits(rule)
        return jnp.where(stops, self.stop, lookup(super().rewards(rule), source))

    def has_ties(self, backup: Backup, slack: Array) -> Array:
        """A choice between exits, or between stopping and going on, counts as one."""
        is_passed = exits(backup.greedy.rule)[1] != jnp.arange(len(self.R), dtype=jnp.int32)
        may_choose = anywhere(((self.stop > -jnp.inf) | is_passed) & (backup.best > -jnp.inf))
        return may_choose | super().has_ties(backup, slack)

    def improvement(self, backup: Backup, rule: DecisionRule) -> Improvement:
        stops, source = exits(rule)
        value = lookup(self.selection.mean(self.q_at(backup.v, backup.future), rule.policy), source)
        return Improvement(rule, jnp.where(stops, self.stop, value) - backup.v.w)

    def keep_exits(
        self, backup: Backup, rule: DecisionRule, current: DecisionRule, slack: Array
    ) -> DecisionRule:
        """A change between exits that all but tie could close a loop."""
        if current.source is None:
            return rule
        old = self.improvement(backup, current.replace(policy=rule.policy))
        keep = old.residual >= self.improvement(backup, rule).residual - slack
        return select(keep, old.rule, rule)

    def with_exits_of(self, rule: DecisionRule, needed: Array) -> "StoppingOperator":
        stops, source = exits(rule)
        goes_on = needed & self.project(~stops & (self.rewards(rule) > -jnp.inf))
        is_passed = goes_on & (source != jnp.arange(len(source), dtype=jnp.int32))
        R = jnp.where(is_passed[:, None], -jnp.inf, self.R)
        return self.replace(R=R, stop=jnp.where(goes_on, -jnp.inf, self.stop))

    def chain(self, rule: DecisionRule, w: Array) -> Transitions:
        return Redirected(super().chain(rule, w), exits(rule)[1])


def exits(rule: DecisionRule) -> tuple[Array, Array]:
    """The `stops` and the `source` that every rule of this operator has."""
    assert rule.stops is not None and rule.source is not None
    return rule.stops, rule.source


def _best_exit(value: Array, component: Array) -> tuple[Array, Array]:
    """The best value in each state's component, and the first state that has it."""
    S = len(value)
    states = jnp.arange(S, dtype=jnp.int32)

    def merge(_: tuple[Array, Array]) -> tuple[Array, Array]:
        top = lookup(jax.ops.segment_max(value, component, S), component)
        candidates = jnp.where(value < top, S, states)
        return top, lookup(jax.ops.segment_min(candidates, component, S), component)

    return when(anywhere(component != states), merge, (value, states))
