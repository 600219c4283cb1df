"""Questions about which states can reach which, answered under `jit` by fixed points."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.graph.sweeps import FAR, can_sweep, cornered, exposed, in_turns, lowered, reached
from jaxdp.model.listing import Listing
from jaxdp.model.transitions import Transitions
from jaxdp.xla.control import until_stable, when
from jaxdp.xla.reductions import any_of, anywhere, best, first_true


def may_enter(P: Transitions, states: Array, dtype: Any) -> Array:
    """Which pairs can lead to one of `states`."""
    return P.expect(states.astype(dtype)) > 0


def stays_put(P: Transitions, states: int) -> Array:
    """Which pairs are certain to keep their state, however small a chance of leaving may be."""
    return keeps(P, jnp.arange(states, dtype=jnp.int32))


def keeps(P: Transitions, labels: Array) -> Array:
    """Which pairs lead only to states with their own state's label."""
    highest, negated_lowest = P.fold(lambda _, there: [there, -there], labels, "max")
    return (highest == labels[:, None]) & (negated_lowest == -labels[:, None])


def closed_part(
    leaks: Callable[[Array], Array],
    states: Array,
    wanted: Array,
    patience: Array | None = None,
    sweep: Callable[[Array, Array], Array] = lambda outside, backward: outside,
) -> Array:
    """The largest part of `states` that can't be left, or a part with no `wanted` state.

    `leaks(outside)` says which states can move to one that is outside, and `sweep` may find more.
    After `patience` passes the search gives up, and finds nothing.
    """

    def prune(state: tuple[Array, Array], backward: Array) -> tuple[tuple[Array, Array], Array]:
        inside, passes = ~sweep(~state[0], backward), state[1]
        kept = inside & ~leaks(~inside) & (patience is None or passes < patience)
        changed, hopeful = any_of(kept != inside, kept & wanted)
        return (kept, passes + 1), changed & hopeful

    return in_turns(prune, (states, jnp.int32(0)), anywhere(states & wanted))[0]


class Approach(NamedTuple):
    """An action for each state that may bring it to fewer `steps` from the targets."""

    steps: Array
    actions: Array

    @property
    def reaches(self) -> Array:
        """Which states get there."""
        return self.steps < FAR


class Graph(NamedTuple):
    """The moves of a model, and its listing if it has one."""

    P: Transitions
    listing: Listing | None
    dtype: Any

    def may_enter(self, states: Array) -> Array:
        """Which pairs can lead to one of `states`."""
        return may_enter(self.P, states, self.dtype)

    def avoiding(self, usable: Array, states: Array) -> Array:
        """The usable pairs with which a process can stay out of `states` for ever."""

        def prune(kept: Array, backward: Array) -> tuple[Array, Array]:
            lost = cornered(self.listing, kept, ~kept.any(1), False, backward)
            kept &= ~self.may_enter(lost) & ~lost[:, None]
            return kept, anywhere(~kept.any(1) & ~lost)

        usable &= ~states[:, None]
        return in_turns(prune, usable, anywhere(~usable.any(1)))

    def _cornered(self, usable: Array, states: Array, safe: Array) -> Array:
        """Some of the states, other than the `safe` ones, that can't stay out of `states`."""

        def both_ways(lost: Array, backward: Array) -> tuple[Array, Array]:
            return cornered(self.listing, usable, lost, safe, backward), ~backward

        return in_turns(both_ways, states, jnp.bool_(True))

    def entering(self, usable: Array, states: Array) -> Array:
        """The states from which usable actions may lead to one of `states`, and those."""

        def leaks(outside: Array) -> Array:
            return (self.may_enter(outside) & usable).any(1)

        def sweep(outside: Array, backward: Array) -> Array:
            return exposed(self.listing, usable, outside, False, backward)

        return ~closed_part(leaks, ~states, anywhere(states), sweep=sweep)

    def approach(self, usable: Array, targets: Array) -> Approach:
        """The way to `targets` by usable actions, each the likeliest to get nearer."""
        able = usable.any(1)

        def widen(old: Approach, backward: Array) -> tuple[Approach, Array]:
            steps = lowered(self.listing, usable, old.steps, 1, backward)
            is_near = steps < FAR
            if can_sweep(self.listing):
                (nearer,) = self.P.fold(lambda here, there: [there < here], steps, "mean")
            else:
                nearer = jnp.where(is_near[:, None], 0, self.P.expect(is_near.astype(self.dtype)))
            chance, likeliest = best(jnp.where(usable, nearer, 0))
            new = (chance > 0) & ~is_near
            changed, unfinished = any_of(new, able & ~is_near & ~new)
            steps = jnp.where(new, jnp.where(is_near, steps, 0).max() + 1, steps)
            return Approach(
                steps, jnp.where(chance > 0, likeliest, old.actions)
            ), changed & unfinished

        some, unfinished = any_of(targets, able & ~targets)
        start = Approach(jnp.where(targets, 0, FAR), first_true(usable))
        return in_turns(widen, start, some & unfinished)

    def reachable(self, usable: Array, sources: Array, wanted: Array) -> Array:
        """What usable actions reach from `sources`; the search ends with the `wanted`."""

        def spread(seen: Array, backward: Array) -> tuple[Array, Array]:
            seen = reached(self.listing, usable, seen, backward)
            more = seen | (self.P.push((usable & seen[:, None]).astype(self.dtype)) > 0)
            changed, unfinished = any_of(more != seen, wanted & ~more)
            return more, changed & unfinished

        return in_turns(spread, sources, anywhere(wanted & ~sources))

    def surely_reach(
        self, usable: Array, targets: Array, exits: Array | None = None
    ) -> tuple[Approach, Array]:
        """The way of the states that can be sure to reach `targets`, and the pairs that risk it.

        The pairs that are `exits` count as if they might lead to a target too.
        """

        def attempt(state: tuple[Approach, Array]) -> tuple[tuple[Approach, Array], Array]:
            (steps, actions), risky = state
            sure = steps < FAR
            if exits is None:
                way = self.approach(usable & ~risky, sure)
            else:
                way = self.approach(usable & ~risky, sure | (usable & ~risky & exits).any(1))
                way = way._replace(actions=first_true(usable & ~risky & exits, None, way.actions))
            actions = jnp.where(sure, actions, way.actions)
            lost = ~way.reaches
            if can_sweep(self.listing):  # or a walk beside a pit would lose one state an attempt
                lost = when(anywhere(lost), lambda lost: self._cornered(usable, lost, sure), lost)
            risky = when(anywhere(lost), lambda risky: risky | self.may_enter(lost), risky)

            # What these actions already make sure need not be searched again.
            taken = jax.nn.one_hot(actions, usable.shape[1], dtype=bool) & ~sure[:, None]
            is_new = ~sure & ~self.entering(taken, lost)
            steps = jnp.where(is_new, jnp.where(sure, steps, 0).max() + way.steps, steps)
            return (Approach(steps, actions), risky), anywhere(~sure & ~is_new & ~lost)

        way = Approach(jnp.where(targets, 0, FAR), jnp.zeros(len(targets), jnp.int32))
        return until_stable(attempt, (way, jnp.zeros_like(usable)), anywhere(usable))
