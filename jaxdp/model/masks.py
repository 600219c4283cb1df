"""Which actions stay forbidden when a model is given new rewards."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.core.tree import Tree, is_concrete


class Mask(Tree):
    """The mask that a model was given. It needs a table only if R forbids more than it does."""

    table: Array | None = None

    @classmethod
    def of(cls, allowed: Array, R: Array) -> "Mask":
        """From the mask, and the rewards into which it has been folded."""
        is_all = is_concrete(allowed, R) and np.array_equal(allowed, np.asarray(R) != -np.inf)
        return cls(None if is_all else allowed)


@jax.jit
def still_allowed(new: Array, R: Array, mask: Array | None) -> Array:
    """The pairs of one model that new rewards may use, whatever leading axes those have.

    Rewards with -inf entries of their own decide for themselves, within the mask. Others leave
    forbidden what was.
    """
    return jnp.where((new == -jnp.inf).any(), True if mask is None else mask, R != -jnp.inf)
