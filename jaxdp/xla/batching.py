"""`vmap`, a part of the batch at a time. Chunks are not differentiable.

A CPU is fastest on a few members at a time: they stay in its cache, and a slow member holds up
only its own chunk. A GPU wants as many as it has memory for.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jaxdp.xla.control import varying, when
from jaxdp.xla.reductions import anywhere
from jaxdp.xla.scalar import get, put
from jaxdp.xla.thresholds import chunk_bytes, on_cpu

State = TypeVar("State")
Flat = Callable[..., list[Array]]


def for_members(function: Callable[..., Any], batch_axes: int) -> Callable[..., Any]:
    """A function of one model's arrays, mapped over this many leading axes."""
    return for_members(jax.vmap(function), batch_axes - 1) if batch_axes else function


def in_chunks(function: Callable[..., Any], workspace: int, rereads: bool = False) -> Any:
    """`function`, which `vmap` will apply to a chunk of members at a time.

    A member needs `workspace` bytes beside its arguments. If the function `rereads` those, a
    member's own count too; and a chunk may grow as large as the common ones, to share each read.
    """

    def call(*args: Any) -> Any:
        flat, structure = _traced(function, args)
        return jax.tree.unflatten(
            structure, _chunked(flat, workspace, rereads)(*jax.tree.leaves(args))
        )

    return call


def _traced(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Flat, Any]:
    """The function on leaves, and its result's structure. `vmap` would otherwise trace it anew."""
    program, result = jax.make_jaxpr(function, return_shape=True)(*args)
    return jaxpr_as_fun(program), jax.tree.structure(result)


def _chunked(function: Flat, workspace: int, rereads: bool) -> Flat:
    chunked = jax.custom_batching.custom_vmap(function)

    @chunked.def_vmap
    def rule(members: int, batched: list[bool], *args: Array) -> tuple[list[Array], list[bool]]:
        sizes = [x.size * x.dtype.itemsize for x in map(jax.typeof, args)]
        own = sum(size for size, is_own in zip(sizes, batched, strict=True) if is_own)
        room = max(chunk_bytes(), rereads * (sum(sizes) - own))
        each = max(workspace + rereads * own // max(members, 1), 1)
        count = -(-members // max(room // each, 1))
        size = -(-members // max(count, 1))
        at_once = jax.vmap(function, [0 if is_own else None for is_own in batched])

        def chunk_by_chunk(*args: Array) -> list[Array]:
            def chunk(start: Array) -> list[Array]:
                def part(x: Array) -> Array:
                    return lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)

                return at_once(
                    *(part(x) if is_own else x for x, is_own in zip(args, batched, strict=True))
                )

            def join(parts: Array) -> Array:
                whole = parts.reshape(count * size, *parts.shape[2:])
                last, overlap = (count - 1) * size, count * size - members
                return (
                    jnp.concatenate([whole[:last], whole[last + overlap :]]) if overlap else whole
                )

            # The last chunk overlaps the one before it, so that one shape is compiled.
            return list(map(join, lax.map(chunk, np.arange(count, dtype=np.int32) * size)))

        whole_batch = chunk_by_chunk if count > 1 else at_once
        result = _chunked(whole_batch, workspace * max(size, 1), rereads)(*args)
        return result, [True] * len(result)

    return chunked


def when_seldom(
    needed: Array, step: Callable[..., State], state: State, *args: Any, workspace: int
) -> State:
    """`step(state, *args)` if `needed`. Under `vmap`, a CPU visits only those that need it."""
    state = varying(state, (needed, args))
    flat, structure = _traced(step, (state, *args))

    def if_needed(needed: Array, state: list[Array], args: list[Array]) -> list[Array]:
        return when(needed, lambda old: flat(*old, *args), state)

    selective = jax.custom_batching.custom_vmap(if_needed)

    @selective.def_vmap
    def rule(members: int, batched: list[Any], *inputs: Any) -> tuple[list[Array], list[bool]]:
        def each_own(x: Array, is_own: bool) -> Array:
            return x if is_own else lax.broadcast(x, [members])

        def visit(carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            waiting, states = carry
            i = lax.argmax(waiting, 0, np.int32)

            def own(x: Array, is_own: bool = True) -> Array:
                return get(x, i) if is_own else x

            new = flat(*map(own, states), *map(own, inputs[2], batched[2]))
            states = [put(x, i, value) for x, value in zip(states, new, strict=True)]
            return put(waiting, i, jnp.bool_(False)), states

        def visit_all(states: list[Array]) -> list[Array]:
            return lax.while_loop(lambda carry: anywhere(carry[0]), visit, (waiting, states))[1]

        waiting, states = jax.tree.map(each_own, inputs[:2], tuple(batched[:2]))
        # Without the branch, XLA would hoist work out of the loop, and do it even when not entered.
        return when(anywhere(waiting), visit_all, states) if members else states, [True] * len(
            states
        )

    function = selective if on_cpu() else in_chunks(if_needed, workspace)
    return jax.tree.unflatten(
        structure, function(needed, jax.tree.leaves(state), jax.tree.leaves(args))
    )
