"""`vmap` in chunks.

A CPU is fastest on a few members at a time: they stay in its cache, and a slow member holds up
only its own chunk. A GPU wants as many as it has memory for.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdp.core.kernel import fits_one_kernel, one_kernel
from jaxdp.core.tree import nbytes

CPU_CHUNK_BYTES = 4 << 20
GPU_CHUNK_BYTES = 8 << 30


def chunk_bytes() -> int:
    """The memory that one chunk may use."""
    return CPU_CHUNK_BYTES if jax.default_backend() == "cpu" else GPU_CHUNK_BYTES


def in_chunks(
    function: Callable[..., Any], workspace: int, shares: bool = False, tiny: bool = False
) -> Any:
    """`function`, which `vmap` will apply to a chunk of members at a time. Not differentiable.

    A member needs `workspace` bytes beside its arguments. With `shares`, members gain from reading
    their common arguments together, so a chunk may grow as large as those are. A `tiny`
    function, which must be jitted, runs as one kernel on one member at a time if it can.
    """
    if tiny:
        otherwise = in_chunks(function, workspace, shares)
        return lambda *args: (
            one_kernel(function, *args) if fits_one_kernel(function, *args) else otherwise(*args)
        )
    chunked = jax.custom_batching.custom_vmap(function)

    @chunked.def_vmap
    def rule(members: int, batched: list[Any], *args: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(args)
        flags = jax.tree.leaves(batched)
        own = nbytes([leaf for leaf, flag in zip(leaves, flags, strict=True) if flag])
        room = max(chunk_bytes(), shares * (nbytes(leaves) - own))
        each = workspace + own // max(members, 1)
        count = -(-members // max(room // each, 1))
        size = -(-members // max(count, 1))
        together = jax.vmap(
            lambda *leaves: function(*jax.tree.unflatten(structure, leaves)),
            [0 if flag else None for flag in flags],
        )

        def chunk_by_chunk(*leaves: jax.Array) -> Any:
            def chunk(start: jax.Array) -> Any:
                pairs = zip(leaves, flags, strict=True)
                return together(
                    *(lax.dynamic_slice_in_dim(x, start, size) if own else x for x, own in pairs)
                )

            def join(parts: jax.Array) -> jax.Array:
                whole = parts.reshape(count * size, *parts.shape[2:])
                last, overlap = (count - 1) * size, count * size - members
                return (
                    jnp.concatenate([whole[:last], whole[last + overlap :]]) if overlap else whole
                )

            # The last chunk overlaps the one before it, so that one shape is compiled.
            return jax.tree.map(join, lax.map(chunk, jnp.arange(count) * size))

        whole_batch = chunk_by_chunk if count > 1 else together
        result = in_chunks(whole_batch, workspace * max(size, 1), shares)(*leaves)
        return result, jax.tree.map(lambda _: True, result)

    return chunked
