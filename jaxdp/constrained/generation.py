"""Finding the policies to mix (Dantzig and Wolfe, 1960).

The best mixture so far puts a price on each budget. The policy that is best at those prices either
improves the mixture, or proves it optimal: its value, with the budgets' worth, is an upper bound.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.constrained.lagrangian import Lagrangian
from jaxdp.constrained.master import Master, Vertex
from jaxdp.core.status import Status, first_failure, status_if
from jaxdp.xla.control import select, until_stable, varying

POLICIES_PER_ROW = 8  # that the master keeps
# With some weight on the reward, the first phase finds policies of use to the second. And without
# any, most actions may tie, which is slow to solve at gamma 1.
INTEREST = 2.0**-6


class Ceiling(NamedTuple):
    """What no policy within the budgets can earn more than, and the error of that."""

    value: Array
    error: Array


class Search(NamedTuple):
    """The policies so far, `[policies, S]`, with their visits, and their best mixture.

    Attributes:
        units: Those in which the master counts the reward and each cost.
        interest: The reward's weight in the first phase, which falls to 0 as that gets stuck.
        v, last: The values and the policy of the last solve.
    """

    master: Master
    vertex: Vertex
    policies: Array
    visits: Array
    units: Array
    interest: Array
    v: Array
    last: Array
    ceiling: Ceiling
    iterations: Array
    is_done: Array
    status: Array

    @property
    def multipliers(self) -> Array:
        """The price of each budget, in the user's units."""
        return jnp.maximum(self.vertex.prices[:-1], 0) * self.units[0] / self.units[1:]

    @property
    def weights(self) -> Array:
        """Those of the reward and of each cost in the next solve."""
        has_reward = self.master.is_feasible | (self.iterations == 0)
        return jnp.append(jnp.where(has_reward, 1, self.interest), -self.multipliers)


@jax.jit
def generate(lagrangian: Lagrangian, tol: Array, most_iterations: Array, status: Array) -> Search:
    """Go on until the duality gap is within `tol`, or is only rounding."""

    def step(old: Search) -> tuple[Search, Array]:
        # A member of a batch that is done is given a status, so that it holds up no other.
        skipped = first_failure(old.status, status_if(old.is_done, Status.MAX_ITERATIONS))
        solved = lagrangian.solve(lagrangian.priced(old.weights), skipped, v0=old.v)
        visits, status = lagrangian.visits(jnp.maximum(solved.policy, 0), solved.failure)
        new = _with_policy(old, lagrangian, solved.policy, visits)
        master, vertex = new.master.optimised(status == 0)

        # A first phase that can't go on has either failed, or is as good as done.
        is_stuck = (master.basis == old.master.basis).all() & (old.iterations > 0)
        is_stuck &= master.is_feasible == old.master.is_feasible
        is_near = is_stuck & ~master.is_feasible & (old.interest == 0) & master.is_within(vertex)
        master = master.in_second_phase(vertex, is_near)
        master, vertex = select(is_near, master.optimised(is_near), (master, vertex))
        new = new._replace(master=master, vertex=vertex, iterations=old.iterations + 1)

        worth = solved.value - (old.weights[1:] * lagrangian.budgets).sum()
        found = Ceiling(
            worth + jnp.where(solved.status == 0, 0, solved.error_bound), solved.error_bound
        )
        is_lower = (old.weights[0] == 1) & (found.value < old.ceiling.value)
        ceiling = select(is_lower, found, old.ceiling)
        earned = new.units[0] * master.mixed(master.totals, vertex.weights)[0]

        is_infeasible = is_stuck & ~master.is_feasible & (old.interest == 0)
        less = jnp.where(old.interest > INTEREST**2, old.interest * INTEREST, 0)
        new = new._replace(interest=jnp.where(is_stuck, less, old.interest))
        is_done = (is_stuck & ~is_near) | (new.weights == old.weights).all()
        is_done = master.is_feasible & (is_done | (ceiling.value - earned < tol))
        status = first_failure(
            status,
            status_if(is_infeasible, Status.INFEASIBLE),
            status_if(~is_done & (new.iterations >= most_iterations), Status.MAX_ITERATIONS),
        )
        v = jnp.where(new.weights[0] == old.weights[0], solved.v, 0)  # else it is far off
        return new._replace(v=v, ceiling=ceiling, is_done=is_done, status=status), ~is_done & (
            status == 0
        )

    return until_stable(step, varying(_empty(lagrangian, status), lagrangian), status == 0)


def _empty(lagrangian: Lagrangian, status: Array) -> Search:
    (rows, S, _), dtype = lagrangian.tables.shape, lagrangian.tables.dtype
    zeros, room = jnp.zeros(rows, dtype), POLICIES_PER_ROW * rows
    policies, visits = jnp.zeros((room, S), jnp.int32), jnp.zeros((room, S), dtype)
    # Where the budget is 0, the least cost that there is stands for it.
    least = jnp.where(lagrangian.tables != 0, abs(lagrangian.tables), jnp.inf).min((1, 2))
    budgets = jnp.pad(abs(lagrangian.budgets), (1, 0))
    units = jnp.where(budgets > 0, budgets, least)
    return Search(
        Master.empty(rows - 1, room, dtype),
        Vertex(zeros, zeros),
        policies,
        visits,
        units=jnp.where(units < jnp.inf, units, 1),
        interest=zeros[0] + INTEREST,
        v=visits[0],
        last=policies[0],
        ceiling=Ceiling(zeros[0] + jnp.inf, zeros[0]),
        iterations=jnp.int32(0),
        is_done=jnp.bool_(False),
        status=status,
    )


def _with_policy(search: Search, lagrangian: Lagrangian, policy: Array, visits: Array) -> Search:
    totals, sizes = lagrangian.totals(policy, visits)
    units = jnp.where((search.iterations == 0) & (sizes[0] > 0), sizes[0], search.units[0])
    units, origin = search.units.at[0].set(units), jnp.pad(lagrangian.budgets, (1, 0))
    place = search.master.spare_place(search.vertex.prices)
    return search._replace(
        master=search.master.with_policy(place, (totals - origin) / units, sizes / units),
        policies=search.policies.at[place].set(policy),
        visits=search.visits.at[place].set(visits),
        units=units,
        last=policy,
    )
