"""The inverse of I - gamma P, by elimination without subtraction.

A row is held as its moves to other states and its leak, which is what the row lacks of 1. The
pivot is their sum, and eliminating a state only adds to both, so no digit is lost however slowly
the chain mixes (Grassmann, Taksar and Heyman; Alfa, Xue and Ye). It needs no pivoting.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.xla.arrays import matmul
from jaxdp.xla.control import varying

ONE_BY_ONE, PANEL = 128, 64  # more states than the first are eliminated the second at a time


def green(moves: Array, leak: Array) -> Array:
    """The expected visits from each state to each. The diagonal of `moves` is ignored."""
    states = len(leak)
    if states == 1:
        return 1 / leak[:, None]
    size = 1 if states <= ONE_BY_ONE else PANEL
    padding = -states % size
    table = jnp.column_stack(
        [jnp.pad(moves, (0, padding)), jnp.pad(leak, (0, padding), constant_values=1)]
    )
    places = jnp.arange(table.shape[1], dtype=jnp.int32)

    def eliminate(table: Array, first: Array) -> tuple[Array, None]:
        """Gauss and Jordan's step: reroute all flow through the states from `first` on."""
        rows, columns = (lax.dynamic_slice_in_dim(table, first, size, axis) for axis in (0, 1))
        onward = jnp.where(places[None] >= first + size, rows, 0).sum(1)
        visits = green(lax.dynamic_slice_in_dim(rows, first, size, 1), onward)

        is_pivot = (places >= first) & (places < first + size)
        identity = (places[None] == first + places[:size, None]).astype(table.dtype)
        rows = jnp.where(is_pivot[None], identity, rows)
        columns = jnp.where(is_pivot[:-1, None], identity.T[:-1], columns)
        others = jnp.where(is_pivot[:-1, None] | is_pivot[None], 0, table)
        return others + matmul(columns, matmul(visits, rows)), None

    return lax.scan(eliminate, varying(table, table), places[:-1:size])[0][:states, :states]
