"""Users' arrays, lists and numbers as JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.tree import is_concrete


def as_floats(values: Any, name: str) -> Array:
    """An array of float32 or float64, on the device."""
    if not isinstance(values, jax.Array) and is_concrete(values):
        values = np.asarray(values)
        if values.dtype.kind not in "biuf":
            raise ValueError(f"{name} must be an array of real numbers, not of {values.dtype}")
        if values.dtype.kind != "f":
            values = values.astype(float)
    array = jnp.asarray(values)
    if jnp.iscomplexobj(array):
        raise ValueError(f"{name} must be an array of real numbers, not of {array.dtype}")
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(float)
    return lax.convert_element_type(array, jnp.promote_types(array.dtype, jnp.float32))


def as_indices(values: Any, name: str) -> Array:
    """An int32 array. An index too large for that stays out of range, instead of wrapping."""
    limit = np.iinfo(np.int32).max
    on_host = not isinstance(values, jax.Array) and is_concrete(values)
    array = np.asarray(values) if on_host else jnp.asarray(values)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must be integers, not {array.dtype}; use .astype(int)")
    if on_host and array.size and max(int(array.max()), -int(array.min())) > limit:
        place = np.unravel_index(np.abs(array).argmax(), array.shape)
        raise ValueError(
            f"{name}{list(map(int, place))} is {array[place]}, which is out of range; "
            "states and actions are numbered consecutively from 0"
        )
    if not on_host and array.dtype.itemsize > 4:
        array = jnp.where((array < 0) | (array > limit), limit, array)
    return jnp.asarray(array, jnp.int32)
