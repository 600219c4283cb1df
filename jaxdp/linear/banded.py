"""Elimination along a band: the chain is block tridiagonal, in blocks of the band's width."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.linear.elimination import Elimination, Inverse
from jaxdp.linear.green import green
from jaxdp.linear.system import LinearSystem
from jaxdp.model.band import Band
from jaxdp.model.folds import LOWEST
from jaxdp.model.wrappers import Redirected
from jaxdp.xla.arrays import lookup, matmul
from jaxdp.xla.calculus import transpose
from jaxdp.xla.control import varying
from jaxdp.xla.reductions import anywhere
from jaxdp.xla.thresholds import sequential_cost

WIDEST_FOR_STEPS = 64  # a wider band is that of a grid, across which iteration is quick
# Nanoseconds for each state: for a width of 1 XLA makes each loop a single kernel.
TRIDIAGONAL, BLOCK_OVERHEAD, SWEEP_OVERHEAD = 40, 250, 2


class Banded(Elimination):
    """Time and memory are linear in the number of states."""

    def cost(self, system: LinearSystem) -> int | None:
        band, successors = system.chain.banded(system.size), system.chain.width
        if band is None or system.chain.is_dense:
            return None
        n = band.width
        time = TRIDIAGONAL if n == 1 else BLOCK_OVERHEAD + n * n // 3 + 2 * n * successors
        return max(time // (SWEEP_OVERHEAD + successors), sequential_cost(system.size))

    def workspace(self, system: LinearSystem) -> int:
        return 10 * system.size * _band(system).width * system.dtype.itemsize

    def depth(self, system: LinearSystem) -> int:
        return system.size // _band(system).width

    def suits_steps(self, system: LinearSystem) -> bool:
        band = _band(system)
        return not band.is_guess and band.width <= WIDEST_FOR_STEPS

    def may_fail(self, system: LinearSystem) -> bool:
        return not _band(system).is_sure or isinstance(system.chain, Redirected)

    def invert(self, system: LinearSystem, stops: Array, delta: Array) -> Inverse:
        hubs, leak = _band(system).hubs, jnp.where(stops, 1, delta)
        system = system.compact()

        def ahead(x: Array) -> Array:
            return jnp.where(stops, 0, system.gamma * system.chain.expect(x)[:, 0])

        if hubs is None:
            solve = _along_band(system, ahead, stops, leak, jnp.zeros_like(stops))
        else:
            is_hub = jnp.zeros_like(stops).at[hubs].set(True)
            to_hubs = leak + ahead(is_hub.astype(leak.dtype))
            inner = _along_band(
                system, ahead, stops | is_hub, jnp.where(is_hub, 1, to_hubs), is_hub
            )
            solve = _with_hubs(lambda b: inner(jnp.where(is_hub, 0, b)), ahead, hubs, leak)
        return Inverse(solve, lambda b: transpose(solve, b)(b))


def _band(system: LinearSystem) -> Band:
    band = system.chain.banded(system.size)
    assert band is not None
    return band


def _along_band(
    system: LinearSystem, ahead: Callable[[Array], Array], stops: Array, leak: Array, is_hub: Array
) -> Callable[[Array], Array]:
    """The inverse without the moves to hubs. It gives NaN if another move leaves the band."""
    band, S = _band(system), system.size
    n, states = band.width, jnp.arange(S, dtype=jnp.int32)
    place = states if band.order is None else states.at[band.order].set(states)

    def in_blocks(x: Array, fill: float = 0) -> Array:
        x = x if band.order is None else lookup(x, band.order)
        x = jnp.pad(x, [(0, -S % n), (0, 0)], constant_values=fill)
        return x.reshape(-1, n, x.shape[1])

    # A row reaches three blocks, so its place among any three in a row identifies a state.
    colours = jax.nn.one_hot(jnp.where(is_hub, -1, place % (3 * n)), 3 * n, dtype=leak.dtype)
    rows = in_blocks(jnp.where(stops[:, None], 0, jax.vmap(ahead, 1, 1)(colours)))
    leak = jnp.where(_leaves_band(system, place // n, stops, is_hub), jnp.nan, leak)

    def moves_to(offset: int) -> Array:
        third = (jnp.arange(len(rows), dtype=jnp.int32)[:, None, None] + offset) % 3
        return lax.select_n(jnp.broadcast_to(third, (len(rows), n, n)), *jnp.split(rows, 3, 2))

    blocks = moves_to(-1), moves_to(0), moves_to(1), in_blocks(leak[:, None], 1)
    solve = _block_tridiagonal(*blocks)

    def in_own_order(b: Array) -> Array:
        x = solve(in_blocks(b[:, None])).ravel()[:S]
        return x if band.order is None else lookup(x, place)

    return in_own_order


def _leaves_band(system: LinearSystem, block: Array, stops: Array, is_hub: Array) -> Array:
    def terms(_: Array, there: Array) -> list[Array]:
        return [jnp.where(there < 0, LOWEST, x) for x in (there, -there)]

    last, negated_first = system.chain.fold(terms, jnp.where(is_hub, -1, block), "max")
    return anywhere(~stops & ((last[:, 0] > block + 1) | (negated_first[:, 0] > 1 - block)))


def _block_tridiagonal(
    back: Array, within: Array, onward: Array, leak: Array
) -> Callable[[Array], Array]:
    """Thomas's algorithm. Each block's moves `back` come round again, or leak on the way."""

    def eliminate(before: tuple[Array, Array], block: tuple[Array, ...]) -> tuple[tuple, Array]:
        (returning, lost), (back, within, onward, leak) = before, block
        leak += matmul(back, lost)
        visits = green(within + matmul(back, returning), leak[:, 0] + onward.sum(1))
        return (matmul(visits, onward), matmul(visits, leak)), visits

    start = varying((jnp.zeros_like(within[0]), jnp.zeros_like(leak[0])), (within, leak))
    _, visits = lax.scan(eliminate, start, (back, within, onward, leak))

    def forward(before: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
        visits, back, b = block
        return (matmul(visits, b + matmul(back, before)),) * 2

    def backward(after: Array, block: tuple[Array, ...]) -> tuple[Array, Array]:
        visits, onward, y = block
        return (y + matmul(visits, matmul(onward, after)),) * 2

    def solve(b: Array) -> Array:
        zero = varying(jnp.zeros_like(b[0]), visits)
        _, y = lax.scan(forward, zero, (visits, back, b))
        return lax.scan(backward, zero, (visits, onward, y), reverse=True)[1]

    return solve


def _with_hubs(
    before_hub: Callable[[Array], Array], ahead: Callable[[Array], Array], hubs: Array, leak: Array
) -> Callable[[Array], Array]:
    """The whole inverse, from the chain that is seen only when it is at a hub."""
    at_hub = jax.nn.one_hot(hubs, len(leak), dtype=leak.dtype)
    ends = jax.vmap(before_hub)(jnp.vstack([jax.vmap(ahead)(at_hub), leak]))
    first_hub, lost = ends[:-1] + at_hub, ends[-1]
    visits = green(jax.vmap(ahead)(first_hub)[:, hubs].T, (leak + ahead(lost))[hubs])

    def solve(b: Array) -> Array:
        x = before_hub(b)
        return x + matmul(first_hub.T, matmul(visits, (b + ahead(x))[hubs, None]))[:, 0]

    return solve
