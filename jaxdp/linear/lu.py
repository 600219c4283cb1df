"""Gaussian elimination on the full matrix."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.linear.system import LinearSystem

MOST_STATES = 2048  # beyond this, a chain that isn't dense already is never made so
OVERHEAD = 96  # of building the matrix and calling the library, in sweeps
DENSE_SPEED = 4  # a factorisation takes as long as S over this many dense sweeps
SPARSE_SPEED = 16  # or as S^2 over this many sweeps with one successor


class LU:
    """LU with partial pivoting, by LAPACK or cuSOLVER."""

    def cost(self, system: LinearSystem) -> int | None:
        S, chain = system.size, system.chain
        if chain.is_dense:
            return OVERHEAD + S // DENSE_SPEED
        return OVERHEAD + S * S // (SPARSE_SPEED * chain.width) if S <= MOST_STATES else None

    def workspace(self, system: LinearSystem) -> int:
        return 3 * system.size**2 * system.dtype.itemsize

    def solve(self, system: LinearSystem, b: Array) -> Array:
        P, identity = (
            system.chain.compact().as_matrix(len(b), b.dtype),
            jnp.eye(len(b), dtype=b.dtype),
        )
        moves = identity - system.gamma * P + system.deflation * system.anchored(identity)
        matrix = jnp.where(system.moving[:, None], moves, identity / system.scale[:, None])
        matrix = matrix.T if system.transposed else matrix
        # As a last column, b is pivoted and eliminated too, which compiles in half the time.
        factors = lax.linalg.lu(jnp.column_stack([matrix, b]))[0]
        return lax.linalg.triangular_solve(factors[:, :-1], factors[:, -1:], left_side=True)[:, 0]
