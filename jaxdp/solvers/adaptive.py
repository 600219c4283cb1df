"""The default method: policy iteration that evaluates each policy only as far as pays.

It is an inexact Newton method. Each step solves the greedy policy's linear system for a
correction, to an accuracy that tightens as the residual falls, and within a budget that follows
what held the last step back: more where that was the evaluation, less where it was the policy.
"""

from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import roundoff
from jaxdp.core.tree import static
from jaxdp.equation.problem import Point, Problem
from jaxdp.solvers.iterative import BLOCK
from jaxdp.solvers.linear import MOST_BUDGET, Effort, Means, approximate
from jaxdp.solvers.method import Method
from jaxdp.solvers.system import System

FORCING = 0.05  # the most of the residual that a step sets out to leave
CHANGE = 0.1
REACH = 16.0  # at gamma 1, a step may be this many times the size of the values
FIRST_REACH = 1e4


class Memory(NamedTuple):
    """The last step: the residual that it met, aimed to leave, and left."""

    effort: Effort
    policy: Array | None
    met: Array
    target: Array
    left: Array


class Adaptive(Method):
    """v <- v + x, where (I - gamma P_pi) x is about T v - v"""

    always_direct: bool = static(default=False)
    overshoot: ClassVar[float] = 1 / 16
    is_textbook: ClassVar[bool] = False

    def first_gain(self, problem: Problem, cold: Point) -> Array:
        # From below, values rise only where news of reward has come, which keeps policies sensible.
        return jnp.where(problem.is_total, 0, cold.low)

    def first_memory(self, problem: Problem, point: Point) -> Memory:
        zero = jnp.zeros_like(point.gain)
        policy = point.decision.policy if problem.temperature is None else None
        return Memory(Effort(jnp.int32(64), jnp.int32(Means.ANY)), policy, zero, zero, zero)

    def step(
        self, problem: Problem, point: Point, memory: Memory, enough: Array
    ) -> tuple[Array, Array, Memory]:
        met = jnp.maximum(-point.low, point.high)
        first, budget = memory.met == 0, memory.effort.budget
        linear = problem.R.shape[1] == 1

        cut_short = memory.left > memory.target
        policy_held_back = (met > 4 * memory.left) & (met > memory.met / 2) & ~first
        budget = jnp.where(policy_held_back, budget // 2, jnp.where(cut_short, 2 * budget, budget))
        effort = Effort(jnp.clip(budget, BLOCK, MOST_BUDGET), memory.effort.means)

        policy = None if memory.policy is None else point.decision.policy
        change = (met / memory.met) ** 2
        if policy is not None:
            change = jnp.minimum(
                change, CHANGE * jnp.mean(policy != memory.policy, dtype=met.dtype)
            )
        forcing = 0 if linear else jnp.where(first, FORCING, jnp.minimum(change, FORCING))
        target = jnp.maximum(forcing * met, enough / 2)

        # At gamma 1 a policy's system may be singular. Damping it is a trust region.
        reach = jnp.where(first & problem.is_total, FIRST_REACH, REACH)
        damping = met / (reach * (point.top - point.bottom + met)) + 2 * roundoff(met.dtype)
        system = System.of(
            problem, point.decision, jnp.where(problem.discount.delta > 0, 0, damping)
        )

        x, left, means = approximate(system, point.residual, target, effort, self.always_direct)
        memory = Memory(Effort(effort.budget, means), policy, met, target, left)
        return point.w + x, point.gain + system.pull * x[0], memory
