"""Questions about which states can reach which, answered under `jit` by fixed points."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdp.model.transitions import Transitions
from jaxdp.xla.arrays import pick
from jaxdp.xla.control import until_stable
from jaxdp.xla.reductions import any_of, anywhere, best, first_true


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

    return until_stable(prune, (states, jnp.int32(0)), anywhere(states & wanted))[0]


def approach(P: Transitions, usable: Array, targets: Array, dtype: Any) -> tuple[Array, Array]:
    """The states that can reach `targets` by usable actions, and an action that gets nearer."""
    able, first = usable.any(1), first_true(usable)

    def widen(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        reached, actions = state
        chance, likeliest = best(jnp.where(usable, P.expect(reached.astype(dtype)), 0))
        new = (chance > 0) & ~reached
        changed, unfinished = any_of(new, able & ~reached & ~new)
        return (reached | new, jnp.where(new, likeliest, actions)), changed & unfinished

    some, unfinished = any_of(targets, able & ~targets)
    return until_stable(widen, (targets, first), some & unfinished)


def reachable(P: Transitions, usable: Array, sources: Array, wanted: Array, dtype: Any) -> Array:
    """The states that usable actions reach from `sources`; the search ends with the `wanted`."""

    def spread(seen: Array) -> tuple[Array, Array]:
        more = seen | (P.push((usable & seen[:, None]).astype(dtype)) > 0)
        changed, unfinished = any_of(more != seen, wanted & ~more)
        return more, changed & unfinished

    return until_stable(spread, sources, anywhere(wanted & ~sources))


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
        return (sure, actions, risky), anywhere(sure != reached)

    start = targets, jnp.zeros(len(targets), jnp.int32), jnp.zeros_like(usable)
    return until_stable(attempt, start, anywhere(usable))
