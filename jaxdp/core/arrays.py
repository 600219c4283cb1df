"""Small array operations, in the forms that XLA runs fastest.

On a CPU, XLA writes the operand of a plain `sum` or `max` to memory first, but fuses a reduction
of several operands with whatever computes them: four to eight times faster for a sparse backup.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

BLOCK = 64  # long sums go in blocks of this many terms, which keeps their rounding small


def contract(subscripts: str, *operands: Array) -> Array:
    """`einsum` in full precision: a GPU would otherwise round float32 operands to ten bits."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def lookup(values: Array, index: Array) -> Array:
    """`values[index]`, without the cost of negative indices. Stray ones are clamped."""
    return values.at[index].get(mode="clip", wrap_negative_indices=False)


def pick(table: Array, actions: Array) -> Array:
    """`table[s, actions[s]]` for every s."""
    if table.shape[1] == 1:
        return table[:, 0]
    return jax.vmap(lookup)(table, actions)


def reduce_together(arrays: Sequence[Array], op: Callable[..., Array], start: Any) -> list[Array]:
    """Reduce the last axis of several arrays in one fused pass."""
    shape = jnp.broadcast_shapes(*(array.shape for array in arrays))
    operands = [jnp.broadcast_to(array, shape) for array in arrays]
    starts = [np.array(start, array.dtype) for array in arrays]
    return lax.reduce(operands, starts, lambda a, b: list(map(op, a, b)), (len(shape) - 1,))


@jax.custom_jvp
def sums(*arrays: Array) -> list[Array]:
    """The sums over the last axis of several arrays."""
    terms = jnp.broadcast_arrays(*arrays)
    *shape, count = terms[0].shape
    if count > 2 * BLOCK:
        padding = [(0, 0)] * len(shape) + [(0, -count % BLOCK)]
        terms = [jnp.pad(term, padding).reshape(*shape, -1, BLOCK) for term in terms]
        return sums(*reduce_together(terms, lax.add, 0))
    return reduce_together(terms, lax.add, 0)


@sums.defjvp
def _sums_jvp(arrays: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    return sums(*arrays), [tangent.sum(-1) for tangent in jnp.broadcast_arrays(*tangents)]


def extremes(*vectors: Array) -> list[Array]:
    """The least and the greatest entry of each vector, in that order. NaN gives -inf and inf."""
    signed = [jnp.where(jnp.isnan(x), jnp.inf, side) for x in vectors for side in (-x, x)]
    tops = reduce_together(signed, lambda a, b: lax.select(a > b, a, b), -np.inf)
    return [top if i % 2 else -top for i, top in enumerate(tops)]


def magnitude(vector: Array) -> Array:
    """The greatest absolute value; inf where there is a NaN, which `jnp.max` may drop."""
    low, high = extremes(vector)
    return jnp.maximum(-low, high)


@jax.custom_jvp
def best(table: Array) -> tuple[Array, Array]:
    """The greatest entry of each row, and the first place where it stands."""
    if table.shape[1] == 1:
        return table[:, 0], jnp.zeros(len(table), jnp.int32)

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(first, a[0], b[0]), lax.select(first, a[1], b[1])

    places = lax.broadcasted_iota(jnp.int32, table.shape, 1)
    start = np.array(-np.inf, table.dtype), np.int32(table.shape[1] - 1)
    return lax.reduce((table, places), start, better, (1,))


@best.defjvp
def _best_jvp(primals: Any, tangents: Any) -> Any:
    top, place = best(*primals)
    return (top, place), (pick(tangents[0], place), np.zeros(place.shape, jax.dtypes.float0))


def total(terms: Sequence[Array]) -> Array:
    """The sum of a few arrays, written out so that it fuses."""
    return functools.reduce(jnp.add, terms)
