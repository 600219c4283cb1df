"""Topological value iteration (Dai and Goldsmith): sweeps in place, a component at a time.

What is acyclic takes one pass. A self-loop is solved in closed form. So is a move to a state with
no value yet, as if it were one: that is a far better first guess than 0.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import roundoff
from jaxdp.model.listing import Listing, over_places
from jaxdp.operators.optimal_stopping import StoppingOperator
from jaxdp.xla.arrays import lookup
from jaxdp.xla.batching import when_seldom
from jaxdp.xla.control import varying, when
from jaxdp.xla.reductions import anywhere
from jaxdp.xla.scalar import get
from jaxdp.xla.thresholds import LEVEL_WINDOW

MOST_REPEATS = 128  # beyond these, policy iteration on the whole model is quicker
SETTLED = 4  # roundoffs of itself, by which a value may still move when a component is done


class Equation(NamedTuple):
    """x[i] = max(x[other[i]], inflation * the best q of place i), all by place.

    Attributes:
        listing: Its probabilities are discounted.
        rewards: Of the listed pairs.
        other: Past the places, x holds what stopping is worth.
        delta: 1 - gamma, as one number or for each listed pair.
        slack: What a value may move by, beyond `SETTLED`.
    """

    listing: Listing
    rewards: Array
    other: Array
    slack: Array
    delta: Array
    inflation: Array

    def terms(self, x: Array, place: Array, successor: Array, p: Array) -> list[Array]:
        """What entries add to a pair's future, and to its chance of leaving."""
        there = get(x, successor) if successor.ndim == 0 else lookup(x, successor)
        leaves = (successor != place) & (there == there)
        return [jnp.where(leaves, p * there, 0), jnp.where(leaves, p, 0)]

    def q(self, pair: Array, future: Array, leaving: Array) -> Array:
        """The value of taking a pair until it leaves its state; not finite if it never does."""
        read = get if pair.ndim == 0 else lookup
        delta = read(self.delta, pair) if self.delta.ndim else self.delta
        return self.inflation * (read(self.rewards, pair) + future) / (delta + leaving)

    def settle(self, old: Array, best: Array, slack: Array) -> tuple[Array, Array]:
        """A state's new value, and whether it has moved."""
        new = jnp.where(best > -jnp.inf, best, 0)
        return new, ~(abs(new - old) <= SETTLED * roundoff(new.dtype) * abs(new) + slack)


@jax.jit
def solve_by_components(
    listing: Listing,
    operator: StoppingOperator,
    start: Array,
    slack: Array,
    inflation: Array,
    needed: Array,
) -> tuple[Array, Array]:
    """The operator's fixed point, and whether the sweeps came to rest. `start` may hold NaN."""
    S, gamma, delta = len(start), operator.discount.gamma, operator.discount.leak
    if gamma.ndim:
        gamma, delta = (
            listing.by_pair(jnp.broadcast_to(x, operator.R.shape), 1) for x in (gamma, delta)
        )
        gamma = lookup(gamma, listing.rows.owners)
    other, last = _chained(listing, operator.component)
    p = gamma * listing.shares()
    equation = Equation(
        listing.replace(successors=last(listing.successors), probabilities=p, terminal=None),
        listing.by_pair(operator.R, -jnp.inf),
        other,
        listing.by_place(slack),
        delta,
        inflation,
    )
    x = jnp.concatenate([listing.by_place(start), listing.by_place(operator.stop)])
    if listing.order.widest:
        x, is_done = when(needed, lambda _: _by_levels(equation, x), (x, jnp.bool_(False)))
    else:  # a loop of scalars takes the members of a batch one by one
        x, is_done = when_seldom(
            needed,
            lambda old, eq: _by_states(eq, old[0]),
            (x, jnp.bool_(False)),
            equation,
            workspace=0,
        )
    return lookup(x[:S], last(listing.order.places)), is_done


