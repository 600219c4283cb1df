"""Sums and ranks within one row of outcomes. Short rows are written out, so that they fuse."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.xla.arrays import lookup, total
from jaxdp.xla.thresholds import FEW_SUCCESSORS, FEW_TO_COMPARE


def row_sum(x: Array) -> Array:
    """`x.sum()`"""
    return total(jnp.unstack(x)) if len(x) <= FEW_SUCCESSORS else x.sum()


def row_least(x: Array, among: Array) -> Array:
    """The least of some entries; inf if there is none."""
    x = jnp.where(among, x, jnp.inf)
    return functools.reduce(jnp.minimum, jnp.unstack(x)) if len(x) <= FEW_SUCCESSORS else x.min()


def first_least(x: Array, among: Array) -> Array:
    """Flags that mark the first of the least of some entries."""
    x, places = lax.stop_gradient(x), jnp.arange(len(x), dtype=x.dtype)
    return places == row_least(places, among & (x == row_least(x, among)))


def mass_below(x: Array, mass: Array) -> Array:
    """For each entry, the total mass of those that are less, or are equal and come before it."""
    x, places = lax.stop_gradient(x), jnp.arange(len(x), dtype=jnp.int32)

    def counted(other: Array, place: Array | int, weight: Array) -> Array:
        return jnp.where(jnp.where(place < places, other <= x, other < x), weight, 0)

    if len(x) <= FEW_SUCCESSORS:
        return total(
            [
                counted(*other)
                for other in zip(jnp.unstack(x), range(len(x)), jnp.unstack(mass), strict=True)
            ]
        )
    if len(x) <= FEW_TO_COMPARE:  # XLA's sort is slow on a CPU
        return counted(x[:, None], places[:, None], mass[:, None]).sum(0)
    order = jnp.argsort(x)  # under `vmap`, once for all rows that share x
    below = jnp.cumulative_sum(lookup(mass, order[:-1]), include_initial=True)
    return lookup(below, jnp.zeros_like(places).at[order].set(places, unique_indices=True))
