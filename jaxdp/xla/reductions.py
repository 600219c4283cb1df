"""Sums and maxima, in the forms that XLA runs fastest.

On a CPU, XLA writes the operand of a plain `sum` or `max` to memory first, but fuses a reduction
of several operands with whatever computes them: four to eight times faster for a sparse backup.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.xla.arrays import total

MANY_COLUMNS = 32  # from here on a row is worth vectorising; a power of two
MOST_PACKED = 4096  # columns whose place fits the last 12 bits of a double
LONG = 1 << 14  # from here on a sum is faster in blocks, which threads share
BLOCK = 64  # long sums go in blocks of this many terms, which keeps their rounding small


def reduce_together(arrays: Sequence[Array], op: Callable[..., Array], start: Any) -> list[Array]:
    """Reduce the last axis of several arrays in one fused pass."""
    shape = jnp.broadcast_shapes(*(array.shape for array in arrays))
    operands = [jnp.broadcast_to(array, shape) for array in arrays]
    starts = [np.array(start, array.dtype) for array in arrays]
    return lax.reduce(operands, starts, lambda a, b: list(map(op, a, b)), (len(shape) - 1,))


def fused_reduce(arrays: Sequence[Array], op: Callable[..., Array], start: Any) -> list[Array]:
    """The same, where a lone array gets company, which a barrier keeps XLA from dropping."""
    if len(arrays) > 1:
        return reduce_together(arrays, op, start)
    return lax.optimization_barrier(reduce_together([arrays[0], -arrays[0]], op, start))[:1]


@jax.custom_jvp
def sums(*arrays: Array) -> list[Array]:
    """The sums over the last axis of several arrays."""
    terms = jnp.broadcast_arrays(*arrays)
    # Before 0.12, JAX drops the rule below from a second derivative through `scan`, and its own
    # rule needs a tangent for every term. XLA folds this away.
    terms = [jnp.where(False, total(terms), term) for term in terms]
    *shape, count = terms[0].shape
    if count <= 2 * BLOCK or len(terms) == 1:  # XLA puts a lone sum in blocks by itself
        return reduce_together(terms, lax.add, 0)
    whole = count - count % BLOCK
    blocks = [x[..., :whole].reshape(*shape, -1, BLOCK) for x in terms]
    totals = sums(*reduce_together(blocks, lax.add, 0))
    if whole == count:
        return totals
    return list(map(jnp.add, totals, sums(*(x[..., whole:] for x in terms))))


@sums.defjvp
def _sums_jvp(arrays: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    return sums(*arrays), [tangent.sum(-1) for tangent in jnp.broadcast_arrays(*tangents)]


def _ordered(bits: Array) -> Array:
    """Between a float's bits and an integer of the same rank, either way. NaN ranks outermost."""
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & np.iinfo(bits.dtype).max)


def _rank(x: Array) -> Array:
    """Integers in the order of x. LLVM vectorises a maximum of integers, but not of floats."""
    return _ordered(lax.bitcast_convert_type(lax.stop_gradient(x), f"int{8 * x.dtype.itemsize}"))


def _unrank(rank: Array, dtype: Any) -> Array:
    return lax.bitcast_convert_type(_ordered(rank), dtype)


def _greatest(*ranks: Array) -> list[Array]:
    return fused_reduce(ranks, lax.max, np.iinfo(ranks[0].dtype).min)


def extremes(*vectors: Array) -> list[Array]:
    """The least and the greatest entry of each vector. Unlike `jnp.max`, it never drops a NaN."""
    ranks = _greatest(*(side for x in vectors for side in (~_rank(x), _rank(x))))
    return [_unrank(rank if i % 2 else ~rank, vectors[0].dtype) for i, rank in enumerate(ranks)]


def magnitudes(*vectors: Array) -> list[Array]:
    """The greatest absolute value of each vector."""
    ends = extremes(*vectors)
    return [jnp.maximum(-low, high) for low, high in zip(ends[::2], ends[1::2], strict=True)]


def magnitude(vector: Array) -> Array:
    """The greatest absolute value."""
    return magnitudes(vector)[0]


def any_of(*flags: Any) -> list[Array]:
    """Whether each array has a true entry, in one pass for those of one size."""
    found, sizes = dict(enumerate(flags)), {np.size(x) for x in flags if np.ndim(x)}
    for size in sizes:
        places = [i for i, x in enumerate(flags) if np.ndim(x) and x.size == size]
        counts = fused_reduce([flags[i].ravel().astype(jnp.int32) for i in places], lax.max, 0)
        found.update((i, count > 0) for i, count in zip(places, counts, strict=True))
    return list(found.values())


def anywhere(flags: Array) -> Array:
    """Whether an array has a true entry."""
    return any_of(flags)[0]


def rough_sums(*vectors: Array) -> list[Array]:
    """`sums`, for where the last digits don't matter: short ones compile to a single kernel."""
    if len(vectors[0]) > LONG:
        return sums(*vectors)
    return fused_reduce(vectors, lax.add, 0)


def _places(table: Array, dtype: Any = jnp.int32) -> Array:
    return lax.broadcasted_iota(dtype, table.shape, 1)


def first_true(
    table: Array, preferred: Array | None = None, otherwise: Array | None = None
) -> Array:
    """A true place in each row: the `preferred` one, or the first; or `otherwise`, or the last."""
    places, count = _places(table), table.shape[1]
    ranks = places if preferred is None else jnp.where(places == preferred[:, None], -1, places)
    first = -_greatest(-jnp.where(table, ranks, count))[0]
    first = first if preferred is None else jnp.where(first < 0, preferred, first)
    return jnp.where(first < count, first, count - 1 if otherwise is None else otherwise)


def best(table: Array, shuffle: Array | None = None) -> tuple[Array, Array]:
    """The greatest entry of each row, and its first place; or any, which `shuffle[row]` varies."""
    table, (rows, columns) = lax.stop_gradient(table), table.shape
    if columns == 1:
        return table[:, 0], jnp.zeros(rows, jnp.int32)
    if columns >= MANY_COLUMNS:
        rank = _rank(table)
        if shuffle is not None and table.dtype.itemsize == 8 and columns <= MOST_PACKED:
            # Doubles can spare their last bits for the place, which saves a pass. It is then that
            # of an entry within 1e-12 of the greatest.
            low = (1 << (columns - 1).bit_length()) - 1
            top, packed = _greatest(rank, (rank & ~low) | _places(table, rank.dtype))
            return _unrank(top, table.dtype), (packed & low).astype(jnp.int32)
        (top,) = _greatest(rank)
        return _unrank(top, table.dtype), first_true(rank == top[:, None])

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(first, a[0], b[0]), lax.select(first, a[1], b[1])

    shuffle = jnp.zeros(rows, jnp.int32) if shuffle is None else shuffle & (MANY_COLUMNS - 1)
    order = _places(table) ^ shuffle[:, None]
    start = np.array(-np.inf, table.dtype), np.int32(MANY_COLUMNS)
    top, first = lax.reduce((table, order), start, better, (1,))
    return top, jnp.minimum(first ^ shuffle, columns - 1)