def _chained(listing: Listing, component: Array) -> tuple[Array, Callable[[Array], Array]]:
    """States that act as one hand their best value on, so that the last has that of all.

    Gives the place from which each takes over, and a map from places to the last of their set.
    """
    S = len(component)
    places, labels = jnp.arange(S, dtype=jnp.int32), listing.by_place(component)
    is_merged = anywhere(component != places)

    def link(_: tuple[Array, Array]) -> tuple[Array, Array]:
        ranked_labels, ranked = lax.sort((labels, places), num_keys=2)
        follows = jnp.append(False, ranked_labels[1:] == ranked_labels[:-1])
        other = places.at[ranked].set(jnp.where(follows, jnp.roll(ranked, 1), ranked + S))
        return other, lookup(jax.ops.segment_max(places, labels, S), labels)

    other, last = when(is_merged, link, (places + S, places))
    return other, lambda i: when(is_merged, lambda i: lookup(last, i), i)


def _by_states(equation: Equation, x: Array) -> tuple[Array, Array]:
    listing = equation.listing

    def update(x: Array, place: Array, old: Array) -> tuple[Array, Array]:
        def add(entry: Array, sums: list[Array]) -> list[Array]:
            successor, p = get(listing.successors, entry), get(listing.probabilities, entry)
            return list(map(jnp.add, sums, equation.terms(x, place, successor, p)))

        def improve(pair: Array, best: Array) -> Array:
            sums = listing.over_entries(pair, add, varying([jnp.zeros_like(best)] * 2, best))
            q = equation.q(pair, *sums)
            return lax.select((q > best) & (q < jnp.inf), q, best)

        best = listing.over_pairs(place, improve, get(x, get(equation.other, place)))
        return equation.settle(old, best, get(equation.slack, place))

    return listing.settle(functools.partial(over_places, update), x, MOST_REPEATS)


def _by_levels(equation: Equation, x: Array) -> tuple[Array, Array]:
    """As many states of a level at once as fit in a window of entries."""
    listing, rows, S = equation.listing, equation.listing.rows, len(equation.other)
    size = max(min(LEVEL_WINDOW, len(rows.entries)), listing.order.widest)
    window, first_entry = (
        jnp.arange(size, dtype=jnp.int32),
        lookup(rows.first_entry, rows.first_pair),
    )
    pairs = jnp.arange(len(rows.pairs), dtype=jnp.int32)
    place_of = jnp.searchsorted(rows.first_pair, pairs, "right").astype(jnp.int32) - 1

    def update(state: tuple) -> tuple:
        x, has_moved, first, end = state
        places, pairs = first + window, rows.first_pair[first] + window
        entries = first_entry[first] + window
        fits = (places < end) & (lookup(first_entry, places + 1) <= entries[-1] + 1)
        fits &= lookup(rows.first_pair, places + 1) <= pairs[-1] + 1

        owners = lookup(rows.owners, entries)
        p = jnp.where(entries < first_entry[S], lookup(listing.probabilities, entries), 0)
        terms = equation.terms(x, lookup(place_of, owners), lookup(listing.successors, entries), p)
        sums = jax.ops.segment_sum(jnp.stack(terms, 1), owners - pairs[0], size)
        q = equation.q(pairs, *sums.T)
        best = jax.ops.segment_max(
            jnp.where(q < jnp.inf, q, -jnp.inf), lookup(place_of, pairs) - first, size
        )
        best = jnp.fmax(best, lookup(x, lookup(equation.other, places)))

        new, moves = equation.settle(lookup(x, places), best, lookup(equation.slack, places))
        x = x.at[jnp.where(fits, places, len(x))].set(new, mode="drop")
        return x, has_moved | anywhere(moves & fits), first + fits.sum(dtype=jnp.int32), end

    def sweep(x: Array, first: Array, end: Array) -> tuple[Array, Array]:
        start = varying((x, jnp.bool_(False), first, end), x)
        x, has_moved, *_ = lax.while_loop(lambda state: state[2] < state[3], update, start)
        return x, has_moved

    return listing.settle(sweep, x, MOST_REPEATS)
