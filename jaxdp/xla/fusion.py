"""Several results from one kernel.

On a CPU, XLA makes a kernel for every value that is stored, however small, and repeats in each
whatever they have in common. Every kernel takes some milliseconds to compile.
"""

from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax

Values = TypeVar("Values")


def together(tree: Values, done: Any = ()) -> Values:
    """The same tree, with all its scalars computed by one kernel, except those in `done`."""
    leaves, structure = jax.tree.flatten(tree)
    skipped = set(map(id, jax.tree.leaves(done)))
    traced = [x for x in leaves if isinstance(x, jax.core.Tracer) and x.ndim == 0]
    # A reduction takes floats of one precision.
    widest = max((x.dtype for x in traced if x.dtype.kind == "f"), default=None)
    scalars: dict[int, Any] = {
        id(x): x
        for x in traced
        if id(x) not in skipped and (x.dtype.kind != "f" or x.dtype == widest)
    }
    if len(scalars) < 2:
        return tree
    fused = dict(zip(scalars, _multi_output(list(scalars.values())), strict=True))
    return jax.tree.unflatten(structure, [fused.get(id(x), x) for x in leaves])


def _multi_output(scalars: list[Array]) -> list[Array]:
    """Only a reduction may have several results, so each is summed with a zero."""

    def add(a: Array, b: Array) -> Array:
        return lax.bitwise_or(a, b) if a.dtype == bool else lax.add(a, b)

    zeros = [np.zeros((), x.dtype) for x in scalars]
    pairs = [
        lax.pad(lax.reshape(x, (1,)), zero, [(0, 1, 0)])
        for x, zero in zip(scalars, zeros, strict=True)
    ]
    return lax.reduce(pairs, zeros, lambda a, b: list(map(add, a, b)), (0,))
