"""Compiling a small computation to one CPU kernel.

On a small model a CPU spends longer starting each operation than running it. XLA compiles very
small loops whole; this asks it to do so for a larger function. That halves the time for a batch of
small models and takes a third off their compilation. Results are the same either way.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

TINY_STATES = 64
LIBRARY_SIZE = 4096  # from this many elements, XLA hands a reduction to a library
PLAIN = frozenset(
    """
    abs add add_any and argmax bitcast_convert_type broadcast_in_dim concatenate cond
    convert_element_type custom_jvp_call custom_vmap_call div dynamic_slice eq exp gather ge gt
    integer_pow iota is_finite jit le log lt max min mul ne neg not optimization_barrier or pad
    platform_index pow reduce rem reshape scan select_n shift_right_arithmetic shift_right_logical
    sign slice squeeze stack stop_gradient sub transpose unstack while xla_metadata_value xor
    """.split()  # noqa: SIM905
)


def _has_one_cpu() -> bool:
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def is_tiny(states: int) -> bool:
    """Whether a model is small enough for one kernel, on a machine that has only a CPU."""
    return states <= TINY_STATES and _has_one_cpu()


def fits_one_kernel(function: Any, *args: Any) -> bool:
    """Whether a jitted function has only operations that XLA compiles without outside help."""
    return _has_one_cpu() and all(map(_is_plain, _equations(function.trace(*args).jaxpr)))


def one_kernel(function: Any, *args: Any) -> Any:
    """`function(*args)`, which under `vmap` runs on one member at a time."""

    @jax.jit
    def whole(*args: Any) -> Any:
        # XLA aborts on a kernel that ignores an argument, so the results look at each of them.
        leaves = jax.tree.leaves(args)
        never = sum((leaf.ravel()[0] > 0).astype(jnp.int32) for leaf in leaves) > len(leaves)
        return jax.tree.map(lambda x: jnp.where(never, jnp.zeros_like(x), x), function(*args))

    def call(*args: Any) -> Any:
        if jax.__version_info__ >= (0, 12):  # it finds such kernels by itself
            return function(*args)
        args = jax.lax.optimization_barrier(args)  # a constant would be copied in, and so ignored
        return set_xla_metadata(whole(*args), xla_cpu_small_call="true", inlineable="false")

    return jax.custom_batching.sequential_vmap(call)(*args)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner, "eqns"):
                yield from _equations(inner)


def _is_plain(equation: Any) -> bool:
    name, shapes = equation.primitive.name, [x.aval.shape for x in equation.invars]
    if name == "dot_general":
        (summed, _), (batch, _) = equation.params["dimension_numbers"]
        return not batch and min(map(len, shapes)) == len(summed)  # a matrix times a vector
    if name.startswith("reduce") and len(equation.outvars) == 1:
        return math.prod(shapes[0]) < LIBRARY_SIZE
    return name in PLAIN
