"""A gain per unit of time, from two solutions of a chain whose steps all take the same time.

If the gain takes `durations[s]` from step s, it is the gain of b over that of the durations.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.linear.choice import solve_approximately
from jaxdp.linear.solver import Correction, Experience, Request
from jaxdp.linear.system import LinearSystem


def per_time(system: LinearSystem, x: Array, for_durations: Array) -> Array:
    """The solution with durations, from the system's solutions for b and for the durations."""
    time = system.anchored(for_durations)
    gain = jnp.where(time > 0, system.anchored(x) / jnp.where(time > 0, time, 1), 0)
    # At the anchors the first two terms cancel, but for rounding that would drown the gain.
    rest = jnp.where(system.is_anchor & (time > 0), 0, x - gain * for_durations)
    return rest + gain / system.deflation


def solve_per_time(
    system: LinearSystem, b: Array, durations: Array, request: Request, experience: Experience
) -> Correction:
    """`solve_approximately`, for a relative system whose steps take these times."""
    size, longest = system.norm(b), system.norm(durations)
    share = jnp.where(size > 0, request.target / size, jnp.inf) / 2

    def solve(b: Array, size: Array) -> Correction:
        return solve_approximately(system, b, request._replace(target=share * size), experience)

    both = jax.vmap(solve)(jnp.stack([b, durations]), jnp.stack([size, longest]))
    x = jnp.where(size > 0, per_time(system, *both.x), 0)
    # Each has left a share of its right side.
    left = jnp.where(size > 0, both.residual_norm[0] + both.residual_norm[1] * (size / longest), 0)
    learnt = jax.tree.map(lambda x: x.max(0), both.experience)
    return Correction(x, left, both.may_overshoot.any(), learnt)
