"""How much less the next step counts."""

import jax.numpy as jnp
from jax import Array

from jaxdp.core.rounding import Horizon
from jaxdp.core.tree import Tree, static


class Discount(Tree):
    """One discount for all states.

    Attributes:
        delta: 1 - gamma, to full precision.
        error: How far the rounding of gamma may have moved it.
    """

    gamma: Array
    delta: Array
    error: Array
    horizon: Horizon = static(default=Horizon.LONG)

    @property
    def is_one(self) -> Array:
        """Whether nothing is discounted. With a traced gamma, known only at run time."""
        return self.delta == 0

    @property
    def longest_horizon(self) -> Array:
        """A bound on 1 / (1 - gamma); inf if gamma may be 1."""
        return 1 / jnp.maximum(self.delta - self.error, 0)

    def __call__(self, future: Array) -> Array:
        """What the next step's value is worth now."""
        return self.gamma * future

    def level(self, gain: Array) -> Array:
        """What a gain in every step adds to the values; 0 where gamma is 1."""
        return gain / jnp.where(self.is_one, jnp.inf, self.delta)

    def gain(self, level: Array) -> Array:
        """What a level loses in one step."""
        return self.delta * level

    def damped(self, damping: Array | float) -> "Discount":
        """The same discount, unless it is 1: then 1 - damping."""
        damping = jnp.where(self.is_one, damping, 0)
        return self.replace(gamma=self.gamma - damping, delta=self.delta + damping)
