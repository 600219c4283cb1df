"""A measure of risk in place of the mean: q[s, a] = measure(r(s, a, s') + gamma v[s']).

The measure's gradient is a distribution, the worst case. It gives a policy's chain, so Newton's
steps, the bounds and the derivatives go as they do for the mean.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.model.band import Band
from jaxdp.model.sparse import Lists, Sparse
from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Absorbing, Followed
from jaxdp.operators.discount import Discount
from jaxdp.operators.expectation import Expectation
from jaxdp.operators.policy import policy_mean
from jaxdp.operators.rows import Row, Rows, entry
from jaxdp.xla.arrays import lookup, pick, rounded, total
from jaxdp.xla.reductions import best, extremes
from jaxdp.xla.rows import row_least, row_sum


class Risky(Expectation, kw_only=True):
    """The measure is not linear, so what it gives for the future is discounted already.

    Attributes:
        paid: `[S, A]`: the part of the outcomes' rewards that the operator's R holds.
        band: That of P, if the measure moves no mass outside it.
        policy, weights: For the operator of one policy: it, and its discounted weights.
        base: For the equation of an error: the values that have it. Only the main run has 0.
        is_frozen: Whether that equation keeps the worst case that the base has.
    """

    rows: Rows
    paid: Array | None
    terminal: Array | None
    terminal_value: Array | None
    band: Band | None
    policy: Array | None = None
    weights: Array | None = None
    base: Array | None = None
    is_frozen: Array | None = None
    is_linear: ClassVar[bool] = False

    @property
    def sign(self) -> int:
        """An optimist takes the measure of the negated outcomes."""
        return -1 if self.rows.measure.optimistic else 1

    @property
    def is_averse(self) -> Array:
        return jnp.all(self.rows.measure.is_averse)

    @property
    def has_offsets(self) -> bool:
        """Whether outcomes pay anything beyond the operator's R."""
        return self.paid is not None or self.terminal_value is not None

    @property
    def vanishes_at_zero(self) -> bool:
        return not self.has_offsets and self.base is None

    # One row

    def offsets(self, row: Row) -> Array:
        """What each outcome pays beyond R, with the worth of a terminal state that it enters."""
        offsets = jnp.zeros_like(row.p)
        if row.rewards is not None and self.paid is not None:
            offsets = row.rewards - entry(self.paid, row.state, row.action)
        if self.terminal_value is not None:
            offsets += rounded(row.gamma * lookup(self.terminal_value, row.successors))
        return offsets

    def _outcomes(self, row: Row, w: Array) -> tuple[Array, Array]:
        """What the measure is taken of, with its sign; and the part that comes from w."""
        z = ahead = row.gamma * lookup(w, row.successors)
        if self.base is not None:
            change = lookup(self.base, row.successors) - lookup(self.base, row.state)
            z = self.offsets(row) + rounded(row.gamma * change)
            z += jnp.where(self._is_frozen, 0, rounded(ahead))
        elif self.has_offsets:
            z = self.offsets(row) + rounded(ahead)
        # Computed anew in each kernel, a sum could round differently, and be ranked differently.
        is_sum = not self.vanishes_at_zero
        return self.sign * (lax.optimization_barrier(z) if is_sum else z), ahead

    def _value(self, row: Row, w: Array) -> Array:
        z, ahead = self._outcomes(row, w)
        value = self.sign * row.measure(z, row.p) * row.scale
        if self.is_frozen is None:
            return value
        return jnp.where(self.is_frozen, row_sum(row.measure.weights(z, row.p) * ahead), value)

    @property
    def _is_frozen(self) -> Array | bool:
        return False if self.is_frozen is None else self.is_frozen

    def rows_at(self, w: Array) -> Rows:
        """The rows; if mass may move anywhere, with the states that are worst at w."""
        if not self.rows.measure.anywhere:
            return self.rows
        w = lax.stop_gradient(w)
        worth = self.sign * (w if self.base is None else jnp.where(self._is_frozen, 0, w))
        fixed = [x for x in (self.base, self.terminal_value) if x is not None]
        if fixed:  # from their least, so that adding w rounds nothing away there
            level = self.sign * lax.stop_gradient(total(fixed))
            worth += level - extremes(level)[0]
        if self.rows.outcomes is None:
            return self.rows.replace(strangers=best(-worth[None])[1])
        return self.rows.replace(strangers=lax.top_k(-worth, min(self.rows.width, len(w)))[1])

    # All rows

    def _table(self, function: Callable[[Row], Any], w: Array, at_ends: Any) -> Any:
        """A function of each pair's row, under the operator's policy if it has one."""
        tables = self.rows_at(w).table(function, self._actions)
        return jax.tree.map(self._finished, tables, at_ends)

    @property
    def _actions(self) -> Array | None:
        """The operator's policy, unless that draws its actions."""
        return self.policy if self.policy is not None and self.policy.ndim == 1 else None

    def _finished(self, table: Array, at_ends: Array | int) -> Array:
        if self.terminal is not None:
            table = jnp.where(self.terminal[:, None], at_ends, table)
        if self.policy is None or self._actions is not None:
            return table
        return policy_mean(table, self.policy)[:, None]

    def _gamma(self) -> Array:
        """The discount of each entry of a `_table`, before any mixing."""
        gamma, actions = self.rows.gamma, self._actions
        return pick(gamma, actions)[:, None] if gamma.ndim and actions is not None else gamma

    def __call__(self, P: Transitions, v: Array) -> Array:
        return self._table(lambda row: self._value(row, v), v, self._gamma() * v[:, None])

    def discounted(self, future: Array, discount: Discount) -> Array:
        return future

    def of_state(self, P: Transitions, state: Array, actions: Array, v: Array) -> Array:
        rows, policy = self.rows_at(v), self.policy
        if policy is not None:
            actions = policy[state, None] if policy.ndim == 1 else jnp.arange(policy.shape[1])
        states = jnp.full_like(actions, state)
        gamma = jax.vmap(entry, (None, 0, 0))(rows.gamma, states, actions)
        if rows.shared is not None:
            states, actions = rows.shared[state, actions], jnp.zeros_like(actions)
        values = jax.vmap(lambda *pair: self._value(rows.row(*pair), v))(states, actions)
        if self.terminal is not None:
            values = jnp.where(self.terminal[state], gamma * v[state], values)
        if policy is None or policy.ndim == 1:
            return values
        return policy_mean(values[None], policy[state, None])

    def of_change(self, P: Transitions, v: Array) -> list[Array]:
        def both(row: Row) -> list[Array]:
            change = lookup(v, row.successors) - lookup(v, row.state)
            # It is rounded once here, and once more in each backup of the error's equation.
            return [at_base._value(row, zeros), -2 * row_least(-abs(change), row.support)]

        at_base, zeros = self.replace(base=v, is_frozen=None), jnp.zeros_like(v)
        if (shared := self.rows.in_use(self._actions)) is None:
            return at_base._table(both, zeros, [0, 0])
        # A shared row is measured from its own state, and the way there is added.
        way = lookup(v, shared) - v[:, None]
        change, size = at_base.rows_at(zeros).table(both, self._actions)
        return [self._finished(x, 0) for x in (change + self.rows.gamma * way, size + abs(way))]

    def sizes(self, v: Array, policy: Array) -> Array:
        def size(row: Row) -> Array:
            return row_sum(row.p * (abs(self.offsets(row)) + row.gamma * lookup(v, row.successors)))

        followed = self if self.policy is not None else self.replace(policy=policy)
        return followed._table(size, v, 0)[:, 0]

    def error(self, P: Transitions) -> float:
        mixing = 0 if self.policy is None or self.policy.ndim == 1 else self.policy.shape[1]
        return self.rows.measure.error(self.rows.width) + mixing

    # Policies

    def fixed(self) -> Self:
        return self.replace(rows=self.rows.replace(is_fixed=True))

    def follow(self, policy: Array, weights: Array) -> Self:
        return self if self.policy is not None else self.replace(policy=policy, weights=weights)

    def worst_case(self, w: Array, policy: Array | None = None) -> Transitions:
        """The rows that the measure takes the mean under; with a policy, its chain."""

        def weights(row: Row) -> Array:
            q = row.measure.weights(self._outcomes(row, w)[0], row.p)
            return jnp.where(q < 0, 0, q)  # by rounding

        P = self.rows_at(w).reweighted(weights, policy)
        if isinstance(P, Lists):
            return P.replace(rows=P.rows.replace(band=self.band))
        return P.replace(band=self.band) if isinstance(P, Sparse) else P

    def chain(self, P: Transitions, v: Array, policy: Array) -> Transitions:
        policy = policy if self.weights is None else self.weights
        chain = self.worst_case(v, policy if policy.ndim == 1 else None)
        chain = chain if policy.ndim == 1 else Followed(chain, policy).compact()
        return chain if self.terminal is None else Absorbing(chain, self.terminal)

    # The certificate

    def ready_for_errors(self) -> Self:
        zeros = jnp.zeros(self.rows.shape[0], self.rows.gamma.dtype)
        return self.replace(base=zeros, is_frozen=jnp.bool_(False))

    def of_error(self, P: Transitions, v: Array, is_frozen: Array) -> tuple[Self, Array]:
        around = self.replace(base=v, is_frozen=jnp.bool_(False))
        return around.replace(is_frozen=is_frozen), jnp.where(is_frozen, 0, around(P, 0 * v))

    # The graph

    def is_sure(self) -> Array:
        def of_row(row: Row) -> Array:
            def spread(x: Array) -> Array:
                return -row_least(-x, row.support) - row_least(x, row.support)

            is_sure = row.rewards is None or spread(row.rewards) == 0
            if not row.measure.keeps_outcomes:
                is_own = row.successors == lookup(row.successors, jnp.argmax(row.p))
                is_sure &= (is_own | ~row.support).all() & (not row.measure.anywhere)
            return jnp.logical_not(is_sure).astype(row.p.dtype)

        zeros = jnp.zeros(self.rows.shape[0], self.rows.gamma.dtype)
        return self._table(of_row, zeros, 0) == 0
