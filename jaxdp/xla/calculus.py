"""Helpers for derivative rules."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxdp.xla.control import first_entry, varying


@jax.custom_jvp
def with_derivative_of(value: Array, expression: Array) -> Array:
    """`value`, with the derivatives of `expression`, which under `jit` is never computed."""
    return varying(value, expression)  # `vmap` needs a result batched whenever its tangent is


with_derivative_of.defjvp(lambda primals, tangents: (with_derivative_of(*primals), tangents[1]))


def transpose(linear: Callable[[Array], Array], like: Array) -> Callable[[Array], Array]:
    """The transpose of a linear map on arrays shaped as `like`."""
    pullback = jax.vjp(linear, jnp.zeros_like(like))[1]
    return lambda y: pullback(y)[0]


def is_moving(tangents: Any) -> bool:
    """Whether some tangent isn't known to be zero."""
    return not all(isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents))


def partial_jvp(function: Callable[[Any], Any], tree: Any, tangents: Any) -> Any:
    """`jax.jvp` along the tangents that aren't zero: one in R must not cost a pass over P."""
    leaves, structure = jax.tree.flatten(tree)
    directions = jax.tree.leaves(tangents)
    moving = [i for i, tangent in enumerate(directions) if is_moving(tangent)]

    def of_moving(*values: Array) -> Any:
        changed = dict(zip(moving, values, strict=True))
        return function(
            jax.tree.unflatten(structure, [changed.get(i, x) for i, x in enumerate(leaves)])
        )

    return jax.jvp(of_moving, [leaves[i] for i in moving], [directions[i] for i in moving])


@jax.custom_jvp
def nan_derivatives(values: Any, ok: Array) -> Any:
    """`values`, whose derivatives are NaN unless `ok`, or the caller has masked them out."""
    return varying(values, ok)


@nan_derivatives.defjvp
def _nan_derivatives_jvp(primals: Any, tangents: Any) -> Any:
    values, ok = primals

    def spoil(tangent: Array) -> Array:
        def solve(_: Any, x: Array) -> Array:
            return jnp.where(ok | (x == 0).all(), x, jnp.nan)

        # A linear solve is the one way to give JAX such a map together with its transpose.
        return lax.custom_linear_solve(lambda x: x, tangent, solve, solve)

    return nan_derivatives(values, ok), jax.tree.map(spoil, tangents[0])


def spoiled(tree: Any, ok: Array) -> Any:
    """NaN unless `ok`. It is added, because selecting it would turn derivatives into zeros."""
    return jax.tree.map(lambda x: x + jnp.where(ok, 0, jnp.nan).astype(x.dtype), tree)


def refuse_differentiation(tree: Any) -> list[Array]:
    """Something of each array, through which JAX refuses to differentiate.

    Before 0.12, JAX silently drops a custom rule from a second derivative through `scan`, and
    differentiates the function's body. `nextafter` has no derivative, so a body that uses this
    raises an error instead of giving a wrong number.
    """
    firsts = map(first_entry, jax.tree.leaves(tree))
    return [lax.nextafter(x, x) if x.dtype.kind == "f" else x for x in firsts]
