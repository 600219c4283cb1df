"""A model's entries, gathered in its order, and the sweep through them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.tree import Tree
from jaxdp.model.order import Order, Rows
from jaxdp.xla.arrays import lookup
from jaxdp.xla.control import varying
from jaxdp.xla.scalar import get, put

Carry = TypeVar("Carry")
# From x, a place and x there: the new value, and whether that counts as a move.
Update = Callable[[Array, Array, Array], tuple[Array, Array]]
Sweep = Callable[[Array, Array, Array], tuple[Array, Array]]  # of x, from one place up to another
HEAD_START = 16  # a sweep may begin as if it had saved up its allowance over one in so many places


class Listing(Tree):
    """The entries that an order names, with today's successors and probabilities.

    Attributes:
        successors: Their places.
        terminal: By state. The rows of these are listed as they are stored, and mean nothing.
    """

    order: Order
    rows: Rows
    successors: Array
    probabilities: Array
    terminal: Array | None

    @classmethod
    def of(cls, order: Order, successors: Array, p: Array, terminal: Array | None) -> "Listing":
        """From all that a model stores, end to end."""
        rows = order.all_rows()
        successors, p = (
            lookup(order.places, lookup(successors, rows.entries)),
            lookup(p, rows.entries),
        )
        return cls(order.replace(rows=None), rows, successors, jnp.where(p > 0, p, 0), terminal)

    def follow(self, probs: Array) -> "Listing":
        """The chain of a policy `[S, A]`: a state's entries all belong to its one pair."""
        order, rows = self.order, self.rows
        weights = lookup(self.by_pair(probs, 0), rows.owners)
        owners = lookup(rows.pairs, rows.owners) // probs.shape[1]
        chain = rows.replace(
            first_pair=jnp.arange(len(rows.first_pair), dtype=jnp.int32),
            pairs=order.states,
            first_entry=lookup(rows.first_entry, rows.first_pair),
            owners=jnp.where(
                rows.owners < len(rows.pairs), lookup(order.places, owners), len(probs)
            ),
        )
        return self.replace(rows=chain, probabilities=weights * self.shares())

    def shares(self) -> Array:
        """The probabilities, divided by their pairs' totals."""
        owners, p = self.rows.owners, self.probabilities
        totals = jax.ops.segment_sum(p, owners, len(self.rows.pairs), indices_are_sorted=True)
        return jnp.where(p > 0, p / lookup(totals, owners), 0)

    def by_pair(self, table: Array, ignored: float | bool) -> Array:
        """The listed pairs' entries of a table `[S, A]`; `ignored` for those of terminal states."""
        if self.terminal is not None:
            table = jnp.where(self.terminal[:, None], table.dtype.type(ignored), table)
        return lookup(table.ravel(), self.rows.pairs)

    def by_place(self, x: Array) -> Array:
        """From a value for each state."""
        return lookup(x, self.order.states)

    def by_state(self, x: Array) -> Array:
        """From a value for each place."""
        return lookup(x, self.order.places)

    def over_pairs(
        self, place: Array, step: Callable[[Array, Carry], Carry], start: Carry, skips: Any = False
    ) -> Carry:
        """Fold over the pairs of one state, unless it `skips` them."""
        return _over(self.rows.first_pair, place, step, start, skips)

    def over_entries(
        self, pair: Array, step: Callable[[Array, Carry], Carry], start: Carry, skips: Any = False
    ) -> Carry:
        """Likewise, over the entries of one pair."""
        return _over(self.rows.first_entry, pair, step, start, skips)

    def settle(self, sweep: Sweep, x: Array, most_sweeps: int) -> tuple[Array, Array]:
        """Sweep each stage in turn until nothing in it moves. Also says whether all came to rest.

        It gives up once the states so far have been swept `most_sweeps` times on average.
        """
        order, S = self.order, len(self.order.states)

        def step(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            stage, x, repeats = state
            first, end = get(order.first_place, stage), get(order.first_place, stage + 1)
            x, has_moved = sweep(x, first, end)
            goes_on = has_moved & get(order.has_cycle, stage)
            allowed = jnp.minimum(end + S // HEAD_START, (1 << 30) // most_sweeps) * most_sweeps
            repeats = jnp.where(
                goes_on, jnp.where(repeats > allowed, -1, repeats + end - first), repeats
            )
            return jnp.where(goes_on, stage, stage + 1), x, repeats

        def is_running(state: tuple[Array, Array, Array]) -> Array:
            return (get(order.first_place, state[0]) < S) & (state[2] >= 0)

        start = varying((jnp.int32(0), x, jnp.int32(0)), (self, x))
        _, x, repeats = lax.while_loop(is_running, step, start)
        return x, repeats >= 0


def _over(
    starts: Array, i: Array, step: Callable[[Array, Carry], Carry], start: Carry, skips: Any
) -> Carry:
    end = get(starts, i + jnp.logical_not(skips).astype(jnp.int32))
    return lax.fori_loop(get(starts, i), end, step, start)


def over_places(
    update: Update, x: Array, first: Array, end: Array, mirror: Array | int = 0
) -> tuple[Array, Array]:
    """One sweep of `update`, and whether anything moved. Step i takes the place |mirror - i|."""

    def step(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (x, count), place = state, abs(mirror - i)
        new, moves = update(x, place, get(x, place))
        count += moves.astype(jnp.int32)
        # The count is never negative. But unless the write waits for it, XLA copies x in each step.
        return put(x, jnp.where(count < 0, 0, place), new), count

    x, count = lax.fori_loop(first, end, step, (x, varying(jnp.int32(0), x)))
    return x, count > 0
