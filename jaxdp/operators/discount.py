"""How much less the next step counts, and how much of the gain each step takes."""

from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import Horizon
from jaxdp.core.tree import Tree, static


class Discount(Tree):
    """One discount for all states. `varying.py` has those that differ between pairs.

    Attributes:
        delta: 1 - gamma, to full precision.
        error: How far the rounding of gamma may have moved it.
        roundoffs: Those that computing a discount or a duration adds to what they multiply.
        may_grow: Whether some discount may exceed 1.
    """

    gamma: Array
    delta: Array
    error: Array
    horizon: Horizon = static(default=Horizon.LONG)
    roundoffs: float = static(default=0.0)
    may_grow: bool = static(default=False)

    is_even: ClassVar[bool] = True
    """Whether a change of the gain moves all residuals alike."""

    @property
    def is_one(self) -> Array:
        """Whether nothing is discounted. With a traced gamma, known only at run time."""
        return self.delta == 0

    @property
    def longest_horizon(self) -> Array:
        """A bound on 1 / (1 - gamma); inf if gamma may be 1."""
        return 1 / jnp.maximum(self.delta - self.error, 0)

    @property
    def leak(self) -> Array:
        """1 - gamma, for each pair."""
        return self.delta

    @property
    def errors(self) -> Array:
        """The `error` of each pair."""
        return self.error

    @property
    def exits(self) -> Array | None:
        """The pairs that are discounted, though others may not be; None if all are alike."""
        return None

    @property
    def grows(self) -> Array:
        """Whether some pair's discount exceeds 1, where those differ."""
        return jnp.bool_(False)

    @property
    def is_unforeseen(self) -> Array:
        """Whether it `grows`, though that wasn't compiled for."""
        return self.grows & (not self.may_grow)

    def __call__(self, future: Array) -> Array:
        """What the next step's value is worth now."""
        return self.gamma * future

    def level(self, gain: Array) -> Array:
        """What a gain in every step adds to the values; 0 where gamma is 1."""
        return gain / jnp.where(self.is_one, jnp.inf, self.delta)

    def gain(self, level: Array) -> Array:
        """What a level loses in one step."""
        return self.delta * level

    def charge(self, gain: Array) -> Array:
        """What a gain takes from each pair's reward."""
        return gain

    def greatest_charge(self, gain: Array) -> Array:
        """The most, in size, that it takes from any."""
        return abs(gain)

    def per_time(self, gain: Array) -> Array:
        """A gain, or its error, as users count it."""
        return gain

    def damped(self, damping: Array | float) -> Self:
        """The same discount, unless it is 1: then 1 - damping."""
        damping = jnp.where(self.is_one, damping, 0)
        return self.replace(gamma=self.gamma - damping, delta=self.delta + damping)

    # Policies

    def under(self, policy: Array) -> Self:
        """The discount of each state's step, with tables `[S]`."""
        return self

    def tilted(self, policy: Array) -> Array:
        """The weight of each action in the discounted chain of a policy."""
        return policy

    def rows(self, index: Array | tuple[slice, None]) -> Self:
        """With each table indexed so."""
        return self
