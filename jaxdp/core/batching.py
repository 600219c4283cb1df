"""`vmap` in chunks.

A CPU is fastest on a few members at a time: they stay in its cache, and a slow member holds up
only its own chunk. A GPU wants as many as it has memory for.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxdp.core.tree import nbytes

CPU_CHUNK_BYTES = 4 << 20
GPU_CHUNK_BYTES = 8 << 30
TINY_STATES = 100
# What one kernel can't hold. Users' step functions, which may hold anything, are checkpointed.
UNFUSABLE = ("scatter", "sort", "remat", "checkpoint")


def chunk_bytes() -> int:
    """The memory that one chunk may use."""
    return CPU_CHUNK_BYTES if jax.default_backend() == "cpu" else GPU_CHUNK_BYTES


def is_tiny(states: int) -> bool:
    """Whether a CPU would spend longer starting each operation on such a model than running it."""
    return states <= TINY_STATES and jax.default_backend() == "cpu" and jax.device_count() == 1


def in_chunks(
    function: Callable[..., Any], workspace: int, shares: bool = False, tiny: bool = False
) -> Any:
    """`function`, which `vmap` will apply to a chunk of members at a time. Not differentiable.

    A member needs `workspace` bytes beside its arguments. With `shares`, members gain from reading
    their common arguments together, so a chunk may grow as large as those are. A `tiny`
    function, which must be jitted, runs as one kernel on one member at a time if it can.
    """
    if tiny:
        return functools.partial(
            _member_by_member, function, in_chunks(function, workspace, shares)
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


def _member_by_member(function: Any, otherwise: Callable[..., Any], *args: Any) -> Any:
    """Ask XLA for what it does by itself with very small loops: to compile them whole.

    That halves the time for a batch of small models, and takes a third off their compilation.
    """
    if any(name.startswith(UNFUSABLE) for name in _primitives(function.trace(*args).jaxpr)):
        return otherwise(*args)

    def one_kernel(*args: Any) -> Any:
        return set_xla_metadata(function(*args), xla_cpu_small_call="true", inlineable="false")

    return jax.custom_batching.sequential_vmap(one_kernel)(*args)


def _primitives(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns"):
                yield from _primitives(inner)
