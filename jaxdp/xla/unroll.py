"""Running a function of short vectors on their entries, one by one.

Under `vmap`, XLA stores each vector of which several entries are read. With every entry a value of
its own, the whole function becomes one kernel along the batch, which is four to six times faster.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxdp.xla.arrays import lookup
from jaxdp.xla.thresholds import FEW_SUCCESSORS

BY_ENTRY = frozenset(
    "abs add and clamp convert_element_type div eq exp expm1 ge gt integer_pow is_finite le log "  # noqa: SIM905
    "log1p lt max min mul ne neg not optimization_barrier or select_n sqrt square sub "
    "stop_gradient".split()
)


def unrolled(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, without its custom derivatives. What isn't known here runs as it is."""
    program, result = jax.make_jaxpr(function, return_shape=True)(*args)
    leaves = map(_whole, _run(program, jax.tree.leaves(args)))
    return jax.tree.unflatten(jax.tree.structure(result), leaves)


def _is_short(value: Any) -> bool:
    return len(value.shape) == 1 and 0 < value.shape[0] <= FEW_SUCCESSORS


def _entries(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return list(jnp.unstack(value)) if np.ndim(value) else [value]


def _whole(value: Any) -> Any:
    # Fused into the stack, each entry would be computed alone, and without vector instructions.
    return jnp.stack(lax.optimization_barrier(list(value))) if isinstance(value, list) else value


def _run(program: Any, args: list[Any]) -> list[Any]:
    jaxpr = program.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *args], strict=True))

    def read(name: Any) -> Any:
        return name.val if isinstance(name, Literal) else known[name]

    for step in jaxpr.eqns:
        known.update(zip(step.outvars, _apply(step, list(map(read, step.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _apply(step: Any, args: list[Any]) -> list[Any]:
    """One operation. A short vector may be a list of its entries."""
    name, options, first = step.primitive.name, step.params, step.outvars[0].aval
    inputs = [x.aval for x in step.invars]

    def bound(*args: Any) -> list[Any]:
        result = step.primitive.bind(*args, **options)
        return list(result) if step.primitive.multiple_results else [result]

    if name in ("jit", "custom_jvp_call"):
        return _run(options["jaxpr" if name == "jit" else "call_jaxpr"], args)
    if (
        name in BY_ENTRY
        and all(x.aval.shape == first.shape for x in step.outvars)
        and _is_short(first)
    ):
        columns = [x * (first.size // len(x)) for x in map(_entries, args)]
        return list(
            map(list, zip(*(bound(*row) for row in zip(*columns, strict=True)), strict=True))
        )
    if name == "iota" and _is_short(first):
        return [list(np.arange(first.size, dtype=first.dtype))]
    if name == "broadcast_in_dim" and _is_short(first):
        return [_entries(args[0]) * (first.size // inputs[0].size)]
    if name == "broadcast_in_dim" and _is_short(inputs[0]) and first.shape == (inputs[0].size, 1):
        return [_Column(_entries(args[0]))]
    if name == "gather" and isinstance(args[1], _Column) and inputs[0].ndim == first.ndim == 1:
        return [[lookup(_whole(args[0]), index) for index in args[1]]]
    if inputs and all(map(_is_short, inputs)):
        entries = [entry for x in args for entry in _entries(x)]
        match name:
            case "concatenate":
                return [entries]
            case "rev":
                return [entries[::-1]]
            case "squeeze" | "unstack":
                return entries
            case "slice" if options["strides"] is None:
                return [entries[options["start_indices"][0] : options["limit_indices"][0]]]
    return bound(
        *(
            _whole(x).reshape(y.shape) if isinstance(x, list) else x
            for x, y in zip(args, inputs, strict=True)
        )
    )


class _Column(list):
    """The entries of an array `[K, 1]`: the indices of a gather."""
