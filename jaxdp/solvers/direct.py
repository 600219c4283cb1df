"""Direct solvers of a policy's system, for where sweeps would be slow."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.arrays import lookup, stored
from jaxdp.core.batching import in_chunks
from jaxdp.core.calculus import transpose
from jaxdp.core.control import varying, when
from jaxdp.core.kernel import is_tiny
from jaxdp.core.rounding import roundoff
from jaxdp.solvers.system import System

MOST_STATES = 2048  # beyond this, a chain that isn't dense already is never made so
DOUBLINGS = 32


def direct_cost(system: System) -> int | None:
    """What a direct solve costs, in sweeps; None if there is none to be had."""
    S, chain = len(system.scale), system.chain
    if not chain.is_dense and chain.sole_successor() is not None:
        return 2 * DOUBLINGS
    if chain.is_dense:
        return 96 + S // 4
    return 96 + S * S // (16 * chain.width) if S <= MOST_STATES else None


def solve_directly(system: System, b: Array, needed: Array) -> Array:
    """The solution, to rounding, if it is `needed`. Not finite if the system is singular."""
    if not system.chain.is_dense and (following := system.chain.sole_successor()) is not None:
        return _doubling(system, following, b)
    if is_tiny(len(b)):
        return _factorising(system, b)

    def if_needed(system: System, b: Array, needed: Array) -> Array:
        return when(needed, lambda b: _factorising(system, b), b)

    return in_chunks(if_needed, 3 * len(b) ** 2 * b.dtype.itemsize)(system, b, needed)


def _factorising(system: System, b: Array) -> Array:
    S = len(b)
    P = system.chain.compact().as_matrix(S, b.dtype)
    if system.source is not None:
        P = P[system.source]
    own = jnp.eye(S, dtype=b.dtype)
    moves = own - system.gamma * P + system.pull * system.anchored(own)
    matrix = jnp.where(system.moving[:, None], moves, own / system.scale[:, None])
    matrix = matrix.T if system.transposed else matrix
    return _gauss_jordan(matrix, b) if is_tiny(S) else jnp.linalg.solve(matrix, b)


def _gauss_jordan(matrix: Array, b: Array) -> Array:
    """Elimination with pivoting. A call of LAPACK can't be part of one kernel, and costs more."""
    places = jnp.arange(len(b), dtype=jnp.int32)

    def eliminate(k: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        matrix, b, used, pivots = state
        column = lax.dynamic_index_in_dim(matrix, k, 1, keepdims=False)
        pivot = jnp.argmax(jnp.where(used, -1, abs(column))).astype(jnp.int32)
        inverse = 1 / lookup(column, pivot)
        row, end = (lax.dynamic_index_in_dim(x, pivot) * inverse for x in (matrix, b))
        column, row = stored(column), stored(row)  # so that the matrix is updated in place
        chosen = places == pivot
        matrix = jnp.where(chosen[:, None], row, matrix - column[:, None] * row)
        b = jnp.where(chosen, end, b - column * end)
        return matrix, b, used | chosen, jnp.where(places == k, pivot, pivots)

    state = varying((matrix, b, places < 0, places), (matrix, b))
    _, b, _, pivots = lax.fori_loop(jnp.int32(0), jnp.int32(len(b)), eliminate, state)
    return lookup(b, pivots)


def _doubling(system: System, following: Array, b: Array) -> Array:
    """Sum a deterministic chain's rewards over 1, 2, 4, ... steps, by squaring its map."""
    if system.source is not None:
        following = lookup(following, system.source)
    # Nearer to 1, the level that `pull` takes out would drown the rest in rounding.
    gamma = jnp.minimum(system.gamma, 1 - (256 if system.is_average else 4) * roundoff(b.dtype))
    own = jnp.where(system.moving, 1, system.scale)
    # Sherman and Morrison's formula puts the term in `pull` back.
    share = system.pull / (1 - gamma + system.pull)

    def double(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, weight, ahead = state
        x = x.at[ahead].add(weight * x) if system.transposed else x + weight * lookup(x, ahead)
        return x, weight * lookup(weight, ahead), lookup(ahead, ahead)

    b = (
        b - share * transpose(system.anchored, b)(b if system.anchor is not None else b.sum())
        if system.transposed
        else own * b
    )
    weight = jnp.where(system.moving, gamma, 0)
    x = lax.fori_loop(0, DOUBLINGS, double, (b, weight, following))[0]
    return own * x if system.transposed else x - share * system.anchored(x)
