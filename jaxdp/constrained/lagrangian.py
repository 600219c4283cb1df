"""The model whose reward is R less a price for each cost, and what a policy earns and spends."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.analysis.occupancy import endless_visits
from jaxdp.analysis.walk import Walk
from jaxdp.core.status import Status, first_failure, is_among, status_if
from jaxdp.core.tree import Tree
from jaxdp.driver.problem import Problem
from jaxdp.driver.report import BOUNDED
from jaxdp.driver.solve import find, operator_of
from jaxdp.operators.by_state import spans_many_scales
from jaxdp.operators.timed_steps import step_times
from jaxdp.solvers.stages import Stages
from jaxdp.xla.arrays import contract, pick
from jaxdp.xla.reductions import anywhere, sums


class Solved(NamedTuple):
    """The values of some rewards, that of the start, its error bound, and the policy."""

    v: Array
    value: Array
    error_bound: Array
    policy: Array
    status: Array

    @property
    def failure(self) -> Array:
        """The status, unless there is a bound all the same."""
        has_bound = is_among(self.status, *BOUNDED) & (self.error_bound < jnp.inf)
        return jnp.where(has_bound, 0, self.status)


class Lagrangian(Tree):
    """A problem with no dead ends, and its start distribution.

    Attributes:
        tables: `[1 + K, S, A]`: what each step earns and costs; 0 for a pair that isn't used.
    """

    problem: Problem
    tables: Array
    budgets: Array
    law: Array

    @classmethod
    def of(cls, problem: Problem, costs: Array, budgets: Array, law: Array, used: Array) -> Self:
        """With rates, the user's costs are per unit of time."""
        timing, R = problem.model.timing, operator_of(problem).R
        costs = jnp.where(used[None], costs, 0)
        if timing and (times := step_times(timing, problem.parameters.base(R.dtype))) is not None:
            costs *= times[None]
        return cls(problem, jnp.concatenate([jnp.where(used, R, 0)[None], costs]), budgets, law)

    def solve(
        self, rewards: Array, status: Array, policy: Array | None = None, **settings: Array
    ) -> Solved:
        """Maximise other rewards, or evaluate a policy. A status but 0 ends that at once."""
        problem = self.problem.replace(policy=policy).with_settings(**settings)
        operator = operator_of(problem)
        operator = operator.replace(R=jnp.where(operator.R > -jnp.inf, rewards, -jnp.inf))
        outcome = find(problem, operator, status)[1]
        root, rule, improper = outcome.fixed_point
        v = problem.model.ended(root.w + root.level)
        never_ends = improper is not None and anywhere(improper & (self.law > 0))
        status = first_failure(outcome.status, status_if(never_ends, Status.INFEASIBLE))
        bound = jnp.where(never_ends, jnp.inf, outcome.error_bound)
        return Solved(v, sums(self.law * v)[0], bound, rule.policy, status)

    def priced(self, weights: Array) -> Array:
        """This weighted sum of the reward and the costs."""
        return contract("k,ksa->sa", weights, self.tables)

    @jax.jit
    def visits(self, policy: Array, status: Array) -> tuple[Array, Array]:
        """The discounted visits of each state, and the status."""
        problem = self.problem
        stages = Stages(problem.model, policy, None, None, None, None)
        # Beside a small budget, rare visits count.
        usual = abs(self.tables[1:]).max((1, 2))
        is_tight = jax.vmap(spans_many_scales)(jnp.stack([usual, abs(self.budgets)], 1))
        by_state = (is_tight | (self.budgets == 0)).any()
        visits, status = endless_visits(
            Walk(stages, problem.parameters, self.law), status, by_state
        )
        visits = problem.model.ended(pick(visits, policy))
        return visits, first_failure(status, status_if(~jnp.isfinite(visits), Status.PRECISION))

    def totals(self, policy: Array, visits: Array) -> tuple[Array, Array]:
        """A policy's reward and costs, and the size of their terms."""
        terms = jax.vmap(pick, (0, None))(self.tables, policy) * visits[None]
        return tuple(sums(terms, abs(terms)))  # type: ignore[return-value]
