"""Pointer doubling, for a deterministic chain."""

import functools

import jax.numpy as jnp
from jax import Array

from jaxdp.linear.elimination import Elimination, Inverse
from jaxdp.linear.system import LinearSystem
from jaxdp.xla.arrays import lookup
from jaxdp.xla.control import until_stable, varying
from jaxdp.xla.reductions import anywhere

DOUBLINGS = 64  # 2^64 steps outlast any discount


class Doubling(Elimination):
    """Sums the rewards over 1, 2, 4, ... steps, by squaring the chain's map."""

    def cost(self, system: LinearSystem) -> int | None:
        chain = system.chain
        return None if chain.is_dense or chain.sole_successor() is None else DOUBLINGS

    def workspace(self, system: LinearSystem) -> int:
        return 8 * system.size * system.dtype.itemsize

    def depth(self, system: LinearSystem) -> int:
        return DOUBLINGS

    def invert(self, system: LinearSystem, stops: Array, delta: Array) -> Inverse:
        def solve(b: Array, transposed: bool) -> Array:
            def double(state: tuple[Array, ...]) -> tuple[tuple[Array, ...], Array]:
                x, weight, leak, ahead, count = state
                x = x.at[ahead].add(weight * x) if transposed else x + weight * lookup(x, ahead)
                leak += weight * lookup(leak, ahead)
                # Squaring a weight near 1 would double its rounding error each time.
                weight = jnp.where(leak < 0.5, 1 - leak, weight * lookup(weight, ahead))
                is_unfinished = anywhere(weight > 0) & (count < DOUBLINGS)
                return (x, weight, leak, lookup(ahead, ahead), count + 1), is_unfinished

            weight, leak = jnp.where(stops, 0, system.gamma), jnp.where(stops, 1, delta)
            start: tuple = b, weight, leak, system.chain.sole_successor(), jnp.int32(0)
            x, weight, *_ = until_stable(double, varying(start, start), jnp.bool_(True))
            return jnp.where(weight > 0, jnp.nan, x)

        return Inverse(*(functools.partial(solve, transposed=flag) for flag in (False, True)))
