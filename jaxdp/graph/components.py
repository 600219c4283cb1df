"""End components: the sets of states in which a process can stay for ever."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdp.graph.reachability import may_enter, reachable
from jaxdp.model.transitions import Transitions
from jaxdp.xla.arrays import lookup
from jaxdp.xla.control import until_stable
from jaxdp.xla.reductions import anywhere


def end_components(P: Transitions, usable: Array, dtype: Any) -> tuple[Array, Array]:
    """The largest sets within which usable actions can keep the process, and move it anywhere.

    Returns the actions that stay within their set, and for each state the highest state of its
    set; a state in none has itself.
    """
    states = jnp.arange(len(usable), dtype=jnp.int32)

    def drop_dead_ends(inner: Array) -> tuple[Array, Array]:
        kept = inner & ~may_enter(P, ~inner.any(1), dtype)
        return kept, anywhere(kept != inner)

    def split(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        inner = until_stable(drop_dead_ends, state[0], jnp.bool_(True))

        def raise_labels(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
            label = state[0]
            highest, negated_lowest = P.fold(lambda _, there: [there, -there], label, "max")
            raised = jnp.maximum(label, jnp.where(inner, highest, 0).max(1))
            raised = lookup(raised, raised)  # what the label can reach, the state can
            return (raised, -negated_lowest < label[:, None]), anywhere(raised != label)

        # Within a component, all states can reach the same highest state, and be reached from it.
        label, descends = until_stable(
            raise_labels, (states, jnp.zeros_like(inner)), anywhere(inner)
        )
        kept = inner & ~descends
        seen = reachable(P, kept, label == states, kept.any(1), dtype)
        kept &= seen[:, None] | ~may_enter(P, seen, dtype)
        return (kept, label), anywhere(kept != inner)

    return until_stable(split, (usable, states), anywhere(usable))
