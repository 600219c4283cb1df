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

MANY_COLUMNS = 32  # from here on a row is worth vectorising; a power of two
BLOCK = 64  # long sums go in blocks of this many terms, which keeps their rounding small


def contract(subscripts: str, *operands: Array) -> Array:
    """`einsum` in full precision.

    A GPU rounds float32 operands to ten bits unless it is asked not to. A CPU never does, and
    there the request selects a product that is several times slower.
    """
    product = functools.partial(jnp.einsum, subscripts)
    return lax.platform_dependent(
        *operands,
        cpu=functools.partial(product, precision=lax.Precision.DEFAULT),
        default=functools.partial(product, precision=lax.Precision.HIGHEST),
    )


def lookup(values: Array, index: Array) -> Array:
    """`values[index]`, without the cost of negative indices. Stray ones are clamped."""
    return values.at[index].get(mode="clip", wrap_negative_indices=False)


def stored(values: Array) -> Array:
    """The same values, which XLA will compute once, not again at every place that looks one up.

    Its CPU backend fuses through barriers, but not through a loop, even one that is never entered.
    """
    never = lax.optimization_barrier(jnp.bool_(False))
    return lax.while_loop(lambda _: never, jnp.negative, values)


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
    return reduce_together(ranks, lax.max, np.iinfo(ranks[0].dtype).min)


def extremes(*vectors: Array) -> list[Array]:
    """The least and the greatest entry of each vector. Unlike `jnp.max`, it never drops a NaN."""
    ranks = _greatest(*(side for x in vectors for side in (~_rank(x), _rank(x))))
    return [_unrank(rank if i % 2 else ~rank, vectors[0].dtype) for i, rank in enumerate(ranks)]


def magnitude(vector: Array) -> Array:
    """The greatest absolute value."""
    low, high = extremes(vector)
    return jnp.maximum(-low, high)


def any_of(*flags: Array) -> list[Array]:
    """Whether each array has a true entry, in one pass."""
    vectors = [x.ravel().astype(jnp.int32) for x in flags]
    return [count > 0 for count in _greatest(*vectors)]


def scrambled(count: int) -> Array:
    """Fixed numbers from 0 to 65535, in no pattern."""
    mixed = jnp.arange(1, count + 1, dtype=jnp.uint32) * jnp.uint32(2654435761)
    return (((mixed ^ (mixed >> 15)) * jnp.uint32(2246822519)) >> 16).astype(jnp.int32)


def first_true(table: Array) -> Array:
    """The first true place of each row, or the last place if there is none."""
    places = lax.broadcasted_iota(jnp.int32, table.shape, 1)
    last = table.shape[1] - 1
    # A second operand keeps the reduction fused; the barrier keeps XLA from dropping it.
    first, _ = lax.optimization_barrier(_greatest(-jnp.where(table, places, last), places))
    return -first


def best(table: Array, shuffle: Array | None = None) -> tuple[Array, Array]:
    """The greatest entry of each row, and its first place; or any, which `shuffle[row]` varies."""
    table, (rows, columns) = lax.stop_gradient(table), table.shape
    if columns == 1:
        return table[:, 0], jnp.zeros(rows, jnp.int32)
    if columns >= MANY_COLUMNS:
        rank = _rank(table)
        if shuffle is not None and table.dtype.itemsize == 8 and columns <= 4096:
            # Doubles can spare their last bits for the place, which saves a pass. It is then that
            # of an entry within 1e-12 of the greatest.
            low = (1 << (columns - 1).bit_length()) - 1
            top, packed = _greatest(rank, (rank & ~low) | jnp.arange(columns, dtype=rank.dtype))
            return _unrank(top, table.dtype), (packed & low).astype(jnp.int32)
        top, _ = lax.optimization_barrier(_greatest(rank, ~rank))
        return _unrank(top, table.dtype), first_true(rank == top[:, None])

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(first, a[0], b[0]), lax.select(first, a[1], b[1])

    shuffle = jnp.zeros(rows, jnp.int32) if shuffle is None else shuffle & (MANY_COLUMNS - 1)
    order = jnp.arange(columns, dtype=jnp.int32) ^ shuffle[:, None]
    start = np.array(-np.inf, table.dtype), np.int32(MANY_COLUMNS)
    top, first = lax.reduce((table, order), start, better, (1,))
    return top, jnp.minimum(first ^ shuffle, columns - 1)


def total(terms: Sequence[Array]) -> Array:
    """The sum of a few arrays, written out so that it fuses."""
    return functools.reduce(jnp.add, terms)
