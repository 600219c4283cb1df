"""The rounding model on which every error bound rests; docs/accuracy.md states it in words."""

import enum
import math

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

USUAL_ROUNDING = 2  # roundoffs of its terms that a residual is off by in practice, not at worst
NEAR_ENOUGH = 2  # the default tolerance stretches this far to save much work
LENIENCY = 10  # and this far where rounding allows no better


def roundoff(dtype: DTypeLike) -> float:
    """The largest relative error of one operation."""
    return float(jnp.finfo(dtype).eps) / 2


def underflow(dtype: DTypeLike) -> float:
    """What a backup may lose because XLA flushes tiny numbers to zero."""
    return 4 * float(jnp.finfo(dtype).tiny)


def least_size(dtype: DTypeLike) -> float:
    """A smaller answer counts as this large, since underflow adds up over the horizon."""
    return underflow(dtype) / roundoff(dtype) ** 2


def faint(dtype: DTypeLike) -> float:
    """Stands for a rate or a discount of 0 that is divided by. Its square doesn't underflow."""
    return 2.0 ** (jnp.finfo(dtype).minexp // 3)


def in_units(roundoffs: Array) -> Array:
    """An error counted in roundoffs, as a number."""
    dtype = roundoffs.dtype
    return roundoff(dtype) * roundoffs + jnp.where(roundoffs > 0, underflow(dtype), 0).astype(dtype)


def mean_error(terms: int) -> float:
    """The error of a weighted mean, in roundoffs of the size of its terms.

    The worst case is 2n: n for the sum and n for the total of the weights. Long sums run in
    blocks or vector lanes, and their errors mostly cancel.
    """
    return min(2 * terms, 3 * math.sqrt(terms))


def serial_error(terms: int) -> float:
    """What summing term by term may add to `mean_error`: equal terms all round the same way."""
    return max(terms / 2 - mean_error(terms) / 2, 0)


def default_tolerance(dtype: DTypeLike) -> float:
    """The error asked for by default, relative to the size of the answer."""
    return math.sqrt(jnp.finfo(dtype).eps)


class Horizon(enum.IntEnum):
    """How far rounding may add up, as known before anything runs. Only what that needs is compiled.

    Attributes:
        SHORT: A residual down to rounding is enough for the default tolerance, in every state.
        MODERATE: It is enough in norm, as for a derivative.
        LONG: The error has to be solved for.
        ENDLESS: Rounding may outweigh the answer.
    """

    SHORT, MODERATE, LONG, ENDLESS = range(4)

    @classmethod
    def of(cls, delta: float, dtype: DTypeLike) -> "Horizon":
        """For this 1 - gamma."""
        info, u = jnp.finfo(dtype), roundoff(dtype)
        # A value may come from as many horizons away as there are powers of e in the precision.
        powers = math.log(info.max) - math.log(info.tiny)
        spare = default_tolerance(dtype) / u * delta
        if spare >= 1.5 * powers:
            return cls.SHORT
        if spare >= 5 * LENIENCY:
            return cls.MODERATE
        return cls.LONG if delta >= 100 * u else cls.ENDLESS
