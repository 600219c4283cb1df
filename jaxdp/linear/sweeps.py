"""Plain sweeps of `x = G x + b`: they always converge, and fast if the chain mixes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.linear.system import LinearSystem
from jaxdp.xla.control import until_stable
from jaxdp.xla.thresholds import SMALL_STATES

BLOCK = 2  # sweeps between two looks at the residual
GRACE = 1.5  # one block may be this much slower than the rest


class Attempt(NamedTuple):
    """An approximate solution, the norm of its residual, and the products with G spent on it."""

    x: Array
    residual_norm: Array
    spent: Array


def block_of(system: LinearSystem) -> int:
    """The sweeps in a block. With few states, a look costs as much as a sweep."""
    return 2 * BLOCK if system.size <= SMALL_STATES else BLOCK


def sweeps(
    system: LinearSystem, b: Array, target: Array, budget: Array, slowest: Array
) -> tuple[Attempt, Array]:
    """Sweep for as long as each block leaves about `slowest` of the residual, or less.

    Also gives the iterate before the last, whose residual is the difference of the two.
    """

    count = block_of(system)

    def block(state: tuple[Attempt, Array, Array]) -> tuple[tuple[Attempt, Array, Array], Array]:
        (x, last_norm, spent), before, allowed = state
        for _ in range(count):  # the barrier keeps XLA from fusing one sweep into the next
            before, x = x, lax.optimization_barrier(b + system.sweep(x))
        norm, spent = system.norm(x - before), spent + count
        allowed = slowest * jnp.minimum(allowed, GRACE * last_norm)
        going = (norm > target) & (spent < budget) & (norm <= allowed)
        return (Attempt(x, norm, spent), before, allowed), going

    unknown = jnp.full((), jnp.inf, b.dtype)
    start = Attempt(b, unknown, jnp.int32(0)), b, unknown
    return until_stable(block, start, (target < jnp.inf) & (budget > 0))[:2]
