"""Van der Vorst's BiCGSTAB for `x = G x + b`.

JAX's own returns its last iterate, which is NaN on a cycle, and reports no residual.
"""

import jax.numpy as jnp
from jax import Array

from jaxdp.linear.sweeps import Attempt
from jaxdp.linear.system import LinearSystem
from jaxdp.xla.arrays import noise
from jaxdp.xla.control import select, until_stable
from jaxdp.xla.fusion import together
from jaxdp.xla.reductions import rough_sums

BREAKDOWN = 1e4  # a residual that has grown this much has lost the digits to come back
SHADOW_NOISE = 1 / 32  # beside the first residual, which alone breaks down on sparse rewards


def bicgstab(
    system: LinearSystem, start: Attempt, before: Array, target: Array, budget: Array
) -> Attempt:
    """The best iterate, which is `start` if the method breaks down or does no better.

    `start` is one sweep from `before`.
    """

    def apply(x: Array) -> Array:
        return x - system.sweep(x)

    def ratio(a: Array, b: Array) -> Array:
        return jnp.where(b == 0, 0, a / b)

    r = start.x - before
    shadow = r / start.residual_norm + SHADOW_NOISE * noise(r)

    def step(state: tuple[Attempt, Array, Array, Array]) -> tuple[tuple, Array]:
        best, x, r, p = state
        v = apply(p)
        rho, shadow_v = rough_sums(shadow * r, shadow * v)
        alpha = ratio(rho, shadow_v)
        s = r - alpha * v
        t = apply(s)
        ts, tt, shadow_s, shadow_t = rough_sums(t * s, t * t, shadow * s, shadow * t)
        omega = ratio(ts, tt)
        omega, beta = together((omega, ratio(shadow_s - omega * shadow_t, shadow_v * omega)))
        x, r = x + alpha * p + omega * s, s - omega * t
        p = r + beta * (p - omega * v)

        norm = system.norm(r)
        best = select(norm < best.residual_norm, Attempt(x, norm, best.spent), best)
        best = best._replace(spent=best.spent + 2)
        unfinished = (best.residual_norm > target) & (best.spent < budget)
        return (best, x, r, p), unfinished & (norm < BREAKDOWN * start.residual_norm)

    return until_stable(step, (start, before, r, r), budget > 0)[0]
