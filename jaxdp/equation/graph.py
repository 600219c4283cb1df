"""Questions about which states can reach which, answered under `jit` by fixed points."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdp.core.arrays import any_of, best, lookup, pick
from jaxdp.core.control import until_stable
from jaxdp.model.transitions import Transitions


def may_enter(P: Transitions, states: Array, dtype: Any) -> Array:
    """Which pairs can lead to one of `states`."""
    return P.expect(states.astype(dtype)) > 0


def stays_put(P: Transitions, states: int) -> Array:
    """Which pairs are certain to keep their state, however small a chance of leaving may be."""
    numbers = jnp.arange(states, dtype=jnp.int32)
    return P.fold(lambda here, there: [abs(there - here)], numbers, "max")[0] == 0


def closed_part(
    leaks: Callable[[Array], Array], states: Array, wanted: Array, patience: Array | None = None
) -> Array:
    """The largest part of `states` that can't be left, or a part with no `wanted` state.

    `leaks(outside)` says which states can move to one that is outside. After `patience` passes
    the search gives up, and finds nothing.
    """

    def prune(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        inside, passes = state
        kept = inside & ~leaks(~inside) & (patience is None or passes < patience)
        changed, hopeful = any_of(kept != inside, kept & wanted)
        return (kept, passes + 1), changed & hopeful

    return until_stable(prune, (states, jnp.int32(0)), (states & wanted).any())[0]


def approach(P: Transitions, usable: Array, targets: Array, dtype: Any) -> tuple[Array, Array]:
    """The states that can reach `targets` by usable actions, and an action that gets nearer."""
    able, first = best(usable.astype(dtype))

    def widen(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        reached, actions = state
        chance, likeliest = best(jnp.where(usable, P.expect(reached.astype(dtype)), 0))
        new = (chance > 0) & ~reached
        changed, unfinished = any_of(new, (able > 0) & ~reached & ~new)
        return (reached | new, jnp.where(new, likeliest, actions)), changed & unfinished

    some, unfinished = any_of(targets, (able > 0) & ~targets)
    return until_stable(widen, (targets, first), some & unfinished)


def reachable(P: Transitions, usable: Array, sources: Array, wanted: Array, dtype: Any) -> Array:
    """The states that usable actions reach from `sources`; the search ends with the `wanted`."""

    def spread(seen: Array) -> tuple[Array, Array]:
        more = seen | (P.push((usable & seen[:, None]).astype(dtype)) > 0)
        changed, unfinished = any_of(more != seen, wanted & ~more)
        return more, changed & unfinished

    return until_stable(spread, sources, (wanted & ~sources).any())


def surely_reach(
    P: Transitions, usable: Array, targets: Array, dtype: Any
) -> tuple[Array, Array, Array]:
    """The states sure to reach `targets`, actions that make them so, and the pairs that risk it."""

    def attempt(state: tuple[Array, Array, Array]) -> tuple[tuple[Array, Array, Array], Array]:
        sure, actions, risky = state
        reached, nearer = approach(P, usable & ~risky, sure, dtype)
        actions = jnp.where(sure, actions, nearer)
        risky |= may_enter(P, ~reached, dtype)

        def leaks(outside: Array) -> Array:
            return pick(may_enter(P, outside, dtype), actions) & ~sure

        # What these actions already make sure need not be searched again.
        sure = closed_part(leaks, reached, ~sure)
        return (sure, actions, risky), (sure != reached).any()

    start = targets, jnp.zeros(len(targets), jnp.int32), jnp.zeros_like(usable)
    return until_stable(attempt, start, usable.any())


def end_components(P: Transitions, usable: Array, dtype: Any) -> tuple[Array, Array]:
    """The largest sets within which usable actions can keep the process, and move it anywhere.

    Returns the actions that stay within their set, and for each state the highest state of its
    set; a state in none has itself.
    """
    states = jnp.arange(len(usable), dtype=jnp.int32)

    def drop_dead_ends(inner: Array) -> tuple[Array, Array]:
        kept = inner & ~may_enter(P, ~inner.any(1), dtype)
        return kept, (kept.any(1) != inner.any(1)).any()

    def split(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        inner = until_stable(drop_dead_ends, state[0], state[0].any())

        def raise_labels(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
            label = state[0]
            highest, negated_lowest = P.fold(lambda _, there: [there, -there], label, "max")
            raised = jnp.maximum(label, jnp.where(inner, highest, 0).max(1))
            raised = lookup(raised, raised)  # what the label can reach, the state can
            return (raised, -negated_lowest < label[:, None]), (raised != label).any()

        # Within a component, all states can reach the same highest state, and be reached from it.
        label, descends = until_stable(raise_labels, (states, jnp.zeros_like(inner)), inner.any())
        kept = inner & ~descends
        seen = reachable(P, kept, label == states, kept.any(1), dtype)
        kept &= seen[:, None] | ~may_enter(P, seen, dtype)
        return (kept, label), (kept != inner).any()

    return until_stable(split, (usable, states), usable.any())
