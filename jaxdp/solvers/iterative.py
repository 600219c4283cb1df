"""Iterative solvers of `x = G x + b`. Each takes a budget of products with G."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.arrays import scrambled, sums
from jaxdp.core.control import repeat
from jaxdp.solvers.system import System

BLOCK = 2  # sweeps between two looks at the residual
GRACE = 1.5


class Attempt(NamedTuple):
    """An approximate solution, the norm of its residual, and the products spent on it."""

    x: Array
    left: Array
    spent: Array


def sweeps(system: System, b: Array, target: Array, budget: Array, slowest: Array) -> Attempt:
    """Plain sweeps, for as long as each block leaves about `slowest` of the residual, or less."""

    def going(state: tuple[Attempt, Array]) -> Array:
        attempt, allowed = state
        return (attempt.left > target) & (attempt.spent < budget) & (attempt.left <= allowed)

    def block(state: tuple[Attempt, Array]) -> tuple[Attempt, Array]:
        (x, left, spent), allowed = state
        for _ in range(BLOCK):  # the barrier keeps XLA from fusing one sweep into the next
            before, x = x, lax.optimization_barrier(b + system.sweep(x))
        allowed = slowest * jnp.minimum(allowed, GRACE * left)
        return Attempt(x, system.norm(x - before), spent + BLOCK), allowed

    unknown = jnp.asarray(jnp.inf, b.dtype)
    return repeat(going, block, (Attempt(b, unknown, jnp.int32(0)), unknown))[0]


def bicgstab(system: System, b: Array, start: Attempt, target: Array, budget: Array) -> Attempt:
    """The best iterate of BiCGSTAB, which is `start` if it breaks down or does no better.

    JAX's own returns its last iterate, which is NaN on a cycle, and reports no residual.
    """

    def apply(x: Array) -> Array:
        return x - system.sweep(x)

    def ratio(a: Array, b: Array) -> Array:
        return jnp.where(b == 0, 0, a / b)

    r = b - apply(start.x)
    # A shadow with no zeros: the usual one, the first residual, breaks down on sparse rewards.
    shadow = r / start.left + (scrambled(len(b)).astype(b.dtype) / 65536 - 0.5) / 16

    def going(state: tuple[Attempt, Array, Array, Array, Array, Array]) -> Array:
        best, *_, size = state
        return (best.left > target) & (best.spent < budget) & (size < 1e4 * start.left)

    def step(state: tuple[Attempt, Array, Array, Array, Array, Array]) -> tuple:
        best, x, r, p, rho, _ = state
        v = apply(p)
        alpha = ratio(rho, sums(shadow * v)[0])
        s = r - alpha * v
        t = apply(s)
        ts, tt, shadow_s, shadow_t = sums(t * s, t * t, shadow * s, shadow * t)
        omega = ratio(ts, tt)
        x, r = x + alpha * p + omega * s, s - omega * t
        following = shadow_s - omega * shadow_t
        p = r + ratio(following, rho) * ratio(alpha, omega) * (p - omega * v)
        size = system.norm(r)
        better = size < best.left
        best = Attempt(
            jnp.where(better, x, best.x), jnp.where(better, size, best.left), best.spent + 2
        )
        return best, x, r, p, following, size

    return repeat(going, step, (start, start.x, r, r, sums(shadow * r)[0], start.left))[0]
