"""The textbook's methods.

The loop has already backed up the iterate v = w + gain / (1 - gamma). That gives the greedy policy
pi, and the residual T v - v, where

    (T v)(s) = max_a  R[s, a] + gamma * sum_s' P[s, a, s'] v(s')

The methods differ in how far they evaluate pi before it is improved again. Policy evaluation is
value iteration on the model whose only action is the given policy.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.arrays import contract, lookup
from jaxdp.core.rounding import roundoff
from jaxdp.core.tree import static
from jaxdp.equation.choice import choose
from jaxdp.equation.problem import Point, Problem
from jaxdp.model.folds import normalised
from jaxdp.solvers.linear import solve_exactly
from jaxdp.solvers.method import Method
from jaxdp.solvers.system import System


class ValueIteration(Method):
    """v <- T v"""

    in_place: bool = static(default=False)
    only_sweeps: ClassVar[bool] = True

    def step(self, problem: Problem, point: Point, memory: Any, enough: Array) -> Any:
        if self.in_place:
            return sweep_in_place(problem, point.w, point.gain), point.gain, memory
        return point.w + point.residual, point.gain, memory


class TruncatedPolicyIteration(Method):
    """v <- R_pi + gamma P_pi v, `sweeps` times"""

    sweeps: Array
    in_place: bool = static(default=False)
    only_sweeps: ClassVar[bool] = True
    ties: ClassVar = "first"

    def step(self, problem: Problem, point: Point, memory: Any, enough: Array) -> Any:
        chain = problem.follow(point.decision.policy, problem.temperature)
        chain = chain.replace(P=chain.P.compact())

        def sweep(_: Array, w: Array) -> Array:
            if self.in_place:
                return sweep_in_place(chain, w, point.gain)
            return chain.q(chain.P.expect(w), point.gain)[:, 0]

        return lax.fori_loop(0, self.sweeps, sweep, point.w), point.gain, memory


class PolicyIteration(Method):
    """v <- (I - gamma P_pi)^-1 R_pi, which is v + (I - gamma P_pi)^-1 (T v - v)"""

    overshoot: ClassVar[float] = 1e-3  # on to a stable policy
    ties: ClassVar = "current"

    def step(self, problem: Problem, point: Point, memory: Any, enough: Array) -> Any:
        # Were the total reward unbounded, the system would be singular without damping.
        damping = jnp.where(problem.is_total, 2 * roundoff(point.w.dtype), 0)
        system = System.of(problem, point.decision, damping)
        change, _ = solve_exactly(system, point.residual, enough < jnp.inf)
        return point.w + change, point.gain + system.pull * change[0], memory


def sweep_in_place(problem: Problem, w: Array, gain: Array) -> Array:
    """v(s) <- (T v)(s) for s = 0, 1, ..., each from the newest values."""
    actions = jnp.arange(problem.R.shape[1], dtype=jnp.int32)

    def update(state: Array, w: Array) -> Array:
        successors, p = jax.vmap(problem.P.row, (None, 0))(state, actions)
        future = contract("ak,ak->a", normalised(p), lookup(w, successors))
        q = problem.replace(R=problem.R[state]).q(future, gain)
        return w.at[state].set(choose(q[None], problem.temperature)[0][0])

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(w)), update, w)
