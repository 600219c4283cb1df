"""Loops and branches that compile quickly, and stay cheap under `vmap`. None is differentiable."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jaxdp.xla.fusion import together

State = TypeVar("State")


@jax.custom_batching.custom_vmap
def batch_max(value: Array) -> Array:
    """The greatest of a value that isn't negative, among the members of all enclosing `vmap`s."""
    return value


@batch_max.def_vmap
def _batch_max_rule(size: int, batched: list[bool], value: Array) -> tuple[Array, bool]:
    return batch_max(value.max(0, initial=0) if batched[0] else value), False


@jax.custom_batching.custom_vmap
def batch_mean(value: Array) -> Array:
    """The mean of a value among the members of all enclosing `vmap`s."""
    return value


@batch_mean.def_vmap
def _batch_mean_rule(size: int, batched: list[bool], value: Array) -> tuple[Array, bool]:
    return batch_mean(value.mean(0) if batched[0] else value), False


@jax.custom_batching.custom_vmap
def true_unless_batched(flag: Array) -> Array:
    """`flag`, where `batch_max(flag)` is known to hold. Without `vmap` it is then a constant."""
    return flag | True  # which XLA folds, and `shard_map` still sees as varying


@true_unless_batched.def_vmap
def _true_unless_batched_rule(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return (flag if batched[0] else true_unless_batched(flag)), batched[0]


def select(which: Array, a: State, b: State) -> State:
    """`a` where `which`, else `b`, for whole pytrees."""

    def choose(x: Array, y: Array) -> Array:
        if x is y:
            return x
        kind, other = jax.typeof(x), jax.typeof(y)
        alike = (kind.shape, kind.dtype) == (other.shape, other.dtype)
        return lax.select(which, x, y) if alike else jnp.where(which, x, y)  # quicker to trace

    return jax.tree.map(choose, a, b)


def varying(state: State, like: Any) -> State:
    """`state`, marked as differing between members or devices wherever `like` does.

    `shard_map` demands this of a loop's start, and `vmap` then traces the loop only once.
    """
    leaves = [leaf for leaf in jax.tree.leaves(like) if np.size(leaf)]
    if not leaves:
        return state
    flags = [lax.convert_element_type(first_entry(leaf), bool) for leaf in leaves]
    flag = functools.reduce(lax.bitwise_or, flags)
    return jax.tree.map(lambda x: lax.select(flag, x, x), state)


def first_entry(array: Array) -> Array:
    """`array.ravel()[0]`, which is slower to trace."""
    rank = np.ndim(array)
    return lax.reshape(lax.slice(array, [0] * rank, [1] * rank), ()) if rank else array


def repeat(going: Callable[[State], Array], step: Callable[[State], State], state: State) -> State:
    """Apply `step` while `going`."""

    def step_and_look(state: State) -> tuple[State, Array]:
        state = step(state)
        return state, going(state)

    return until_stable(step_and_look, state, going(state))


def when(needed: Array, step: Callable[[State], State], state: State) -> State:
    """Apply `step` if `needed`. Unlike `cond` under `vmap`, it skips work that no member needs."""

    def stepped(old: State) -> State:
        return together(select(true_unless_batched(needed), step(old), old), old)

    return lax.cond(batch_max(needed), stepped, lambda old: old, varying(state, needed))


def changed_when(needed: Array, step: Callable[[State], State], state: State) -> State:
    """`when`, for a state of which the step leaves large parts alone: a branch would copy them."""
    leaves, structure = jax.tree.flatten(state)
    changed: list[int] = []

    def changes() -> list[Array]:
        new = jax.tree.leaves(step(state))
        changed.extend(i for i, x in enumerate(new) if x is not leaves[i])
        return [new[i] for i in changed]

    program = jax.make_jaxpr(changes)()
    new = when(needed, lambda _: jaxpr_as_fun(program)(), [leaves[i] for i in changed])
    for i, x in zip(changed, new, strict=True):
        leaves[i] = x
    return jax.tree.unflatten(structure, leaves)


def until_stable(step: Callable[[State], tuple[State, Array]], state: State, go: Array) -> State:
    """If `go`, apply `step` until it says that nothing is left to do."""

    def body(old: tuple[State, Array]) -> tuple[State, Array]:
        return together(select(true_unless_batched(old[1]), step(old[0]), old), old)

    return lax.while_loop(lambda carry: batch_max(carry[1]), body, varying((state, go), go))[0]


def placeholder(function: Callable[..., State], *args: Any, **kwargs: Any) -> State:
    """Zeros in the form of a jitted function's result, for a loop's start. It is traced once."""
    shapes = jax.eval_shape(function, *args, **kwargs)
    return jax.tree.map(lambda x: lax.full(x.shape, 0, x.dtype), shapes)
