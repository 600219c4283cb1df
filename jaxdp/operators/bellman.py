"""The Bellman operator T, and what one application of it says of an iterate.

Every criterion is the same equation in values w and a constant gain g:

    w[s] + g = select_a (R[s, a] + gamma * E w[s'])

Discounted values are v = w + g / (1 - gamma), so w stays small however near gamma is to 1. For
average reward gamma is 1 and g is the reward per step. For total reward gamma is 1 and g is 0.
Where discounts or durations differ between pairs, so does the share of g that each is charged.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.rounding import in_units, serial_error
from jaxdp.core.tree import Tree
from jaxdp.graph.reachability import may_enter
from jaxdp.linear.system import LinearSystem
from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Followed
from jaxdp.operators.discount import Discount
from jaxdp.operators.expectation import Expectation
from jaxdp.operators.policy import DecisionRule, policy_mean
from jaxdp.operators.selection import Max, Selection
from jaxdp.xla.arrays import scrambled
from jaxdp.xla.control import batch_max, varying, when
from jaxdp.xla.fusion import together
from jaxdp.xla.reductions import anywhere, extremes, magnitude

NEAR_THE_END = 1e3  # rounding errors
CANCELLED = 1 / 16  # a value that a step leaves this much of may be only the error of that step
LEVEL_PER_VALUE = 2  # a common level up to this many times a value leaves it a w no larger


class Values(NamedTuple):
    """An iterate: v = w + gain / (1 - gamma)."""

    w: Array
    gain: Array


class Improvement(NamedTuple):
    """A decision rule pi, and its residual T_pi v - v."""

    rule: DecisionRule
    residual: Array


class Backup(Tree):
    """An iterate v, and what one application of T says of it.

    Attributes:
        future: E w[s'] for each pair, where that is costly to compute again; else None.
        best: The selection's value in each state, less the gain.
        greedy: A decision rule that attains T v, and the residual T v - v.
        least_residual, greatest_residual: The extremes of that residual.
        least_w, greatest_w: The extremes of w.
        rounding_error: A bound on the error of each residual.
    """

    v: Values
    future: Array | None
    best: Array
    greedy: Improvement
    least_residual: Array
    greatest_residual: Array
    least_w: Array
    greatest_w: Array
    rounding_error: Array

    def with_gain(self, gain: Array) -> "Backup":
        """The backup of the same w with another gain."""
        shift, (rule, residual) = gain - self.v.gain, self.greedy
        return self.replace(
            v=Values(self.v.w, gain),
            best=self.best - shift,
            greedy=Improvement(rule, residual - shift),
            least_residual=self.least_residual - shift,
            greatest_residual=self.greatest_residual - shift,
        )

    @property
    def Tv(self) -> Values:
        """The operator's result."""
        return Values(self.v.w + self.greedy.residual, self.v.gain)

    @property
    def residual_norm(self) -> Array:
        """max|T v - v|"""
        return jnp.maximum(-self.least_residual, self.greatest_residual)

    @property
    def mid_residual(self) -> Array:
        """The change of gain that leaves the least residual."""
        return self.least_residual / 2 + self.greatest_residual / 2

    @property
    def half_span(self) -> Array:
        """What is left of the residual's norm with the best choice of gain."""
        return self.greatest_residual / 2 - self.least_residual / 2

    @property
    def is_near_the_end(self) -> Array:
        """Whether the residual is small enough for rounding to start to matter."""
        return self.half_span < NEAR_THE_END * self.rounding_error

    @property
    def w_norm(self) -> Array:
        """max|w|"""
        return jnp.maximum(-self.least_w, self.greatest_w)


class BellmanOperator(Tree):
    """T, for one model, discount and selection.

    Attributes:
        reward_error: The error that R has beyond its own rounding, in roundoffs.
        is_by_state: Whether small values are at stake, so that no common level is taken out.
    """

    P: Transitions
    R: Array
    discount: Discount
    selection: Selection
    expectation: Expectation
    reward_error: Array | None = None
    is_by_state: Array | bool = False

    def __call__(self, v: Values) -> Values:
        """T v"""
        return Values(self.selection(self.q_at(v))[0], v.gain)

    def expect(self, w: Array) -> Array:
        """E w[s'] for each pair, [S, A]."""
        return self.expectation(self.P, w)

    def q(self, future: Array, charge: Array | float = 0.0) -> Array:
        """The action values less a charge, given E w[s']."""
        return jnp.where(self.R == -jnp.inf, self.R, self.unmasked_q(future, charge))

    def unmasked_q(self, future: Array, charge: Array | float) -> Array:
        """The same, unless an action is forbidden: its row of P may hold anything."""
        future = self.expectation.discounted(future, self.discount)
        return (self.R - charge) + future  # in this order, a tiny future counts

    @jax.jit
    def backup(self, v: Values, is_zero: Array) -> Backup:
        """Apply T. If w `is_zero`, that needs no pass over P."""
        # Far from any reward all actions tie, and a policy that took the same one everywhere would
        # let news travel in only one direction.
        shuffle, _ = lax.optimization_barrier(
            (scrambled(len(self.R)), v.gain)
        )  # or XLA stores a table

        def select(future: Array) -> tuple[Array, Array]:
            return self.selection(self.q_at(v, future), shuffle)

        def unless_zero(then: Callable[[Array], Any]) -> Any:
            inputs = varying(is_zero, (self, v))
            return lax.cond(
                batch_max(~is_zero),
                lambda: varying(then(self.expect(v.w)), inputs),
                lambda: varying(then(jnp.zeros_like(self.R)), inputs),
            )

        if not self.expectation.vanishes_at_zero:
            future = self.expect(v.w)
        elif self.P.is_costly or not self.expectation.is_linear:
            future = unless_zero(lambda future: future)
        else:
            future = None
        best, policy = unless_zero(select) if future is None else select(future)
        value, rule = self.decide(best, policy)
        residual = value - v.w
        low, high, least_w, greatest_w = extremes(self.counted(residual), self.counted(v.w))
        size = jnp.maximum(-least_w, greatest_w)
        change = jnp.maximum(-low, high) + self.greatest_charge(v)
        summary = together((low, high, least_w, greatest_w, self.rounding_error(size, change)))
        return Backup(v, future, best, Improvement(rule, residual), *summary)

    def decide(self, best: Array, policy: Array) -> tuple[Array, DecisionRule]:
        """Each state's value and the rule that attains it, given the selection's."""
        return best, DecisionRule(policy)

    def counted(self, x: Array) -> Array:
        """x, with 0 in the states whose convergence nobody waits for."""
        return x

    @property
    def workspace(self) -> int:
        """About the bytes that a solve needs: two tables, some vectors, and a policy's chain."""
        S, A = self.R.shape
        return self.R.dtype.itemsize * S * (2 * A + 16 + (S if self.P.is_dense and A == 1 else 0))

    # Policies

    def follow(self, policy: Array) -> Self:
        """T_pi, as an operator with one action and the same values."""
        error = self.reward_error
        if error is not None and error.ndim:
            error = policy_mean(error, policy)[:, None]
        if policy.ndim == 2:  # the mean of the rewards may be far smaller than they are
            sizes = jnp.where(self.R == -jnp.inf, 0, jnp.abs(self.R))
            mixing = (policy.shape[1] / 2 + 3) * self.selection.mean(sizes, policy)[:, None]
            error = mixing if error is None else error + mixing
        R = self.selection.mean(self.R, policy)[:, None]
        weights, discount = self.discount.tilted(policy), self.discount.under(policy)
        return self.replace(
            P=Followed(self.P, weights),
            R=R,
            discount=discount.rows(np.s_[:, None]),
            selection=Max(),
            expectation=self.expectation.follow(policy, weights),
            reward_error=error,
        )

    def compact(self) -> Self:
        """The same operator, with the rows of a policy gathered, for runs without derivatives."""
        return self.replace(P=self.P.compact(), expectation=self.expectation.fixed())

    def q_at(self, v: Values, future: Array | None = None) -> Array:
        """The action values at v, less the gain. `future` is E w[s'], if that is at hand."""
        future = self.expect(v.w) if future is None else future
        return self.q(future, self.discount.charge(v.gain))

    def discount_of(self, rule: DecisionRule) -> Discount:
        """That of each state's step under a rule."""
        discount = self.discount.under(rule.policy)
        return discount if rule.source is None else discount.rows(rule.source)

    def rewards(self, rule: DecisionRule) -> Array:
        """What a rule pays in each state."""
        return self.selection.mean(self.R, rule.policy)

    def improvement(self, backup: Backup, rule: DecisionRule) -> Improvement:
        """Any rule, with its residual at the backup's iterate."""
        return Improvement(
            rule, self.selection.mean(self.q_at(backup.v, backup.future), rule.policy) - backup.v.w
        )

    def greedy(
        self, backup: Backup, current: DecisionRule | None = None, slack: Array | None = None
    ) -> DecisionRule:
        """The greedy rule whose ties go to the `current` action, or else to the first.

        Actions within `slack` of the best are tied; by default, those within rounding of it.
        """
        slack = self.own_rounding(backup) / 2 if slack is None else slack
        rule = backup.greedy.rule
        preferred = jnp.zeros(len(self.R), jnp.int32) if current is None else current.policy
        q, good_enough = self.q_at(backup.v, backup.future), backup.best - slack
        rule = rule.replace(
            policy=self.selection.break_ties(q, rule.policy, good_enough, preferred)
        )
        return rule if current is None else self.keep_exits(backup, rule, current, slack)

    def has_ties(self, backup: Backup, slack: Array) -> Array:
        """Whether some state has a second action within `slack` of the best."""
        return self.selection.has_ties(self.q_at(backup.v, backup.future), backup.best - slack)

    def keep_exits(
        self, backup: Backup, rule: DecisionRule, current: DecisionRule, slack: Array
    ) -> DecisionRule:
        """`rule`, with what it decides beside actions left as it is, where that ties."""
        return rule

    def with_exits_of(self, rule: DecisionRule, needed: Array) -> Self:
        """If `needed`, the operator in which what a rule decides beside actions is settled."""
        return self

    def chain(self, rule: DecisionRule, w: Array) -> Transitions:
        """P_pi, the derivative of T_pi at w."""
        return self.expectation.chain(self.P, w, self.discount.tilted(rule.policy))

    def linear_system(
        self, rule: DecisionRule, w: Array, damping: Array | float = 0.0
    ) -> LinearSystem:
        """I - gamma P_pi. At gamma 1 it may be singular, unless `damping` stands for 1 - gamma."""
        damped = self.discount_of(rule).damped(damping)
        may_deflate = self.has_gain & jnp.logical_not(self.is_by_state)
        gamma, delta, may_deflate = together((damped.gamma, damped.leak, may_deflate))
        chain = self.chain(rule, w)
        system = LinearSystem.absolute(chain, len(w), gamma, delta, rule.stops, may_deflate)
        return system.replace(horizon=damped.horizon)

    # The common level

    @property
    def has_gain(self) -> Array:
        """Whether the gain is free to change. In total reward it stays 0."""
        return ~self.discount.is_one

    def greatest_charge(self, v: Values) -> Array:
        """The most that the gain takes from any reward."""
        return self.discount.greatest_charge(v.gain)

    def per_unit(self, x: Array, policy: Array) -> Array:
        """What a policy's steps bring, for each unit of the time that they take."""
        return x / jnp.maximum(self.discount.under(policy).charge(jnp.ones((), x.dtype)), 1)

    def normalize(self, v: Values, last: Backup) -> Values:
        """The same values, with a common level moved from w to the gain, where it rounds less.

        Until the end is near, values that include 0 stay as they are: tiny ones carry the first
        news of a distant reward. Then the level is their middle, if the smallest can bear that.
        """
        low, high, discount = last.least_w, last.greatest_w, self.discount
        level, middle = discount.level(last.v.gain), low / 2 + high / 2
        most = LEVEL_PER_VALUE * abs(jnp.clip(0, low + level, high + level))
        is_limited = last.is_near_the_end & ~discount.is_one & (abs(middle + level) > most)
        limited = jnp.clip(middle + level, -most, most)

        shift = jnp.where(last.is_near_the_end, middle, jnp.clip(0, low, high))
        shift = jnp.where(is_limited, limited - discount.level(v.gain), shift)
        shift = jnp.where(self.has_gain, shift, 0)
        gain = jnp.where(is_limited, discount.gain(limited), v.gain + discount.gain(shift))
        shift, gain = together((shift, gain))
        return Values(self.project(v.w - shift), gain)

    def without_level(self, last: Backup, v: Values, may_be_zero: Array) -> Values:
        """What stands for `normalize` in a run that goes state by state."""
        w = without_remnants(self.plain(last.v), self.plain(v), may_be_zero)
        return Values(self.project(w), jnp.zeros_like(v.gain))

    def plain(self, v: Values) -> Array:
        """The values with their level."""
        return v.w + self.discount.level(v.gain)

    def project(self, w: Array) -> Array:
        """w, in the form that T gives it."""
        return w

    def row_totals(self) -> Array:
        """E 1 for each allowed pair. It is 1, but through it the level has a derivative in P."""
        P = self.P
        if self.expectation.is_normalized:  # or the level would cancel, and leave its rounding
            P = lax.stop_gradient(P)
            P = P.replace(policy=self.P.policy) if isinstance(self.P, Followed) else P
        totals = P.expect(jnp.ones(len(self.R), self.R.dtype))
        return jnp.where(self.R == -jnp.inf, 0, totals)

    # Rounding; docs/accuracy.md explains the terms

    def arithmetic_error(self, size: Array, change: Array) -> Array:
        """The error of one backup, given the sizes of w and of T w - w."""
        computed = self.discount.roundoffs
        roundoffs = (self.expectation.error(self.P) + 7 + computed) * size + (4 + computed) * change
        return in_units(roundoffs + self.selection.error(self.R.shape[1]))

    def rounding_error(self, size: Array, change: Array) -> Array:
        """The same, with the error of rewards that were computed."""
        error = self.arithmetic_error(size, change)
        return error if self.reward_error is None else error + in_units(self.reward_error.max())

    def summation_error(self, size: Array) -> Array:
        """What bounds add to that, since a library may sum a dense row's terms one by one."""
        return in_units(size * (serial_error(len(self.R)) if self.P.is_dense else 0))

    def own_rounding(self, backup: Backup) -> Array:
        """The error of each state's own backup, unless its terms cancel."""
        (w, gain), (rule, residual) = backup.v, backup.greedy
        charge = self.discount_of(rule).charge(gain)
        return self.arithmetic_error(abs(w), abs(residual) + abs(charge))

    def advantages(self, v: Values) -> tuple[Array, Array]:
        """`q - v` for each pair, and a bound on each one's error.

        They are computed from the differences w[s'] - w[s], so that the error is small wherever
        the values are level, however large they are.
        """
        change, change_size = self.expectation.of_change(self.P, v.w)
        discount, computed = self.discount, self.discount.roundoffs
        charge, decay = discount.charge(v.gain), discount.leak * v.w[:, None]
        rewards = jnp.minimum(abs(self.R), jnp.finfo(self.R.dtype).max / 8)  # against overflow
        roundoffs = 3 * rewards + (3 + computed) * (abs(charge) + abs(decay))
        roundoffs += (self.expectation.error(self.P) + 4 + computed) * discount(change_size)
        if self.reward_error is not None:
            roundoffs += self.reward_error
        size = abs(v.w + discount.level(v.gain))[:, None] + change_size
        error = in_units(roundoffs) + discount.errors * size
        return self.q(change, charge + decay), jnp.where(self.R == -jnp.inf, 0, error)

    def q_of_any(self, v: Array) -> Array:
        """The action values of a v that may hold -inf, which counts only where it is reached."""
        infinite = v == -jnp.inf
        q = self.q(self.expect(jnp.where(infinite, 0, v)))
        P, none = lax.stop_gradient(self.P), jnp.zeros(q.shape, bool)
        risky = when(anywhere(infinite), lambda _: may_enter(P, infinite, q.dtype), none)
        return jnp.where(risky & (self.discount.gamma > 0), -jnp.inf, q)


def without_remnants(before: Array, after: Array, may_be_zero: Array) -> Array:
    """New values, with 0 for what seems only the remnant of a cancellation.

    Where the value is truly 0, a remnant would take a step for every few digits down to underflow.
    """
    change = abs(after - before)
    has_cancelled = may_be_zero & (abs(after) < CANCELLED * change)
    remnant = CANCELLED * magnitude(jnp.where(has_cancelled, change, 0))
    return jnp.where(may_be_zero & (abs(after) < jnp.minimum(remnant, 2 * change)), 0, after)
