"""The reward of each outcome, beside the means that solvers take."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.inputs import as_floats
from jaxdp.core.rounding import mean_error
from jaxdp.core.tree import Tree, is_concrete, static
from jaxdp.model.computed import Computed, over_pairs
from jaxdp.model.dense import Dense
from jaxdp.model.exogenous import Exogenous
from jaxdp.model.sparse import Sparse
from jaxdp.model.split import Split
from jaxdp.model.transitions import Transitions

ROWS_AT_ONCE = 16  # for each member of a batch


def mean_reward(p: Any, rewards: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """The expected reward over the last axis, and its error in roundoffs: terms may cancel."""
    ruled_out = rewards == -np.inf
    forbidden = (ruled_out & (p > 0)).any(-1) | ruled_out.all(-1)
    terms = p * xp.where(xp.isfinite(rewards) | ((p > 0) & ~ruled_out), rewards, 0)
    weight = p.sum(-1) if xp is np else lax.stop_gradient(p.sum(-1))
    mean = xp.where(weight > 0, terms.sum(-1) / xp.where(weight > 0, weight, 1), 0)
    error = (mean_error(p.shape[-1]) + 2) * abs(terms).sum(-1)
    return xp.where(forbidden, -np.inf, mean), error


class OutcomeRewards(Tree):
    """A reward for each entry of `P.row(state, action)`. Two entries may share a next state.

    Attributes:
        values: Shaped as the probabilities of a dense or a sparse P.
        spilled: The same for a sparse P's spill.
        source: The transitions that the rewards line up with, if those are not the model's own.
        function: In place of `values`, for a computed P: it gives next states and rewards.
    """

    values: Array | None = None
    spilled: Array | None = None
    source: Sparse | None = None
    function: Callable[..., tuple[Array, Array]] | None = static(default=None)

    @classmethod
    def of(cls, values: Any) -> "OutcomeRewards":
        """From an array that is shaped as the probabilities."""
        return cls(as_floats(values, "the rewards"))

    @classmethod
    def from_entries(cls, P: Any) -> "OutcomeRewards":
        """The numbers that dense or sparse transitions hold in place of probabilities."""
        if isinstance(P, Dense):
            return cls(P.P)
        return cls(P.probabilities, P.spill and P.spill.probabilities)

    def row(self, P: Transitions, state: Array, action: Array) -> Array:
        """The rewards of one pair, given the model's P."""
        P = self.source or _whole(P)
        if isinstance(P, Computed):
            return P.replace(outcomes=self.function, normalizes=False).row(state, action)[1]
        if isinstance(P, Sparse):
            spill = P.spill and P.spill.replace(probabilities=self.spilled)
            return P.replace(probabilities=self.values, spill=spill).row(state, action)[1]
        assert self.values is not None
        if isinstance(P, Exogenous):  # of a measure of risk, since such outcomes pay alike
            return self.values[state % P.num_shocks]
        return self.values[state, action]

    def along(self, P: Transitions, states: Array, actions: Array, places: Array) -> Array:
        """The rewards of some outcomes, each given by its pair and its place in that row."""
        if self.values is not None and self.spilled is None:
            return self.values[states, actions, places]

        def reward(outcome: tuple[Array, Array, Array]) -> Array:
            return self.row(P, *outcome[:2])[outcome[2]]

        return lax.map(reward, (states, actions, places), batch_size=ROWS_AT_ONCE)

    def fit(self, old: Transitions, new: Transitions) -> bool:
        """Whether new transitions list the same outcomes, as far as can be told now.

        They may have more leading axes.
        """
        old, new = _whole(old), _whole(new)
        if self.source or self.values is None or type(old) is not type(new):
            return False
        if isinstance(old, Dense):
            return new.layout()[1:] == self.values.shape[-3:-1]
        ours, theirs = _places(old), _places(new)
        return len(ours) == len(theirs) and all(
            x.shape == y.shape[-x.ndim :]
            and (not is_concrete(x, y) or (np.asarray(x) == np.asarray(y)).all())
            for x, y in zip(ours, theirs, strict=True)
        )

    @jax.jit
    def means(self, old: Transitions, R: Array, new: Transitions) -> tuple[Array, Array]:
        """One model's R and its error, under transitions that `fit`; NaN where they don't."""

        def mean(state: Array, action: Array) -> tuple[Array, Array]:
            successors, p = new.row(state, action)
            reward, error = mean_reward(p, self.row(old, state, action))
            return jnp.where(
                (successors == old.row(state, action)[0]).all(), reward, jnp.nan
            ), error

        means, error = over_pairs(mean, (len(R), R.shape[1], new.width))
        return jnp.where(R == -jnp.inf, R, means), error

    @functools.partial(jax.jit, static_argnums=2)
    def tabulated(self, P: Transitions, shape: tuple[int, int, int]) -> "OutcomeRewards":
        """The same rewards, for the table of P's rows."""
        return OutcomeRewards(over_pairs(functools.partial(self.row, P), shape))

    @jax.jit
    def gathered(self, P: Sparse) -> "OutcomeRewards":
        """The rewards of a dense model, for its sparse form."""
        assert self.values is not None
        values = jnp.take_along_axis(self.values, P.successors, axis=-1)
        if not (spill := P.spill):
            return OutcomeRewards(values)
        places = spill.states[:, None], spill.actions[:, None], spill.successors
        return OutcomeRewards(values, self.values[places])


def _whole(P: Transitions) -> Transitions:
    return P.P if isinstance(P, Split) else P


def _places(P: Any) -> list[Array]:
    """Where the entries of a sparse P lead, and whose they are."""
    spill = P.spill
    return [P.successors, *([spill.states, spill.actions, spill.successors] if spill else [])]
