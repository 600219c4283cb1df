"""What solvers may ask of a model's transitions, whatever their storage."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.arrays import pick, reduce_together, sums
from jaxdp.core.calculus import transpose
from jaxdp.core.rounding import mean_error
from jaxdp.core.tree import Tree

Terms = Callable[[Array, Array], Sequence[Array]]
Fold = Literal["mean", "max"]


class Transitions(Tree):
    """A distribution over next states for each state and action.

    Rows are divided by their totals, so one that sums to 1 within rounding means that
    distribution. The totals count as constants in derivatives, as in the textbook's formulas.
    """

    @property
    def width(self) -> int:
        """How many next states a row lists."""
        raise NotImplementedError

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        """The mean or the max, over next states s', of each of `terms(v[s], v[s'])`: [S, A]."""
        raise NotImplementedError

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        """The next states of one pair, and their probabilities as stored."""
        raise NotImplementedError

    def audit(self, states: int) -> tuple[Array, Array, Array]:
        """For each pair: its row's total, whether an entry is negative, and whether one strays."""
        raise NotImplementedError

    def layout(self) -> tuple[tuple[int, ...], int | None, int | None]:
        """The batch shape, and the numbers of states and actions where the storage tells them."""
        raise NotImplementedError

    def expect(self, v: Array) -> Array:
        """The expected next value of each pair, [S, A]. Linear in v."""
        return self.fold(lambda here, there: [there], v, "mean")[0]

    def push(self, flow: Array) -> Array:
        """Where a mass on the pairs, [S, A], arrives: the transpose of `expect`."""
        return transpose(self.expect, flow[:, 0])(flow)

    def stay(self, states: int) -> Array:
        """The probability that each pair keeps its state, [S, A]."""
        numbers = jnp.arange(states, dtype=jnp.int32)
        return self.fold(lambda here, there: [here == there], numbers, "mean")[0]

    def restrict(self, policy: Array) -> "Transitions":
        """The policy's chain, as transitions with one action, in the form fastest to apply."""
        return Followed(self, policy)

    def astype(self, dtype: Any) -> Self:
        """The same transitions in another precision."""
        return jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, self)

    def compact(self) -> "Transitions":
        """The same transitions, with any restriction to a policy carried out."""
        return self

    def narrow(self) -> tuple["Transitions", Any]:
        """A rounded copy, and its dtype, where that is much faster to apply; else self and None."""
        return self, None

    def as_matrix(self, states: int, dtype: Any) -> Array:
        """A chain as an [S, S] array."""
        return jax.vmap(self.expect, 1, 2)(jnp.eye(states, dtype=dtype))[:, 0]

    def sole_successor(self) -> Array | None:
        """The next state of each state, if the storage shows the chain to be deterministic."""
        return None

    @property
    def error(self) -> float:
        """The error of `expect`, in roundoffs of the size of v."""
        return mean_error(self.width)

    @property
    def is_dense(self) -> bool:
        """Whether a policy's chain is stored as a full matrix."""
        return False

    @property
    def is_costly(self) -> bool:
        """Whether storing the result of `expect` is cheaper than computing it again."""
        return self.is_dense or self.width > 8


class Followed(Transitions):
    """The chain of a policy, int [S] or float [S, A], on top of any transitions."""

    P: Transitions
    policy: Array

    @property
    def width(self) -> int:
        return self.P.width * (self.policy.shape[1] if self.policy.ndim == 2 else 1)

    @property
    def error(self) -> float:
        return self.P.error + (mean_error(self.policy.shape[1]) if self.policy.ndim == 2 else 0)

    @property
    def is_dense(self) -> bool:
        return self.P.is_dense

    def _combine(self, tables: Sequence[Array], how: Fold) -> list[Array]:
        if self.policy.ndim == 1:
            return [pick(table, self.policy)[:, None] for table in tables]
        if how == "mean":  # an ignored row may hold NaN
            tables = [jnp.where((self.policy > 0) | jnp.isfinite(x), x, 0) for x in tables]
        return [x[:, None] for x in finish(fold_last(self.policy, tables, how), how)]

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        return self._combine(self.P.fold(terms, v, how), how)

    def expect(self, v: Array) -> Array:
        return self._combine([self.P.expect(v)], "mean")[0]

    def stay(self, states: int) -> Array:
        return self._combine([self.P.stay(states)], "mean")[0]

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        if self.policy.ndim == 1:
            return self.P.row(state, self.policy[state])
        actions = jnp.arange(self.policy.shape[1])
        successors, p = jax.vmap(self.P.row, (None, 0))(state, actions)
        return successors.ravel(), (self.policy[state, :, None] * normalised(p)).ravel()

    def restrict(self, policy: Array) -> Transitions:
        return self.compact()

    def compact(self) -> Transitions:
        return self.P.restrict(self.policy)


class Absorbing(Transitions):
    """Any transitions, with the rows of terminal states replaced by self-loops."""

    P: Transitions
    terminal: Array

    @property
    def width(self) -> int:
        return self.P.width

    @property
    def error(self) -> float:
        return self.P.error

    @property
    def is_dense(self) -> bool:
        return self.P.is_dense

    @property
    def is_costly(self) -> bool:
        return self.P.is_costly

    def _loop(self, at_terminal: Array, table: Array) -> Array:
        return jnp.where(self.terminal[:, None], at_terminal[:, None].astype(table.dtype), table)

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        return list(map(self._loop, terms(v, v), self.P.fold(terms, v, how)))

    def expect(self, v: Array) -> Array:
        return self._loop(v, self.P.expect(v))

    def stay(self, states: int) -> Array:
        return self._loop(jnp.ones(states), self.P.stay(states))

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        successors, p = self.P.row(state, action)
        ended = self.terminal[state]
        return jnp.where(ended, state, successors), jnp.where(ended, jnp.arange(len(p)) == 0, p)

    def restrict(self, policy: Array) -> Transitions:
        return self.replace(P=self.P.restrict(policy))

    def narrow(self) -> tuple[Transitions, Any]:
        P, dtype = self.P.narrow()
        return self.replace(P=P), dtype

    def as_matrix(self, states: int, dtype: Any) -> Array:
        loops = jnp.eye(states, dtype=dtype)
        return jnp.where(self.terminal[:, None], loops, self.P.as_matrix(states, dtype))

    def sole_successor(self) -> Array | None:
        following = self.P.sole_successor()
        if following is None:
            return None
        return jnp.where(self.terminal, jnp.arange(len(following), dtype=jnp.int32), following)


LOWEST = np.iinfo(np.int32).min  # "max" folds run over int32 labels


def weighted(p: Array, values: Sequence[Array], how: Fold) -> list[Array]:
    """What each outcome adds to a fold. A mean also carries the weights, for their total."""
    if how == "max":
        return [jnp.where(p > 0, x, LOWEST) for x in values]
    return [*(p * x for x in values), lax.stop_gradient(p)]


def fold_last(p: Array, values: Sequence[Array], how: Fold) -> list[Array]:
    """Combine the outcomes that lie along the last axis."""
    terms = weighted(p, values, how)
    return reduce_together(terms, lax.max, LOWEST) if how == "max" else sums(*terms)


def fold_listed(outcomes: Sequence[list[Array]], how: Fold) -> list[Array]:
    """Combine a few outcomes, each already `weighted`."""
    op = jnp.maximum if how == "max" else jnp.add
    return [functools.reduce(op, terms) for terms in zip(*outcomes, strict=True)]


def finish(combined: list[Array], how: Fold) -> list[Array]:
    """Turn combined outcomes into the fold's results."""
    if how == "max":
        return combined
    *totals, weight = combined
    return [x / jnp.maximum(weight, 0.5) for x in totals]


def normalised(p: Array) -> Array:
    """Rows divided by their totals."""
    p = jnp.where(p >= 0, p, 0)
    weight = lax.stop_gradient(p.sum(-1, keepdims=True))
    return p / jnp.where(weight > 0, weight, 1)


def audit_rows(successors: Array, p: Array, states: int) -> tuple[Array, Array, Array]:
    """`Transitions.audit` for rows that lie along the last axis. Padding may point anywhere."""
    stray = ((successors < 0) | (successors >= states)) & (p != 0)
    row_total, negatives, strays = sums(p, (p < 0).astype(p.dtype), stray.astype(p.dtype))
    return row_total, negatives > 0, strays > 0
