"""The default method: policy iteration that evaluates each policy only as far as pays.

It is an inexact Newton method. Each step solves the greedy policy's linear system for a
correction, to an accuracy that tightens as the residual falls, and within a budget that follows
what held the last step back: more where that was the evaluation, less where it was the policy.

From values with T v >= v, sweeps and exact solves rise to v* and never pass it, so they converge
(Puterman, section 6.5). A step from anywhere else, or by BiCGSTAB, is usually a shortcut, but is
a risk. If risks stop paying, the method evaluates exactly: it becomes policy iteration.
"""

import math
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import roundoff
from jaxdp.linear.choice import solve_approximately
from jaxdp.linear.durations import solve_per_time
from jaxdp.linear.solver import MOST_BUDGET, Experience, Request
from jaxdp.linear.sweeps import BLOCK
from jaxdp.linear.system import LinearSystem
from jaxdp.methods.method import Method
from jaxdp.operators.bellman import Backup, BellmanOperator, Improvement, Values
from jaxdp.operators.discount import Discount
from jaxdp.operators.varying import Durations, VaryingDiscount
from jaxdp.xla.control import select
from jaxdp.xla.fusion import together
from jaxdp.xla.reductions import extremes, rough_sums

FIRST_BUDGET = 64  # products with the policy's chain
FORCING = 0.05  # the most of the residual that a step sets out to leave
FORCING_PER_CHANGE = 0.1  # or this times the share of states whose action changed
POLICY_FAULT = 4  # a residual this many times the last evaluation's is due to the new policy
SPREADING_BUDGET = 256  # while the policy holds steps back, less than this goes to sweeps alone
LEAST_RISKS, RISKS_PER_SIDE = 32, 4  # generous, since exact evaluation may be far slower
DIVERGED = 4  # the record is below twice the least residual, and the error spans twice its bound
LEAP, MOST_LEAPS = 4, 3  # a rise of the residual by this factor, and how many are borne
LEAST_CHARGE = 1 / 16  # of the greatest; one step that is hardly discounted mustn't set the level
TRUST_RADIUS = 16.0  # at gamma 1, a step may be this many times the span of the values
FIRST_TRUST_RADIUS = 1e4  # total reward starts from a policy that ends, so it is trusted further


