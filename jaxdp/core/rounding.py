"""The rounding model on which every error bound rests; docs/accuracy.md states it in words."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


def roundoff(dtype: DTypeLike) -> float:
    """The largest relative error of one operation."""
    return float(jnp.finfo(dtype).eps) / 2


def in_units(roundoffs: Array) -> Array:
    """An error counted in roundoffs, as a number. XLA flushes tiny numbers to zero."""
    underflow = jnp.where(roundoffs > 0, 4 * jnp.finfo(roundoffs.dtype).tiny, 0)
    return roundoff(roundoffs.dtype) * roundoffs + underflow


def mean_error(terms: int) -> float:
    """The error of a weighted mean, in roundoffs of the size of its terms.

    The worst case is 2n: n for the sum and n for the total of the weights. Long sums run in
    blocks or vector lanes, and their errors mostly cancel.
    """
    return min(2 * terms, 3 * math.sqrt(terms))


def serial_error(terms: int) -> float:
    """What summing term by term may add to `mean_error`: equal terms all round the same way."""
    return max(terms / 2 - mean_error(terms) / 2, 0)


def default_tolerance(dtype: DTypeLike) -> float:
    """The error asked for by default, relative to the size of the answer."""
    return math.sqrt(jnp.finfo(dtype).eps)
