"""Transitions in which the action sets one part of the state and a Markov shock moves the other."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdp.core.inputs import as_indices, as_probabilities
from jaxdp.model.folds import Fold, Terms, finish, fold_last, normalised, shares
from jaxdp.model.transitions import Transitions
from jaxdp.model.wrappers import Followed
from jaxdp.xla.arrays import contract, pick


class Exogenous(Transitions):
    """In place of P: state (i, z) has index `i * Z + z`, and z follows `shock[z, z']`.

    Action a in state s makes i equal to `choices[s, a]`; by default, to a.
    """

    shock: Array
    choices: Array | None = None

    def __init__(self, shock: ArrayLike, choices: ArrayLike | None = None) -> None:
        shock = as_probabilities(shock, "shock")
        if shock.ndim < 2 or shock.shape[-1] != shock.shape[-2] or not shock.size:
            raise ValueError(f"shock must have shape [Z, Z], not {shock.shape}")
        if choices is not None:
            choices = as_indices(choices, "choices")
            if choices.ndim != shock.ndim or choices.shape[:-2] != shock.shape[:-2]:
                raise ValueError(
                    f"choices must have shape [S, A] after the batch axes of shock, "
                    f"{shock.shape[:-2]}, not {choices.shape}"
                )
        vars(self).update(shock=shock, choices=choices)

    @property
    def width(self) -> int:
        return self.shock.shape[-1]

    @property
    def is_costly(self) -> bool:
        return False

    def layout(self) -> tuple[tuple[int, ...], int | None, int | None]:
        S, A = (None, None) if self.choices is None else self.choices.shape[-2:]
        return self.shock.shape[:-2], S, A

    def check_size(self, S: int, A: int) -> None:
        """Refuse a number of states or actions that doesn't fit the shock."""
        Z = self.width
        if S % Z:
            raise ValueError(
                f"{S} states are not a multiple of the {Z} shocks; R must be [N * Z, A]"
            )
        if self.choices is None and A * Z != S:
            raise ValueError(
                f"action a makes i = a, so {S // Z} levels need {S // Z} actions, not {A}; "
                "pass Exogenous(shock, choices) for another rule"
            )

    def _targets(self, states: int) -> Array:
        """The next level of each pair, as [N, Z, A]."""
        N = states // self.width
        if self.choices is None:
            return jnp.broadcast_to(jnp.arange(N, dtype=jnp.int32), (N, self.width, N))
        return self.choices.reshape(N, self.width, -1)

    def audit(self, states: int) -> list[Array]:
        targets = self._targets(states)
        row_total, negative = self.shock.sum(1)[:, None], (self.shock < 0).any(1)[:, None]
        stray = (targets < 0) | (targets >= len(targets))
        tables = jnp.broadcast_arrays(row_total, negative, stray)
        return [table.reshape(states, -1) for table in tables]

    def normalized(self) -> Transitions:
        return self.replace(shock=shares(self.shock))

    def expect(self, v: Array) -> Array:
        Z = self.width
        ahead = contract("zy,iy->zi", normalised(self.shock), v.reshape(-1, Z))
        if self.choices is None:
            return jnp.tile(ahead, (len(v) // Z, 1))
        shocks = jnp.arange(len(v), dtype=jnp.int32)[:, None] % Z
        return ahead.at[shocks, self.choices].get(mode="clip", wrap_negative_indices=False)

    def fold(self, terms: Terms, v: Array, how: Fold) -> list[Array]:
        grid = v.reshape(-1, self.width)
        there = grid.at[self._targets(len(v))].get(mode="clip")
        combined = fold_last(self.shock[None, :, None], terms(grid[..., None, None], there), how)
        return [table.reshape(len(v), -1) for table in finish(combined, how)]

    def stay(self, states: int) -> Array:
        targets = self._targets(states)
        same_level = targets == jnp.arange(len(targets), dtype=jnp.int32)[:, None, None]
        return jnp.where(
            same_level, jnp.diagonal(normalised(self.shock))[None, :, None], 0
        ).reshape(states, -1)

    def row(self, state: Array, action: Array) -> tuple[Array, Array]:
        Z = self.width
        level = action if self.choices is None else self.choices[state, action]
        return level * Z + jnp.arange(Z, dtype=jnp.int32), self.shock[state % Z]

    def restrict(self, policy: Array) -> Transitions:
        if policy.ndim == 2:
            return Followed(self, policy)
        levels = policy if self.choices is None else pick(self.choices, policy)
        return self.replace(choices=levels[:, None])

    def sole_successor(self) -> Array | None:
        return self.choices[:, 0] if self.width == 1 and self.choices is not None else None
