"""A model's rows as a measure of risk takes them, whatever their storage."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.inputs import refuse_oversize
from jaxdp.core.tree import Tree, static
from jaxdp.model.computed import over_pairs
from jaxdp.model.dense import Dense, Matrix
from jaxdp.model.outcomes import OutcomeRewards
from jaxdp.model.sparse import Lists, Sparse
from jaxdp.model.transitions import Transitions
from jaxdp.risk.measure import Measure
from jaxdp.xla.arrays import lookup, pick
from jaxdp.xla.rows import row_sum
from jaxdp.xla.thresholds import FEW_SUCCESSORS
from jaxdp.xla.unroll import unrolled

REWARDS = "outcome rewards"  # beside the names of a measure's parameters


class Row(NamedTuple):
    """One pair's outcomes, with its own discount and its own parameters in the measure.

    Attributes:
        rewards: What each outcome pays, if they differ.
        scale: 1, with the derivative of the row's total.
    """

    state: Array
    action: Array
    successors: Array
    p: Array
    rewards: Array | None
    gamma: Array
    measure: Measure
    scale: Array

    @property
    def support(self) -> Array:
        """The outcomes that the measure may give weight to."""
        return self.measure.support(self.p)


def entry(table: Array, state: Array, action: Array) -> Array:
    """A pair's entry in a table that is a number, `[S, 1]` or `[S, A]`."""
    if not table.ndim:
        return table
    return lookup(lookup(table, state), action if table.shape[1] > 1 else jnp.int32(0))


def _merged(successors: Array, p: Array, rewards: Array | None) -> Array:
    """The probabilities, with those of outcomes that are alike in the first of them."""
    is_alike = successors[:, None] == successors[None]
    is_alike &= rewards is None or rewards[:, None] == rewards[None]
    is_first = ~jnp.tril(is_alike, -1).any(1)
    return jnp.where(is_first, jnp.where(is_alike, p[None], 0).sum(1), 0)


def _with_unlisted(
    strangers: Array, mean: Array, successors: Array, p: Array, rewards: Array
) -> tuple[Array, Array]:
    """One more outcome: the first stranger that the row lacks. Its padding becomes that too."""
    strangers, likeliest = strangers[: len(p) + 1], jnp.argmax(p)
    is_new = ~((strangers[:, None] == successors[None]) & (p > 0)[None]).any(1)
    state = jnp.where(is_new.any(), strangers[jnp.argmax(is_new)], successors[likeliest])
    reward = jnp.where(is_new.any(), mean, rewards[likeliest])
    return (
        jnp.append(state, jnp.where(p > 0, successors, state)),
        jnp.append(reward, jnp.where(p > 0, rewards, reward)),
    )


