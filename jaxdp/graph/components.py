"""End components: the sets of states in which a process can stay for ever."""

import jax.numpy as jnp
from jax import Array

from jaxdp.graph.reachability import Graph
from jaxdp.graph.sweeps import in_turns, lowered
from jaxdp.xla.arrays import lookup
from jaxdp.xla.control import until_stable
from jaxdp.xla.reductions import anywhere


def end_components(graph: Graph, usable: Array) -> tuple[Array, Array]:
    """The largest sets within which usable actions can keep the process, and move it anywhere.

    Returns the actions that stay within their set, and for each state the last state of its set,
    in the model's order if it has one; a state in none has itself.
    """
    states = places = jnp.arange(len(usable), dtype=jnp.int32)
    last = len(usable) - 1
    if graph.listing:  # no move then leads to a later component, so one round tells them all apart
        states, places = graph.listing.order.states, graph.listing.order.places

    def split(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        inner = graph.avoiding(state[0], jnp.zeros(len(states), bool))

        def raise_labels(state: tuple[Array, Array], backward: Array) -> tuple[tuple, Array]:
            label = last - lowered(graph.listing, inner, last - state[0], 0, backward)
            highest, negated_lowest = graph.P.fold(lambda _, there: [there, -there], label, "max")
            raised = jnp.maximum(label, jnp.where(inner, highest, 0).max(1))
            raised = lookup(
                raised, lookup(states, raised)
            )  # what that one can reach, the state can
            return (raised, -negated_lowest < label[:, None]), anywhere(raised != label)

        # Within a component, all states can reach the same last state, and be reached from it.
        label, descends = in_turns(raise_labels, (places, jnp.zeros_like(inner)), anywhere(inner))
        kept = inner & ~descends
        seen = graph.reachable(kept, label == places, kept.any(1))
        kept &= seen[:, None] | ~graph.may_enter(seen)
        return (kept, label), anywhere(kept != inner)

    inner, label = until_stable(split, (usable, places), anywhere(usable))
    return inner, lookup(states, label)
