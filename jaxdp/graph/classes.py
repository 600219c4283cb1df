"""The recurrent classes of a Markov chain."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdp.graph.reachability import closed_part, keeps, may_enter, stays_put
from jaxdp.model.transitions import Transitions
from jaxdp.xla.arrays import lookup
from jaxdp.xla.control import until_stable
from jaxdp.xla.reductions import anywhere


def recurrent_states(chain: Transitions, size: int, needed: Array, dtype: Any) -> Array:
    """One state of each recurrent class, if `needed`: the last, in the order of the chain's band.

    It is the last state that it can reach, and so it is for every state that it can reach.
    """
    states, band = jnp.arange(size, dtype=jnp.int32), chain.banded(size)
    order = states if band is None or band.order is None else band.order
    place = states.at[order].set(states)

    def look_further(last: Array) -> tuple[Array, Array]:
        further = jnp.maximum(last, chain.fold(lambda _, there: [there], last, "max")[0][:, 0])
        further = lookup(further, lookup(order, further))  # what that one can reach, the state can
        return further, anywhere(further != last)

    last = until_stable(look_further, place, needed)
    is_last, moves = needed & (last == place), ~stays_put(chain, size)[:, 0]

    def leaks(outside: Array) -> Array:
        return may_enter(chain, outside, dtype)[:, 0]

    return is_last & closed_part(leaks, keeps(chain, last)[:, 0], is_last & moves)


def fates(chain: Transitions, recurrent: Array, needed: Array) -> Array:
    """The one of `recurrent` that each state is sure to reach; -1 where there are several."""
    states = jnp.arange(len(recurrent), dtype=jnp.int32)

    def spread(ends: Array) -> tuple[Array, Array]:
        ahead = jnp.stack([chain.fold(lambda _, there: [there], x, "max")[0][:, 0] for x in ends])
        return jnp.maximum(ends, ahead), anywhere(ahead > ends)

    start = jnp.where(recurrent[None], jnp.stack([states, -states]), -len(states))
    highest, negated_lowest = until_stable(spread, start, needed)
    return jnp.where(highest == -negated_lowest, highest, -1)
