"""Loops and branches that stay cheap under `vmap`.

A vmapped `cond` runs both branches. Here the predicate is first reduced over the batch, so work
that no member needs is skipped, and members that don't need it keep their state.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

State = TypeVar("State")


@jax.custom_batching.custom_vmap
def batch_max(value: Array) -> Array:
    """The greatest of a value that isn't negative, among the members of all enclosing `vmap`s."""
    return value


@batch_max.def_vmap
def _batch_max_rule(size: int, batched: list[bool], value: Array) -> tuple[Array, bool]:
    return batch_max(value.max(0, initial=0) if batched[0] else value), False


def select(which: Array, a: State, b: State) -> State:
    """`a` where `which`, else `b`, for whole pytrees."""
    return jax.tree.map(lambda x, y: x if x is y else jnp.where(which, x, y), a, b)


def varying(state: State, like: Any) -> State:
    """`state`, marked as differing between members or devices wherever `like` does.

    `shard_map` demands this of a loop's start, and `vmap` then traces the loop only once.
    """
    firsts = [jnp.ravel(leaf)[0] == 0 for leaf in jax.tree.leaves(like) if jnp.size(leaf)]
    flag = functools.reduce(jnp.logical_or, firsts, jnp.bool_(False))
    return jax.tree.map(lambda x: jnp.where(flag, x, x), state)


def repeat(going: Callable[[State], Array], step: Callable[[State], State], state: State) -> State:
    """Apply `step` while `going`."""
    return lax.while_loop(going, step, varying(state, going(state)))


def when(needed: Array, step: Callable[[State], State], state: State) -> State:
    """Apply `step` if `needed`."""
    return lax.cond(
        batch_max(needed),
        lambda old: select(needed, step(old), old),
        lambda old: old,
        varying(state, needed),
    )


def until_stable(step: Callable[[State], tuple[State, Array]], state: State, go: Array) -> State:
    """If `go`, apply `step` until it says that nothing is left to do."""
    return repeat(lambda carry: carry[1], lambda carry: step(carry[0]), (state, go))[0]
