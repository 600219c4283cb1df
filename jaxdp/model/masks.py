"""Which actions stay forbidden when a model is given new rewards."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@jax.jit
def masked(R: Array, mask: Any, replaces: Array | None) -> Array:
    """R with -inf for what is forbidden. It may replace other rewards."""
    return jnp.where(mask if replaces is None else still_allowed(R, replaces, mask), R, -jnp.inf)


@jax.jit
def still_allowed(new: Array, R: Array, mask: Array | None) -> Array:
    """The pairs that new rewards may use. After any batch axes, they may have one of time.

    Rewards with -inf entries of their own decide for themselves, within the mask. Others leave
    forbidden what was.
    """
    decides = (new == -jnp.inf).any(tuple(range(R.ndim - 2, new.ndim)))[..., None, None]
    return jnp.where(decides, True if mask is None else mask, R != -jnp.inf)
