"""Products and lookups, in the forms that XLA runs fastest."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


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


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`. A product over one index is written out, so that a loop of them is one kernel."""
    return a * b if a.shape[1] == 1 else contract("ij,jk->ik", a, b)


def lookup(values: Array, index: Array) -> Array:
    """`values[index]`, without the cost of negative indices. Stray ones are clamped."""
    return values.at[index].get(mode="clip", wrap_negative_indices=False)


def pick(table: Array, actions: Array) -> Array:
    """`table[s, actions[s]]` for every s."""
    if table.shape[1] == 1:
        return table[:, 0]
    return jax.vmap(lookup)(table, actions)


def total(terms: Sequence[Array]) -> Array:
    """The sum of a few arrays, written out so that it fuses."""
    return functools.reduce(jnp.add, terms)


def rounded(product: Array) -> Array:
    """The same numbers, which a sum that follows can't take unrounded, in a fused multiply-add.

    XLA repeats cheap work in several kernels, and they must agree if its results are compared.
    """
    return lax.max(product, np.finfo(product.dtype).min)


def opaque_range(count: int) -> Array:
    """0, 1, 2, ..., which XLA won't compute on, slowly, as it compiles."""
    return lax.optimization_barrier(jnp.arange(count, dtype=jnp.int32))


def scrambled(count: int) -> Array:
    """Fixed numbers from 0 to 65535, in no pattern: a multiplicative hash, which needs no key."""
    mixed = jnp.arange(1, count + 1, dtype=jnp.uint32) * np.uint32(2654435761)
    return (((mixed ^ (mixed >> 15)) * np.uint32(2246822519)) >> 16).astype(jnp.int32)


def noise(like: Array) -> Array:
    """Fixed numbers from -1 to 1, in no pattern."""
    return scrambled(len(like)).astype(like.dtype) * 2.0**-15 - 1
