"""Checks of a problem's parameters. Known numbers come back in NumPy, so need no compilation."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdp.core.inputs import is_rounded_zero, refuse_oversize
from jaxdp.core.tree import is_concrete
from jaxdp.model.checks import SUM_TOLERANCE

Numbers = ArrayLike | Any  # an array, or nested sequences of numbers


@contextlib.contextmanager
def numpy_promotion() -> Iterator[None]:
    """Lets a formula mix NumPy's tables with traced parameters, however strict JAX is set."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def real(value: Numbers, name: str, ndim: int = 0) -> Any:
    """Finite numbers."""
    return _checked(value, name, ndim, lambda x: abs(x) < np.inf, "finite")


def positive(value: Numbers, name: str, ndim: int = 0) -> Any:
    """Finite numbers above 0."""
    return _checked(value, name, ndim, lambda x: (x > 0) & (x < np.inf), "positive and finite")


def probability(value: Numbers, name: str, ndim: int = 0) -> Any:
    """Numbers from 0 to 1."""

    def rule(p: Any) -> Any:
        return ((p >= 0) | is_rounded_zero(p)) & (p <= 1)

    return _checked(value, name, ndim, rule, "a probability, from 0 to 1")


def distribution(value: Numbers, name: str, ndim: int = 1) -> Any:
    """Probabilities whose last axis sums to 1. The model's own check covers traced ones."""
    p = probability(value, name, ndim)
    if isinstance(p, np.ndarray):
        totals = np.atleast_1d(p.sum(-1))
        if (abs(totals - 1) > SUM_TOLERANCE).any():
            row = abs(totals - 1).argmax()
            place = name if ndim == 1 else f"{name}[{row}]"
            raise ValueError(f"{place} must sum to 1, not {totals[row]:.7g}; normalise it")
    return p


def must_fit(*shape: int) -> None:
    """Refuse sizes whose tables won't fit in memory, before any is built."""
    refuse_oversize("this problem's table", shape, 8, "choose smaller sizes")


def _checked(value: Any, name: str, ndim: int, rule: Callable[[Any], Any], words: str) -> Any:
    known = is_concrete(value)
    array = np.asarray(value) if known else jnp.asarray(value)
    if array.dtype.kind not in "iuf" or array.ndim != ndim or not array.size:
        form = ["one number (for several, use jax.vmap)", "a list of numbers", "a matrix"][ndim]
        raise ValueError(f"{name} must be {form}, not {array.dtype}{list(array.shape)}")
    array = array.astype(float)
    if not known:
        return jnp.where(rule(array), array, jnp.nan)
    if not rule(array).all():
        place = np.argwhere(~np.atleast_1d(rule(array)))[0][:ndim].tolist()
        raise ValueError(f"{name}{place or ''} must be {words}, not {array[tuple(place)]:g}")
    return array