class Rows(Tree):
    """The rows of P.

    Attributes:
        outcomes, means: The rewards of the outcomes, and `[S, A]` those of any that has none.
        shared: If pairs share rows, the row of each, `[S, A]`. P then has one action.
        strangers: For a measure that moves mass anywhere, the worst states. A sparse row lists one.
        is_fixed: Whether no derivative will be taken.
    """

    P: Transitions
    measure: Measure
    gamma: Array
    outcomes: OutcomeRewards | None
    means: Array | None
    shared: Array | None
    shape: tuple[int, int] = static()
    strangers: Array | None = None
    is_fixed: bool = static(default=False)

    @property
    def width(self) -> int:
        """The most outcomes of any row."""
        return self.P.width + self.measure.anywhere

    def row(self, state: Array, action: Array) -> Row:
        """That of one pair."""
        lists = {name: x.row(self.P, state, action) for name, x in self._by_outcome().items()}
        return self._row(state, action, *self.P.row(state, action), lists)

    def _by_outcome(self) -> dict[str, Any]:
        """The tables that are lined up with P."""
        tables = self.measure.parameters() if self.measure.is_by_outcome else {}
        return tables | ({REWARDS: self.outcomes} if self.outcomes else {})

    def _row(
        self, state: Array, action: Array, successors: Array, p: Array, lists: dict[str, Array]
    ) -> Row:
        P, S, rewards = self.P, self.shape[0], lists.get(REWARDS)
        parameters = {
            name: lists[name] if name in lists else entry(x, state, action)
            for name, x in self.measure.parameters().items()
        }
        if rewards is not None and self.means is not None:
            mean = entry(self.means, state, action)
            rewards = jnp.where(jnp.isfinite(rewards), rewards, mean)
        if self._is_made_dense:
            p = jnp.zeros(S, p.dtype).at[successors].add(p)
            successors = jnp.arange(S, dtype=jnp.int32)
        elif self.measure.is_by_state and not P.is_dense:
            p = _merged(successors, p, rewards)
        if self.strangers is not None and not (P.is_dense or self._is_made_dense):
            if rewards is None:
                successors = jnp.concatenate([self.strangers, successors])
            else:
                successors, rewards = _with_unlisted(self.strangers, mean, successors, p, rewards)
            p = jnp.concatenate([jnp.zeros(1, p.dtype), p])

        # A row that is ignored may hold anything.
        p = jnp.where(p >= 0, p, 0)
        total = row_sum(p)
        is_used = abs(total - 1) < 0.5
        total = jnp.where(is_used, total, 1)
        p = jnp.where(is_used, p * (1 / total), 1 / len(p))
        gamma, measure = entry(self.gamma, state, action), self.measure.replace(**parameters)
        scale = 1 + (total - lax.stop_gradient(total))
        return Row(state, action, successors, p, rewards, gamma, measure, scale)

    @property
    def _is_made_dense(self) -> bool:
        """Rows that list every state then have the same outcomes, which are ranked only once."""
        is_plain = self.outcomes is None and not self.measure.is_by_outcome
        return is_plain and self.P.width >= self.shape[0] and not isinstance(self.P, Dense | Sparse)

    def _over(self, function: Callable[[Row], Any], policy: Array | None) -> tuple[Any, Any]:
        """The results without any spill; and the pairs that have one, with their whole results."""
        short, (S, A) = self._without_spill(), self.shape

        def of_pair(state: Array, action: Array) -> Any:
            return function(short.row(state, action if policy is None else lookup(policy, state)))

        is_short = isinstance(self.P, Sparse) and short.width <= FEW_SUCCESSORS
        if is_short and self.is_fixed and not self.measure.searches:
            tables = short._in_one_kernel(function, policy)
        else:
            tables = over_pairs(of_pair, (S, A if policy is None else 1, 4 * short.width))
        if short is self:
            return tables, None
        spill = self.P.spill  # type: ignore[attr-defined]
        pairs = tuple(lookup(x, spill.firsts()) for x in (spill.states, spill.actions))
        return tables, (*pairs, jax.vmap(lambda *pair: function(self.row(*pair)))(*pairs))

    def _in_one_kernel(self, function: Callable[[Row], Any], policy: Array | None) -> Any:
        """For short sparse rows, which are read as they lie."""
        P, (S, A) = cast(Sparse, self.P), self.shape
        pairs = tuple(lax.broadcasted_iota(jnp.int32, (S, A), axis) for axis in range(2))
        lists = {name: x.values for name, x in self._by_outcome().items()}
        tables = *pairs, P.successors[:S], P.probabilities[:S], lists
        if policy is not None:
            tables = jax.tree.map(lambda x: pick(x, policy)[:, None], tables)
        of_pair = functools.partial(unrolled, lambda *stored: function(self._row(*stored)))
        return jax.vmap(jax.vmap(of_pair))(*tables)

    def _without_spill(self) -> Self:
        has_spill = isinstance(self.P, Sparse) and self.P.spill is not None
        return self.replace(P=self.P.replace(spill=None)) if has_spill else self

    def in_use(self, policy: Array | None) -> Array | None:
        """The row of each pair that is asked for, if rows are shared."""
        if self.shared is None or policy is None:
            return self.shared
        return pick(self.shared, policy)[:, None]

    def table(self, function: Callable[[Row], Any], policy: Array | None = None) -> Any:
        """A function's numbers for every pair, `[S, A]`; or `[S, 1]`, for a policy's actions."""
        if (rows := self.in_use(policy)) is not None:
            return jax.tree.map(lambda x: lookup(x[:, 0], rows), self._over(function, None)[0])
        tables, long = self._over(function, policy)
        if long is None:
            return tables
        states, actions, found = long
        if policy is not None:  # the others fall off the table
            actions = (actions != lookup(policy, states)).astype(jnp.int32)
        return jax.tree.map(lambda x, y: x.at[states, actions].set(y, mode="drop"), tables, found)

    def reweighted(self, function: Callable[[Row], Any], policy: Array | None) -> Transitions:
        """The transitions whose rows a function gives; or the chain of a policy's actions."""
        (S, A), rows = (
            self.shape if self.shared is None else self.shared.shape,
            self.in_use(policy),
        )
        shape = S, A if policy is None else 1, self._without_spill().width
        refuse_oversize("the worst case's P", shape, 12, "use a hard maximum, or fewer outcomes")
        if self.P.is_dense or self._is_made_dense:
            q = self._over(function, policy if rows is None else None)[0]
            q = q if rows is None else lookup(q[:, 0], rows)
            return Dense(q) if policy is None else Matrix(q[:, 0])

        (successors, q), long = self._over(
            lambda row: (row.successors, function(row)), policy if rows is None else None
        )
        spill = None
        if rows is not None:
            successors, q = lookup(successors[:, 0], rows), lookup(q[:, 0], rows)
        elif long is not None:
            (states, actions, (_, whole)), spill, K = long, self.P.spill, q.shape[-1]  # type: ignore[attr-defined]
            spill = spill.with_rows(whole[:, K:])
            if policy is not None:
                spill = spill.only(lookup(policy, spill.states) == spill.actions)
                actions = (actions != lookup(policy, states)).astype(jnp.int32)
            q = q.at[states, actions].set(whole[:, :K], mode="drop")
        if policy is None:
            return Sparse.unsearched(successors, q, spill)
        return Lists(Sparse.unsearched(successors[:, 0], q[:, 0], spill))
