"""Users' arrays, lists and numbers as JAX arrays."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.tree import is_concrete

MAX_BYTES = 16 << 30  # the largest table that is built on request


def as_floats(values: Any, name: str) -> Array:
    """An array of float32 or float64, on the device."""
    if not isinstance(values, jax.Array) and is_concrete(values):
        try:
            values = np.asarray(values)
        except ValueError as error:
            raise ValueError(f"{name} has rows of different lengths; pad them") from error
        if values.dtype.kind == "V" and jnp.issubdtype(values.dtype, jnp.number):  # as bfloat16
            values = values.astype(np.float32)
        if values.dtype.kind not in "biuf":
            raise ValueError(f"{name} must be an array of real numbers, not of {values.dtype}")
        if values.dtype.kind != "f":
            values = values.astype(float)
        return _from_host(values, _at_least_single(values.dtype))
    array = jnp.asarray(values)
    if jnp.iscomplexobj(array):
        raise ValueError(f"{name} must be an array of real numbers, not of {array.dtype}")
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(float)
    return lax.convert_element_type(array, _at_least_single(array.dtype))


def as_probabilities(values: Any, name: str) -> Array:
    """As `as_floats`, with 0 for what only rounding has made negative."""
    if is_on_host(values):
        with jax.ensure_compile_time_eval():
            p = as_floats(values, name)
        if not np.fmin.reduce(np.asarray(p), axis=None, initial=0) < 0:
            return p
    return _without_rounding(as_floats(values, name))


@jax.jit
def _without_rounding(p: Array) -> Array:
    return p - lax.stop_gradient(jnp.where(is_rounded_zero(p), p, 0))


def least_probability(dtype: Any) -> float:
    """How far below 0 rounding may take a probability such as 1 - 0.8 - 0.2."""
    return -16 * float(np.finfo(jax.dtypes.canonicalize_dtype(dtype)).eps)


def is_rounded_zero(p: Any) -> Any:
    """Which probabilities are negative, by no more than rounding explains."""
    return (p < 0) & (p >= least_probability(p.dtype))


def is_on_host(values: Any) -> bool:
    """Whether NumPy can read the values for nothing."""
    if not is_concrete(values):
        return False
    return not isinstance(values, jax.Array) or (
        values.is_fully_addressable and [d.platform for d in values.devices()] == ["cpu"]
    )


def as_owned(values: Any) -> Array:
    """An array of any type, which shares no memory with a NumPy array of the caller's."""
    if isinstance(values, jax.Array) or not is_concrete(values):
        return jnp.asarray(values)
    values = np.asarray(values)
    return _from_host(values, values.dtype)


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
    return _from_host(array, jnp.int32) if on_host else jnp.asarray(array, jnp.int32)


def _at_least_single(dtype: np.dtype) -> Any:
    return np.float32 if dtype.itemsize <= 4 else np.float64


def _from_host(array: Any, dtype: Any) -> Array:
    """A copy on the device, which nothing has to be compiled for."""
    with np.errstate(over="ignore"):  # the checks name a number that is too large
        return jax.device_put(np.array(array, jax.dtypes.canonicalize_dtype(dtype)))


def number(value: Any, name: str) -> Any:
    """A Python float, or a traced scalar."""
    if isinstance(value, float | int):
        return float(value)
    if np.shape(value) != () or isinstance(value, str | None):
        raise ValueError(f"{name} must be one number, not {value!r}; for several, use jax.vmap")
    return float(value) if is_concrete(value) else value


def flag(value: Any, name: str) -> Any:
    """A Python bool, or a traced one."""
    value = number(value, name)
    return bool(value) if is_concrete(value) else value.astype(bool)


def switch(value: Any, name: str) -> bool:
    """A bool that must be known now, because it decides what is compiled."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, and can't be traced; it is {value!r}")
    return bool(value)


def count(value: Any, name: str, least: int) -> int:
    """A whole number that must be known now, because it sets a shape."""
    if not is_concrete(value):
        raise ValueError(f"{name} can't be traced; close over it, or mark it static in jax.jit")
    if not isinstance(np.asarray(value)[()], numbers.Integral) or value < least:
        raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def refuse_oversize(
    what: str, shape: tuple[int, ...], itemsize: int, remedy: str, limit: int = MAX_BYTES
) -> None:
    """Refuse to build a table that won't fit."""
    size = math.prod(shape) * itemsize
    if size > limit:
        amount = f"{size / 1e12:,.1f} TB" if size >= 1e12 else f"{size / 1e9:,.3g} GB"
        raise ValueError(
            f"{what}, of shape {shape}, would take {amount}, "
            f"over the limit of {limit / 1e9:,.3g} GB; {remedy}"
        )
