"""Direct solvers for the full matrix."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.linear.elimination import Elimination, Inverse
from jaxdp.linear.green import green
from jaxdp.linear.solver import DirectSolver
from jaxdp.linear.system import LinearSystem
from jaxdp.xla.arrays import contract

# Beyond these numbers of states, a chain that isn't dense already is never made so.
MOST_FOR_LU, MOST_FOR_ELIMINATION = 2048, 4096
OVERHEAD = 96  # of building the matrix and calling the library, in sweeps
DENSE_SPEED = 4  # LU takes as long as S over this many dense sweeps
SPARSE_SPEED = 16  # or as S^2 over this many sweeps with one successor
WITHOUT_LAPACK = 6  # elimination takes this many times as long as LU


class LU(DirectSolver):
    """LU with partial pivoting, by LAPACK or cuSOLVER. It subtracts, so it serves only steps."""

    def cost(self, system: LinearSystem) -> int | None:
        return _cost_of_lu(system, MOST_FOR_LU)

    def workspace(self, system: LinearSystem) -> int:
        return 3 * system.size**2 * system.dtype.itemsize

    def solve(self, system: LinearSystem, b: Array) -> Array:
        identity = jnp.eye(len(b), dtype=b.dtype)
        moves = (
            identity - _matrix(system) + system.column.reshape(-1, 1) * system.anchored(identity)
        )
        matrix = jnp.where(system.moving[:, None], moves, identity / system.scale[:, None])
        matrix = matrix.T if system.transposed else matrix
        # As a last column, b is pivoted and eliminated too, which compiles in half the time.
        factors = lax.linalg.lu(jnp.column_stack([matrix, b]))[0]
        return lax.linalg.triangular_solve(factors[:, :-1], factors[:, -1:], left_side=True)[:, 0]


class DenseElimination(Elimination):
    """The whole inverse at once."""

    def cost(self, system: LinearSystem) -> int | None:
        cost = _cost_of_lu(system, MOST_FOR_ELIMINATION)
        return cost and WITHOUT_LAPACK * cost

    def workspace(self, system: LinearSystem) -> int:
        return 4 * system.size**2 * system.dtype.itemsize

    def suits_steps(self, system: LinearSystem) -> bool:
        return False

    def depth(self, system: LinearSystem) -> int:
        return system.size

    def invert(self, system: LinearSystem, stops: Array, delta: Array) -> Inverse:
        visits = green(jnp.where(stops[:, None], 0, _matrix(system)), jnp.where(stops, 1, delta))
        return Inverse(
            lambda b: contract("st,t->s", visits, b), lambda b: contract("s,st->t", b, visits)
        )


def _cost_of_lu(system: LinearSystem, most_states: int) -> int | None:
    S, chain = system.size, system.chain
    if chain.is_dense:
        return OVERHEAD + S // DENSE_SPEED
    return OVERHEAD + S * S // (SPARSE_SPEED * chain.width) if S <= most_states else None


def _matrix(system: LinearSystem) -> Array:
    chain = system.chain.compact().as_matrix(system.size, system.dtype)
    return system.gamma.reshape(-1, 1) * chain