class Safeguard(NamedTuple):
    """How many more risks may be taken before the residual must have halved its `record`."""

    record: Array
    risks_left: Array

    def after(self, residual_norm: Array, before: Array, operator: BellmanOperator) -> "Safeguard":
        """The same, given the residual that the last step led to, and the one before."""
        # Rising values can't have a residual beyond the error that they started with.
        has_diverged = residual_norm > DIVERGED * self.record * operator.discount.longest_horizon
        # There are enough for news to cross a square grid.
        allowance = LEAST_RISKS + RISKS_PER_SIDE * math.isqrt(len(operator.R))
        renewed = Safeguard(residual_norm, jnp.int32(allowance))
        left, is_renewed = self.risks_left, residual_norm < self.record / 2
        if not operator.expectation.is_linear:
            # Against a worst case, leaps mean a cycle, to which any risk might lead back.
            left -= jnp.where(residual_norm > LEAP * before, jnp.int32(allowance // MOST_LEAPS), 0)
            is_renewed &= (self.risks_left > 0) | (self.record == jnp.inf)
        return select(is_renewed, renewed, Safeguard(self.record, jnp.where(has_diverged, 0, left)))


class Memory(NamedTuple):
    """The last step.

    Attributes:
        residual_norm: That of the Bellman equation before the step; 0 if there has been none.
        linear_residual_norm: That of the policy's system after it.
        has_extrapolated: Whether it guessed the common level of the values.
        may_deflate: For a varying discount, whether that has always helped so far.
    """

    policy: Array | None
    residual_norm: Array
    linear_residual_norm: Array
    was_cut_short: Array
    has_extrapolated: Array
    may_deflate: Array
    budget: Array
    experience: Experience
    safeguard: Safeguard

    @property
    def is_empty(self) -> Array:
        return self.residual_norm == 0


class InexactPolicyIteration(Method):
    """v <- v + x, where (I - gamma P_pi) x is about T v - v"""

    aim: ClassVar[float] = 1 / 16  # the last step is cheap, and buys a digit
    is_textbook: ClassVar[bool] = False

    def waits(self, memory: Memory) -> Array:
        return memory.safeguard.risks_left <= 0

    def first_memory(self, backup: Backup) -> Memory:
        zero, policy = jnp.zeros_like(backup.v.gain), backup.greedy.rule.policy
        return Memory(
            policy=policy if policy.ndim == 1 else None,
            residual_norm=zero,
            linear_residual_norm=zero,
            was_cut_short=jnp.bool_(False),
            has_extrapolated=jnp.bool_(False),
            may_deflate=jnp.bool_(True),
            budget=jnp.int32(FIRST_BUDGET),
            experience=Experience.none(),
            safeguard=Safeguard(zero + jnp.inf, jnp.int32(0)),
        )

    def step(
        self,
        operator: BellmanOperator,
        backup: Backup,
        improvement: Improvement,
        memory: Memory,
        target_residual: Array,
    ) -> tuple[Values, Memory]:
        (w, gain), (rule, residual) = backup.v, improvement
        policy = None if memory.policy is None else rule.policy

        # Where the level is a guess, lower it until T v >= v.
        may_level = operator.has_gain & jnp.logical_not(operator.is_by_state)
        is_cold = memory.is_empty & (backup.w_norm == 0) & may_level
        step = operator.discount_of(rule)
        is_guess = memory.has_extrapolated & may_level
        if not operator.expectation.is_linear:
            # While the policy is held, the worst case is what improves, and it lowers the values.
            is_held = self.waits(memory) & ~memory.is_empty
            side = jnp.where(operator.expectation.is_averse & is_held, -1, 1).astype(w.dtype)
            shifted = _shifted(step, residual, is_cold | (is_guess & is_held), side)
        else:
            shifted = _lowered(step, backup, residual, is_cold | is_guess)
        shift, residual, least, greatest = shifted
        is_too_high = -least > backup.rounding_error
        norm = jnp.where(is_cold, jnp.maximum(greatest, -least), backup.residual_norm)

        safeguard = memory.safeguard.after(norm, memory.residual_norm, operator)
        is_wary = safeguard.risks_left <= 0
        is_exact = is_wary | (operator.R.shape[1] == 1)  # one action leaves nothing to improve
        forcing = jnp.where(is_exact, 0, _forcing(memory, norm, policy))
        request = Request(
            target=jnp.maximum(forcing * norm, target_residual / 2),
            budget=_budget(memory, norm, may_shrink=~(is_wary & memory.was_cut_short)),
            may_overshoot=~is_wary,
        )
        shift, is_too_high, norm, safeguard, request, damping = together(
            (shift, is_too_high, norm, safeguard, request, _damping(operator, backup, memory, norm))
        )

        system = operator.linear_system(rule, w, damping)
        if isinstance(step, VaryingDiscount):
            charges = step.charge(jnp.ones_like(gain))
            system = system.deflated(charges, may_level & memory.may_deflate & ~is_wary)
        # BiCGSTAB can't speed up news that spreads through a changing policy, and without
        # deflation its overshoot sets the news back.
        is_spreading = (request.budget < memory.budget) & (system.deflation == 0)
        experience = memory.experience.put_off_krylov(jnp.where(is_spreading, SPREADING_BUDGET, 0))
        b = _without_rounding(operator, backup, system, residual)
        if system.is_relative and isinstance(step, Durations):
            found = solve_per_time(system, b, step.durations, request, experience)
        else:
            found = solve_approximately(system, b, request, experience)

        may_deflate = memory.may_deflate
        if system.charges is not None:
            has_failed = (system.deflation > 0) & ~(found.residual_norm < system.norm(b))
            found = found._replace(x=jnp.where(has_failed, 0, found.x))
            shift, may_deflate = jnp.where(has_failed, 0, shift), may_deflate & ~has_failed

        is_risky = is_too_high | found.may_overshoot | (not operator.expectation.is_linear)
        risk = is_risky.astype(jnp.int32)
        memory = Memory(
            policy=policy,
            residual_norm=norm,
            linear_residual_norm=found.residual_norm,
            was_cut_short=found.residual_norm > request.target,
            has_extrapolated=system.deflation > 0,
            may_deflate=may_deflate,
            budget=request.budget,
            experience=found.experience,
            safeguard=safeguard._replace(risks_left=safeguard.risks_left - risk),
        )
        return Values(w + found.x, gain + shift + system.gain(found.x)), memory


def _lowered(step: Discount, backup: Backup, residual: Array, is_wanted: Array) -> list[Array]:
    """The change of gain that takes the least residual to 0; that residual, and its extremes."""
    if step.is_even:
        shift = jnp.where(is_wanted, backup.least_residual, 0)
        ends = backup.least_residual, backup.greatest_residual
        return [shift, *(x - shift for x in (residual, *ends))]
    return _shifted(step, residual, is_wanted, 1)


def _shifted(step: Discount, residual: Array, is_wanted: Array, side: Array | int) -> list[Array]:
    """The same, for any discount. On the `side` -1, it takes the greatest residual to 0."""
    one = jnp.ones((), residual.dtype)
    charges = jnp.maximum(step.charge(one), LEAST_CHARGE * step.greatest_charge(one))
    shift = jnp.where(is_wanted, side * extremes(side * residual / charges)[0], 0)
    residual -= step.charge(shift)
    return [shift, residual, *extremes(residual)]


def _forcing(memory: Memory, norm: Array, policy: Array | None) -> Array:
    """The share of the residual that a step sets out to leave.

    It is Eisenstat and Walker's second choice, or less where the policy has all but settled.
    """
    forcing = jnp.minimum((norm / memory.residual_norm) ** 2, FORCING)
    if policy is not None and memory.policy is not None:
        (changes,) = rough_sums(jnp.not_equal(policy, memory.policy).astype(jnp.int32))
        forcing = jnp.minimum(
            forcing, changes.astype(norm.dtype) * (FORCING_PER_CHANGE / len(policy))
        )
    return jnp.where(memory.is_empty, FORCING, forcing)


def _budget(memory: Memory, norm: Array, may_shrink: Array) -> Array:
    """Half as much if the policy held the last step back, and twice as much if the budget did."""
    is_due_to_policy = (norm > POLICY_FAULT * memory.linear_residual_norm) & ~memory.is_empty
    shrinks = may_shrink & is_due_to_policy & (norm > memory.residual_norm / 2)
    grown = jnp.where(memory.was_cut_short, 2 * memory.budget, memory.budget)
    return jnp.clip(jnp.where(shrinks, memory.budget >> 1, grown), BLOCK, MOST_BUDGET)


def _without_rounding(
    operator: BellmanOperator, backup: Backup, system: LinearSystem, residual: Array
) -> Array:
    """The residual, less any shortfall that is mere rounding.

    A self-loop would blow that up by the horizon, and set the values back. Near the end the last
    digits count, so then only the states that stay put are spared.
    """
    is_spared = ~backup.is_near_the_end | (~system.moving & operator.has_gain)
    is_rounding = (residual < 0) & (residual > -operator.own_rounding(backup))
    return jnp.where(is_spared & is_rounding, 0, residual)


def _damping(operator: BellmanOperator, backup: Backup, memory: Memory, norm: Array) -> Array:
    """At gamma 1 a policy's system may be singular. Damping it is a trust region."""
    # A first step that faded along a corridor would leave the far end with no way to go.
    first = max(FIRST_TRUST_RADIUS, TRUST_RADIUS * len(operator.R))
    radius = jnp.where(memory.is_empty & ~operator.has_gain, first, TRUST_RADIUS)
    reach = radius * (backup.greatest_w - backup.least_w + norm)
    return jnp.where(norm > 0, norm / reach, 0) + 2 * roundoff(norm.dtype)
