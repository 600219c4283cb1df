"""Reading and writing one entry at a time.

On a CPU, XLA compiles a loop to one native kernel if a turn of it, inner loops included, touches
less than a kilobyte. Each carried or constant value counts. A larger loop is 15 times slower.
JAX 0.12 also needs the turn to have at most eight kernels, or each to wait for the one before.
"""

from jax import Array, lax


def get(array: Array, index: Array) -> Array:
    """`array[index]`"""
    return lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)


def put(array: Array, index: Array, value: Array) -> Array:
    """`array.at[index].set(value)`, which a loop does in place."""
    return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)
