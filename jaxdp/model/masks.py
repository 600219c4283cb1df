"""Which actions stay forbidden when a model is given new rewards."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.tree import Tree, is_concrete


class Mask(Tree):
    """The mask that a model was given. It needs a table only if R forbids more than it does."""

    table: Array | None = None


def masked(R: Array, mask: Array | None, replaces: Array | None) -> tuple[Array, Mask | None]:
    """R with -inf for what is forbidden, and the mask to keep. It may replace other rewards."""
    if mask is None and replaces is None:
        return R, None
    R, says_it_all = _folded(R, mask, replaces)
    if mask is None:
        return R, None
    return R, Mask(None if is_concrete(says_it_all) and says_it_all else mask)


@jax.jit
def _folded(R: Array, mask: Any, replaces: Array | None) -> tuple[Array, Array | None]:
    R = jnp.where(mask if replaces is None else still_allowed(R, replaces, mask), R, -jnp.inf)
    return R, None if mask is None else ((R != -jnp.inf) == mask).all()


@jax.jit
def still_allowed(new: Array, R: Array, mask: Array | None) -> Array:
    """The pairs that new rewards may use. After any batch axes, they may have one of time.

    Rewards with -inf entries of their own decide for themselves, within the mask. Others leave
    forbidden what was.
    """
    decides = (new == -jnp.inf).any(tuple(range(R.ndim - 2, new.ndim)))[..., None, None]
    return jnp.where(decides, True if mask is None else mask, R != -jnp.inf)
