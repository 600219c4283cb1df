"""The loop of a simulation. It pays no heed to ends, so that a step has little to do."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.analysis.sampling import Distributions, draw
from jaxdp.core.tree import Tree, static
from jaxdp.model.transitions import Transitions
from jaxdp.solvers.stages import Stages
from jaxdp.xla.arrays import lookup, opaque_range
from jaxdp.xla.control import varying
from jaxdp.xla.scalar import get

# For each step, a table may have so many entries: if it is shared, and if it may be one of a batch.
SHARED_ENTRIES, OWN_ENTRIES = 4096, 32
MOST_ENTRIES = 1 << 25  # of any table


class Steps(NamedTuple):
    """Each step's action, the place in its row of the outcome, and the state that it leads to."""

    actions: Array
    places: Array
    following: Array


class Dice(NamedTuple):
    """A step's time, and its uniform numbers."""

    t: Array
    for_action: Array
    for_outcome: Array


class Process(Tree):
    """A policy in a model, without derivatives.

    Attributes:
        source: The transitions to draw from, if those are not the model's own.
        is_shared: Whether it is known to be the same for all members of any batch.
    """

    stages: Stages
    source: Transitions | None
    is_shared: bool = static()

    def path(self, first: Array, draws: Array) -> Steps:
        """The steps from the `first` state, given two uniform numbers for each."""
        dice = Dice(jnp.arange(len(draws), dtype=jnp.int32), *draws.T)
        first, rewards = varying(first, (self, dice)), self.stages.model.rewards
        rows = len(rewards) if self._has_one_action else rewards.size
        if self.stages.transitions is None and self._is_worth(rows * self._transitions().width):
            return self._by_table(first, dice)
        return self._row_by_row(first, dice)

    def _is_worth(self, entries: int) -> bool:
        """Whether to make a table of this size."""
        per_step = SHARED_ENTRIES if self.is_shared else OWN_ENTRIES
        return entries <= min(self.stages.steps * per_step, MOST_ENTRIES)

    @property
    def _policy(self) -> Array:
        """Its entry for a state that has ended may be anything."""
        policy, A = self.stages.policy, self.stages.model.rewards.shape[1]
        assert policy is not None
        return jnp.clip(policy, 0, A - 1) if policy.dtype.kind == "i" else policy

    @property
    def _has_one_action(self) -> bool:
        """Whether each state always takes the same one."""
        return self.stages.policy is not None and self.stages.policy.ndim == 1

    def _transitions(self, t: Array | None = None) -> Transitions:
        return self.source or (self.stages.model if t is None else self.stages.at(t)[0]).stored

    def _row(self, state: Array, action: Array, t: Array | None = None) -> tuple[Array, Array]:
        """That of a state that has ended may lead anywhere."""
        successors, p = self._transitions(t).row(state, action)
        return jnp.clip(successors, 0, len(self.stages.model.rewards) - 1), p

    def _chooser(self) -> Callable[[Array, Dice], Array]:
        """The function that gives a state's action."""
        policy, (S, A) = self._policy, self.stages.model.rewards.shape
        is_random = policy.dtype.kind == "f"
        rows = policy.reshape(-1, A) if is_random else policy.ravel()
        table = Distributions.of(rows) if is_random and self._is_worth(rows.size) else None

        def choose(state: Array, dice: Dice) -> Array:
            row = dice.t * S + state if self.stages.policy_varies else state
            if table is not None:
                return table.entry(row, dice.for_action) - row * A
            return draw(get(rows, row), dice.for_action) if is_random else get(rows, row)

        return choose

    def _row_by_row(self, first: Array, dice: Dice) -> Steps:
        choose = self._chooser()

        def step(state: Array, dice: Dice) -> tuple[Array, Steps]:
            action = choose(state, dice)
            successors, p = self._row(state, action, dice.t)
            place = draw(p, dice.for_outcome)
            return successors[place], Steps(action, place, successors[place])

        return lax.scan(step, first, dice)[1]

    def _by_table(self, first: Array, dice: Dice) -> Steps:
        """With all the rows that the policy may use at hand, the loop is one native kernel."""
        (S, A), choose = self.stages.model.rewards.shape, self._chooser()
        if self._has_one_action:
            states, actions = opaque_range(S), self._policy
        else:
            states, actions = divmod(opaque_range(S * A), A)
        successors, p = jax.vmap(self._row)(states, actions)
        table, width = Distributions.of(p), np.int32(p.shape[1])
        successors = successors.ravel()

        def following(entry: Array) -> Array:
            is_dense = self._transitions().is_dense  # then the cache is spared a second table
            return lax.rem(entry, width) if is_dense else lookup(successors, entry)

        def step(state: Array, dice: Dice) -> tuple[Array, Array]:
            row = state if self._has_one_action else state * A + choose(state, dice)
            entry = table.entry(row, dice.for_outcome)
            return following(entry), entry

        entries = lax.scan(step, first, dice)[1]
        rows, places = divmod(entries, width)
        return Steps(lookup(actions, rows), places, following(entries))
