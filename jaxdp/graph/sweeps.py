"""Head starts for the searches of this package: a sweep in the model's order, on a CPU.

A pass over the whole model moves news one step. A sweep moves it all the way, if it runs with the
order. Searches take sweeps and passes in turn, and every other sweep runs backward. A sweep finds
only what is true, and a pass says when the search is done.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.model.listing import Listing, over_places
from jaxdp.xla.batching import when_seldom
from jaxdp.xla.control import until_stable, varying
from jaxdp.xla.scalar import get, put

State = TypeVar("State")
FAR = np.int32(1 << 30)  # the distance of a state that hasn't been reached
SWEEPS_PER_TURN = 16  # of each component; after that the other direction is likelier to help


def in_turns(step: Callable[[State, Array], tuple[State, Array]], state: State, go: Array) -> State:
    """`until_stable`, where the step is told whether to sweep backward."""

    def turn(old: tuple[State, Array]) -> tuple[tuple[State, Array], Array]:
        state, goes_on = step(*old)
        return (state, ~old[1]), goes_on

    return until_stable(turn, (state, jnp.bool_(False)), go)[0]


def can_sweep(listing: Listing | None) -> bool:
    """Whether there is an order, and a device that is quick at one entry after another."""
    return listing is not None and not listing.order.widest


def lowered(
    listing: Listing | None, usable: Array, labels: Array, step: int, backward: Array
) -> Array:
    """Each label falls to `step` more than the least that a usable action may lead to, or 0."""

    def update(listing: Listing, usable: Array, x: Array, place: Array, old: Array) -> tuple:
        def lower(pair: Array, label: Array) -> Array:
            least = lax.select(get(usable, pair), _least(listing, x, pair) + step, FAR)
            return lax.min(label, least)

        new = listing.over_pairs(place, lower, old, skips=old == 0)
        return new, new < old

    return _swept(functools.partial(_settled, update), listing, usable, labels, backward)


def exposed(
    listing: Listing | None, usable: Array, states: Array, safe: Array | bool, backward: Array
) -> Array:
    """The states, with more from which a usable action may lead to one, unless `safe`."""
    usable &= jnp.logical_not(jnp.reshape(safe, (-1, 1)))
    return lowered(listing, usable, (~states).astype(jnp.int32), 0, backward) == 0


def cornered(
    listing: Listing | None, usable: Array, states: Array, safe: Array | bool, backward: Array
) -> Array:
    """The states, with more from which every usable action may lead to one, unless `safe`."""
    if not can_sweep(listing):
        return states

    def update(listing: Listing, usable: Array, x: Array, place: Array, old: Array) -> tuple:
        def count(pair: Array, left: Array) -> Array:
            return left - (get(usable, pair) & (_least(listing, x, pair) == 0)).astype(jnp.int32)

        new = lax.select(listing.over_pairs(place, count, old, skips=old == 0) > 0, old, 0 * old)
        return new, new < old

    # A label counts the usable actions, listed or not, until the state is cornered.
    labels = jnp.where(states, 0, jnp.where(safe, FAR, usable.sum(1, dtype=jnp.int32)))
    return _swept(functools.partial(_settled, update), listing, usable, labels, backward) == 0


def reached(listing: Listing | None, usable: Array, states: Array, backward: Array) -> Array:
    """The states, with more that usable actions lead to from them."""

    def sweep(x: Array, listing: Listing, usable: Array, mirror: Array) -> Array:
        def mark(entry: Array, x: Array) -> Array:
            return put(x, get(listing.successors, entry), jnp.int32(0))

        def spread(pair: Array, x: Array) -> Array:
            return listing.over_entries(pair, mark, x, skips=~get(usable, pair))

        def visit(i: Array, x: Array) -> Array:
            place = abs(mirror - i)
            return listing.over_pairs(place, spread, x, skips=get(x, place) > 0)

        return lax.fori_loop(jnp.int32(0), jnp.int32(len(states)), visit, x)

    return _swept(sweep, listing, usable, (~states).astype(jnp.int32), ~backward) == 0


def _least(listing: Listing, x: Array, pair: Array) -> Array:
    def lower(entry: Array, least: Array) -> Array:
        return lax.min(least, get(x, get(listing.successors, entry)))

    return listing.over_entries(pair, lower, varying(jnp.int32(FAR), pair))


def _settled(
    update: Callable[..., tuple], x: Array, listing: Listing, usable: Array, mirror: Array
) -> Array:
    """Forward, each component is swept until it rests; backward, once."""

    def sweep(x: Array, first: Array, end: Array) -> tuple[Array, Array]:
        x, has_moved = over_places(
            functools.partial(update, listing, usable), x, first, end, mirror
        )
        return x, has_moved & (mirror == 0)

    return listing.settle(sweep, x, SWEEPS_PER_TURN)[0]


def _swept(
    sweep: Callable[..., Array],
    listing: Listing | None,
    usable: Array,
    labels: Array,
    backward: Array,
) -> Array:
    if listing is None or not can_sweep(listing):
        return labels
    # What can't happen leads to an extra place, which is never reached.
    S = len(labels)
    successors = jnp.where(listing.probabilities > 0, listing.successors, S)
    usable, x = listing.by_pair(usable, False), jnp.append(listing.by_place(labels), FAR)
    listing = listing.replace(successors=successors, probabilities=None, terminal=None)
    mirror = jnp.where(backward, jnp.int32(S - 1), 0)
    x = when_seldom(jnp.bool_(True), sweep, x, listing, usable, mirror, workspace=0)
    return listing.by_state(x)
