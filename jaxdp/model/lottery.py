"""Amounts that fall between the points of a grid."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxdp.core.inputs import as_floats, as_indices, is_on_host
from jaxdp.core.tree import is_concrete


def lottery(grid: ArrayLike, x: ArrayLike) -> tuple[Array, Array]:
    """`(choices, weights)` that split each x between its two neighbours on the grid, with mean x.

    Both have a last axis of 2, for `Exogenous`. The weights are differentiable in x and the grid.

    >>> choices, weights = jaxdp.lottery([0.0, 1.0, 5.0], 2.0)
    >>> choices.tolist(), weights.tolist()
    ([1, 2], [0.75, 0.25])

    Args:
        grid: `[N]`, rising.
        x: Any shape. An amount beyond an end of the grid goes to that end.
    """
    grid = grid if is_concrete(grid) else as_floats(grid, "grid")
    if np.ndim(grid) != 1 or np.size(grid) < 2:
        raise ValueError(f"grid must list two or more points, not have shape {np.shape(grid)}")
    if is_concrete(grid):
        points = np.asarray(grid, float)
        for i in np.flatnonzero(~(np.diff(points) > 0) | ~np.isfinite(np.diff(points)))[:1]:
            raise ValueError(
                f"grid[{i}] is {points[i]} and grid[{i + 1}] is {points[i + 1]}, but the points "
                "must be finite and rise; sort them, and drop repeats"
            )
    if is_on_host(grid) and is_on_host(x):  # in double precision, with nothing to compile
        choices, weights = _split(np.asarray(grid, float), np.asarray(x, float), np)
        dtype = as_floats(np.ravel(x)[:1], "x").dtype
        return as_indices(choices, "choices"), as_floats(weights.astype(dtype), "weights")
    x = as_floats(x, "x")
    return _split(as_floats(grid, "grid").astype(x.dtype), x, jnp)


def _split(grid: Any, x: Any, xp: Any) -> tuple[Any, Any]:
    # Unlike `clip`, this leaves the whole derivative to an x that lies on an end.
    x = xp.where(x < grid[0], grid[0], xp.where(x > grid[-1], grid[-1], x))
    below = xp.searchsorted(grid[1:-1], x, "right").astype(np.int32)
    low, high = grid[below], grid[below + 1]
    width = xp.where((grid[1:] > grid[:-1]).all(), high - low, np.nan)  # a traced grid may not rise
    return xp.stack([below, below + 1], -1), xp.stack([(high - x) / width, (x - low) / width], -1)
