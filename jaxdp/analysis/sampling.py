"""Drawing an index from a row of probabilities, given a uniform number in (0, 1].

No entry of probability 0 is ever drawn.
"""

from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.tree import Tree, static
from jaxdp.xla.arrays import contract
from jaxdp.xla.control import varying
from jaxdp.xla.scalar import get
from jaxdp.xla.thresholds import FEW_SUCCESSORS

ONE_BLOCK = 32  # a longer row is searched by blocks


class Distributions(Tree):
    """Rows that will be drawn from many times, as running shares. A draw is then a bisection."""

    running: Array
    width: int = static()

    @classmethod
    def of(cls, p: Array) -> Self:
        """From `[rows, width]`."""

        def add(state: tuple[Array, Array], column: Array) -> tuple[tuple[Array, Array], Array]:
            """Kahan's sum, or a long row would lose its small entries. One of 0 adds nothing."""
            total, owed = state[0], state[1] + jnp.maximum(column, 0)
            new = lax.optimization_barrier(
                jnp.where((column > 0) & (owed > 0), total + owed, total)
            )
            return (new, owed - (new - total)), new

        zeros = varying(jnp.zeros_like(p[:, 0]), p)
        (totals, _), running = lax.scan(add, (zeros, zeros), p.T)
        shares = jnp.where(running < totals[None], running / totals[None], 1)
        return cls(shares.T.ravel(), p.shape[1])

    def entry(self, row: Array, uniform: Array) -> Array:
        """The first entry of a row whose share reaches the number, counted through all rows."""
        entry, count = row * self.width, self.width
        while half := count // 2:
            is_beyond = get(self.running, entry + (half - 1)) < uniform.astype(self.running.dtype)
            entry, count = lax.select(is_beyond, entry + half, entry), count - half
        return entry


def draw(p: Array, uniform: Array) -> Array:
    """A place in a row that is used once."""
    if len(p) <= ONE_BLOCK:
        return _locate(p, uniform)[0]
    # First a block, then a place in it: a running sum over a long row takes thirty times as long.
    size = 1 << (len(p).bit_length() // 2)
    blocks = jnp.pad(p, (0, -len(p) % size)).reshape(-1, size)
    block, within = _locate(contract("bk,k->b", blocks, jnp.ones(size, p.dtype)), uniform)
    return block * size + draw(blocks[block], within)


def _locate(p: Array, uniform: Array) -> tuple[Array, Array]:
    """The entry in which a share of the total falls, and how far into the entry it does."""
    if len(p) <= FEW_SUCCESSORS:
        running = jnp.cumsum(p)
    else:
        running = contract("jk,k->j", jnp.tri(len(p), dtype=p.dtype), p)
    reached = jnp.where(p > 0, running, -1)
    goal = uniform.astype(p.dtype) * reached.max()
    index = jnp.argmax(reached >= goal).astype(jnp.int32)
    return index, jnp.clip(1 - (reached[index] - goal) / p[index], 0, 1)
