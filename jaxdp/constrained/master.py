"""The best mixture of the policies found so far: a small linear programme, by the simplex method.

    maximise sum_j w_j reward_j    subject to    sum_j w_j cost_kj <= budget_k,    sum_j w_j = 1

Its columns are a slack for each budget, an excess for each, and the policies. In the first phase
it minimises the excesses instead, and they have no part in the second.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import default_tolerance, roundoff
from jaxdp.core.tree import Tree
from jaxdp.xla.arrays import contract
from jaxdp.xla.calculus import with_derivative_of
from jaxdp.xla.control import select, until_stable, varying

NOISE = 8  # roundoffs of its terms, by which a policy's reward or cost may be off
PIVOTS_PER_COLUMN = 4  # at most, since rounding could make them cycle


class Vertex(NamedTuple):
    """The weight of each basic column, and the price of each budget and of the last row."""

    weights: Array
    prices: Array


class Master(Tree):
    """Each cost is counted from its budget, in a unit of about the budget's size.

    Attributes:
        totals, sizes: `[1 + K, policies]`: the rewards and costs, and the size of their terms.
        allowance: The excess over each budget that is only rounding.
        is_feasible: Whether the second phase has begun.
    """

    totals: Array
    sizes: Array
    is_filled: Array
    basis: Array
    allowance: Array
    is_feasible: Array

    @classmethod
    def empty(cls, budgets: int, policies: int, dtype: jnp.dtype) -> Self:
        """With room for this many policies."""
        table, slacks = (
            jnp.zeros((1 + budgets, policies), dtype),
            jnp.arange(budgets, dtype=jnp.int32),
        )
        basis, no = jnp.append(slacks, jnp.int32(2 * budgets)), jnp.zeros(policies, bool)
        return cls(table, table, no, basis, table[1:, 0], no[0])

    @property
    def budgets(self) -> int:
        """K."""
        return len(self.allowance)

    @property
    def policies(self) -> Array:
        """The policy in each place of the basis; negative for a slack or an excess."""
        return self.basis - 2 * self.budgets

    @property
    def _is_excess(self) -> Array:
        return (self.basis >= self.budgets) & (self.policies < 0)

    def _columns(self) -> tuple[Array, Array]:
        """The constraints' matrix, and the objective."""
        K, (rewards, *costs) = self.budgets, self.totals
        slacks = jnp.eye(K + 1, K, dtype=rewards.dtype)
        matrix = jnp.hstack([slacks, -slacks, jnp.stack([*costs, jnp.ones_like(rewards)])])
        first = jnp.concatenate(
            [jnp.zeros(K, rewards.dtype), -jnp.ones(K, rewards.dtype), 0 * rewards]
        )
        # Only differences count, and those from a reward in the basis round least.
        own = jnp.where(self.policies >= 0, rewards[jnp.maximum(self.policies, 0)], jnp.inf)
        rewards -= lax.stop_gradient(own[jnp.argmin(abs(own))])
        return matrix, jnp.where(self.is_feasible, jnp.pad(rewards, (2 * K, 0)), first)

    def _scales(self) -> Array:
        """The greatest entry of each column."""
        return abs(self._columns()[0]).max(0)

    def _inverse(self) -> Array:
        return jnp.linalg.inv(self._columns()[0][:, self.basis])

    def vertex(self, inverse: Array | None = None) -> Vertex:
        """That of the basis."""
        inverse = self._inverse() if inverse is None else inverse
        weights = contract(
            "ij,j->i", inverse, jnp.append(self.allowance, jnp.ones((), inverse.dtype))
        )
        is_noise = abs(weights) * self._scales()[self.basis] < NOISE * roundoff(weights.dtype)
        weights = with_derivative_of(jnp.where(is_noise, 0, weights), weights)
        return Vertex(weights, contract("i,ij->j", self._columns()[1][self.basis], inverse))

    def mixed(self, table: Array, weights: Array) -> Array:
        """The mixture of the columns of a table that has one for each policy."""
        own = table[:, jnp.maximum(self.policies, 0)]
        return contract("kj,j->k", own, jnp.where(self.policies >= 0, weights, 0))

    def _gains(self, prices: Array) -> tuple[Array, Array]:
        """What each column would add to the objective, and whether that is more than noise."""
        (matrix, objective), K = self._columns(), self.budgets
        gains = objective - contract("i,ij->j", prices, matrix)
        scales = jnp.append(self.is_feasible.astype(prices.dtype), abs(prices[:K]))
        noise = NOISE * roundoff(prices.dtype) * contract("k,kj->j", scales, self.sizes)
        may_enter = jnp.concatenate(
            [jnp.ones(K, bool), jnp.full(K, ~self.is_feasible), self.is_filled]
        )
        is_basic = (jnp.arange(len(gains), dtype=jnp.int32)[:, None] == self.basis[None]).any(1)
        return gains, may_enter & ~is_basic & (gains > jnp.pad(noise, (2 * K, 0)))

    def spare_place(self, prices: Array) -> Array:
        """For a new policy: an empty one, or that of the policy which is furthest from use."""
        gains, K = self._gains(prices)[0].at[self.basis].set(jnp.inf), self.budgets
        return jnp.argmin(jnp.where(self.is_filled, gains[2 * K :], -jnp.inf)).astype(jnp.int32)

    def with_policy(self, place: Array, totals: Array, sizes: Array) -> Self:
        """With one more. The first starts the basis."""
        master = self.replace(
            totals=self.totals.at[:, place].set(totals),
            sizes=self.sizes.at[:, place].set(sizes),
            is_filled=self.is_filled.at[place].set(True),
        )
        return select(self.is_filled.any(), master, master._restarted())

    def _restarted(self) -> Self:
        """In the first phase, from the policy of least scale and each budget's slack or excess."""
        K, slacks = self.budgets, jnp.arange(self.budgets, dtype=jnp.int32)
        scales = jnp.where(self.is_filled, self._scales()[2 * K :], jnp.inf)
        place = jnp.argmin(scales).astype(jnp.int32)
        is_over = self.totals[1:, place] > self.allowance
        basis = jnp.append(jnp.where(is_over, slacks + K, slacks), 2 * K + place)
        return self.replace(basis=basis, is_feasible=jnp.zeros_like(self.is_feasible))

    def optimised(self, needed: Array) -> tuple[Self, Vertex]:
        """At its best vertex; or at a first phase's, if the excesses can't be brought to 0."""
        u, most = roundoff(self.totals.dtype), PIVOTS_PER_COLUMN * len(self.is_filled)

        def pivot(state: tuple[Self, Vertex, Array]) -> tuple[tuple[Self, Vertex, Array], Array]:
            master, inverse = state[0], state[0]._inverse()
            vertex = master.vertex(inverse)
            gains, helps = master._gains(vertex.prices)
            entering = jnp.argmax(jnp.where(helps, gains, -jnp.inf)).astype(jnp.int32)
            column, scales = master._columns()[0][:, entering], master._scales()
            falls = contract("ij,j->i", inverse, column)
            terms = contract("ij,j->i", abs(inverse), abs(column))
            is_falling = falls > NOISE * u * jnp.maximum(
                terms, scales[entering] / scales[master.basis]
            )
            # Among ties, the greatest fall makes the best conditioned basis.
            steps = jnp.where(is_falling, (jnp.maximum(vertex.weights, 0) + u * u) / falls, jnp.inf)

            begins = ~master.is_feasible & master.is_within(vertex, NOISE * u)
            pivots = helps.any() & is_falling.any() & ~begins & (state[2] < most)
            basis = jnp.where(
                pivots, master.basis.at[jnp.argmin(steps)].set(entering), master.basis
            )
            master = master.replace(basis=basis).in_second_phase(vertex, begins)

            # Beside a huge column, rounding may have let the wrong one leave.
            is_lost = (
                vertex.weights * scales[state[0].basis] < -default_tolerance(falls.dtype)
            ).any()
            is_lost &= state[2] < most // 2
            master = select(is_lost, state[0]._restarted(), master)
            return (master, vertex, state[2] + 1), pivots | begins | is_lost

        blank = jnp.zeros(self.budgets + 1, self.totals.dtype)
        start = self, Vertex(blank, blank), jnp.int32(0)
        return until_stable(pivot, varying(start, self), needed)[:2]

    def _excesses(self, vertex: Vertex) -> Array:
        own = (
            self.basis[None] == jnp.arange(self.budgets, 2 * self.budgets, dtype=jnp.int32)[:, None]
        )
        return jnp.where(own, vertex.weights[None], 0).sum(1)

    def is_within(self, vertex: Vertex, share: float | None = None) -> Array:
        """Whether no excess is over this share of the size of its cost; or half the tolerance."""
        share = default_tolerance(self.totals.dtype) / 2 if share is None else share
        sizes = self.mixed(self.sizes, abs(vertex.weights))
        return (self._excesses(vertex) <= share * sizes[1:]).all()

    def in_second_phase(self, vertex: Vertex, begins: Array) -> Self:
        """If it `begins`: with each excess allowed for, and its slack in its place."""
        return self.replace(
            basis=jnp.where(begins & self._is_excess, self.basis - self.budgets, self.basis),
            allowance=self.allowance + jnp.where(begins, jnp.maximum(self._excesses(vertex), 0), 0),
            is_feasible=self.is_feasible | begins,
        )
