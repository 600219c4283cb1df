"""A sampled path, and its return."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxdp.core.tree import Tree


class Trajectory(Tree):
    """One path. From a terminal state or a dead end on, the state repeats and the action is -1.

    Attributes:
        states: `[T + 1]`, the start included.
        actions: `[T]`.
        rewards: `[T]`: that of the step's outcome if the model has one, and otherwise `R[s, a]`.
            The first step that isn't taken pays what its state is worth; later ones pay 0.
        alive: Bool `[T]`: whether the step was taken.
        final_reward: With terminal values, that of a state which the last step entered, or 0.
        durations, discounts: `[T]`, if the model has them. With rates the durations are drawn, and
            a step that never ends takes inf, and is the last.
        parts: With rates, each step's lump and its reward per unit of time, which make `rewards`.
    """

    states: Array
    actions: Array
    rewards: Array
    alive: Array
    final_reward: Array | None = None
    durations: Array | None = None
    discounts: Array | None = None
    parts: tuple[Array, Array] | None = None

    def __iter__(self) -> Iterator[Array]:
        return iter((self.states, self.actions, self.rewards, self.alive))

    @property
    def times(self) -> Array:
        """`[T + 1]`: when each of the `states` is entered."""
        durations = jnp.ones_like(self.rewards) if self.durations is None else self.durations
        return jnp.cumulative_sum(durations, axis=-1, include_initial=True)

    def total(self, gamma: ArrayLike = 1.0) -> Array:
        """The discounted return; batch axes are kept. `gamma` may be `[T]`, one for each step."""
        rewards, gamma = self.rewards, jnp.asarray(gamma, self.rewards.dtype)
        is_by_step = gamma.shape[-1:] not in ((), (1,))
        if is_by_step and gamma.shape[-1] != rewards.shape[-1]:
            raise ValueError(
                f"gamma must be one number, or one for each of the {rewards.shape[-1]} steps, but "
                f"has shape {gamma.shape}; for one for each path of a batch, pass gamma[:, None]"
            )
        gamma = gamma.reshape((1,) * max(rewards.ndim - gamma.ndim, 0) + gamma.shape)
        durations = jnp.ones_like(rewards) if self.durations is None else self.durations
        discounts = jnp.ones_like(rewards) if self.discounts is None else self.discounts
        if self.parts is not None:
            lumps, rates = self.parts
            earned = lumps + rates * _discounted_time(gamma, jnp.where(rates == 0, 0, durations))
            rewards = jnp.where(self.alive, earned, rewards)

        factors = gamma**durations * discounts if is_by_step else discounts
        weights = jnp.cumulative_prod(factors, axis=-1, include_initial=True)
        weights = weights if is_by_step else weights * gamma**self.times
        final = jnp.zeros_like(self.states[..., 0], rewards.dtype)
        final = final if self.final_reward is None else self.final_reward

        # No discount lessens ruin, even one that underflows, unless it is 0.
        is_blind = ((gamma == 0) & (durations > 0)) | (discounts == 0)
        is_seen = jnp.cumulative_sum(is_blind, axis=-1, dtype=int, include_initial=True) == 0
        terms = jnp.where(jnp.isinf(rewards), 0, rewards) * weights[..., :-1]
        terms = jnp.where(jnp.isinf(rewards) & is_seen[..., :-1], rewards, terms)
        return terms.sum(-1) + final * weights[..., -1]


def _discounted_time(gamma: Array, durations: Array) -> Array:
    """The integral of gamma ** t, from 0 up to each duration."""
    force = -jnp.log(jnp.where((gamma == 1) | (gamma == 0), 0.5, gamma))
    is_finite = durations < jnp.inf
    share = jnp.where(is_finite, -jnp.expm1(-force * jnp.where(is_finite, durations, 0)), 1)
    return jnp.where(gamma == 1, durations, jnp.where(gamma == 0, 0, share / force))
