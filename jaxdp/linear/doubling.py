"""Pointer doubling, for a deterministic chain."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.rounding import roundoff
from jaxdp.linear.system import LinearSystem
from jaxdp.xla.arrays import lookup
from jaxdp.xla.calculus import transpose

DOUBLINGS = 32  # 2^32 steps are more than there are states
# 1 - gamma is at least this many roundoffs, or the level would drown the rest in rounding.
LEAST_DELTA, LEAST_RELATIVE_DELTA = 4, 256


class Doubling:
    """Sums the rewards over 1, 2, 4, ... steps, by squaring the chain's map."""

    def cost(self, system: LinearSystem) -> int | None:
        chain = system.chain
        return None if chain.is_dense or chain.sole_successor() is None else 2 * DOUBLINGS

    def workspace(self, system: LinearSystem) -> int:
        return 6 * system.size * system.dtype.itemsize

    def solve(self, system: LinearSystem, b: Array) -> Array:
        least = LEAST_RELATIVE_DELTA if system.is_relative else LEAST_DELTA
        gamma = jnp.minimum(system.gamma, 1 - least * roundoff(b.dtype))
        own = jnp.where(system.moving, 1, system.scale)
        # Sherman and Morrison's formula puts the deflation back.
        share = system.deflation / (1 - gamma + system.deflation)

        def anchored(x: Array) -> Array:
            return jnp.broadcast_to(system.anchored(x), x.shape)

        def double(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            x, weight, ahead = state
            x = x.at[ahead].add(weight * x) if system.transposed else x + weight * lookup(x, ahead)
            return x, weight * lookup(weight, ahead), lookup(ahead, ahead)

        b = b - share * transpose(anchored, b)(b) if system.transposed else own * b
        start = b, jnp.where(system.moving, gamma, 0), system.chain.sole_successor()
        x = lax.fori_loop(0, DOUBLINGS, double, start)[0]
        return own * x if system.transposed else x - share * anchored(x)
