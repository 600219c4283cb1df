"""What solvers may ask of a model's transitions, whatever their storage."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import mean_error
from jaxdp.core.tree import Tree
from jaxdp.model.band import Band
from jaxdp.model.folds import Fold, Terms
from jaxdp.xla.calculus import transpose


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
        """The mean or the max, over next states s', of each of `terms(v[s], v[s'])`: [S, A].

        A "change" is the mean of terms such as v[s'] - v[s], or a bound on that of their size. It
        may be added up along a way from s to s'. For the other two, a kind that doesn't list its
        rows gives the terms no v[s].
        """
        raise NotImplementedError

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        """The next states of one pair, and their probabilities as stored."""
        raise NotImplementedError

    def audit(self, states: int) -> list[Array]:
        """For each pair: its row's total, whether an entry is negative, and whether one strays."""
        raise NotImplementedError

    def layout(self) -> tuple[tuple[int, ...], int | None, int | None]:
        """The batch shape, and the numbers of states and actions where the storage tells them."""
        raise NotImplementedError

    def expect(self, v: Array) -> Array:
        """The expected next value of each pair, [S, A]. Linear in v."""
        return self.fold(lambda here, there: [there], v, "mean")[0]

    def expect_change(self, v: Array) -> Array:
        """E (v[s'] - v[s]) for each pair, without the rounding of v's level unless P is dense."""
        if self.is_dense:
            return self.expect(v) - v[:, None]
        return self.fold(lambda here, there: [there - here], v, "change")[0]

    def push(self, flow: Array) -> Array:
        """Where a mass on the pairs, [S, A], arrives: the transpose of `expect`."""
        return transpose(self.expect, flow[:, 0])(flow)

    def stay(self, states: int) -> Array:
        """The probability that each pair keeps its state, [S, A]."""
        numbers = jnp.arange(states, dtype=jnp.int32)
        return self.fold(lambda here, there: [here == there], numbers, "mean")[0]

    def restrict(self, policy: Array) -> "Transitions":
        """The policy's chain, as transitions with one action, in the form fastest to apply."""
        raise NotImplementedError

    def with_scale(self, scale: Array) -> "Transitions":
        """The same transitions, keeping one over each row's total, if those are costly to find."""
        return self

    def normalized(self) -> "Transitions":
        """One model's rows divided by their totals, in the derivatives too."""
        raise NotImplementedError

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

    def banded(self, states: int) -> Band | None:
        """A numbering in which every move is short, or may be."""
        return Band.guess(states)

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
