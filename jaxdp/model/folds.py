"""Combining the outcomes of a row, for the kinds of transitions that list them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.xla.arrays import total
from jaxdp.xla.reductions import fused_reduce, sums
from jaxdp.xla.thresholds import FEW_SUCCESSORS

Terms = Callable[[Any, Array], Sequence[Array]]
Fold = Literal["mean", "max", "change"]  # `Transitions.fold` explains them

LOWEST = np.iinfo(np.int32).min  # "max" folds run over int32 labels


def weighted(p: Array, values: Sequence[Array], how: Fold) -> list[Array]:
    """What each outcome adds to a fold. A mean also carries the weights, for their total."""
    if how == "max":
        return [jnp.where(p > 0, x, LOWEST) for x in values]
    return [*(p * x.astype(p.dtype) for x in values), lax.stop_gradient(p)]


def fold_last(p: Array, values: Sequence[Array], how: Fold) -> list[Array]:
    """Combine the outcomes that lie along the last axis."""
    terms = weighted(p, values, how)
    return fused_reduce(terms, lax.max, LOWEST) if how == "max" else sums(*terms)


def fold_listed(outcomes: Sequence[list[Array]], how: Fold) -> list[Array]:
    """Combine a few outcomes, each already `weighted`."""
    op = jnp.maximum if how == "max" else jnp.add
    return [functools.reduce(op, terms) for terms in zip(*outcomes, strict=True)]


def finish(combined: list[Array], how: Fold) -> list[Array]:
    """Turn combined outcomes into the fold's results."""
    if how == "max":
        return combined
    *totals, weight = combined
    return [x / jnp.maximum(weight, 0.5) for x in totals]


def normalised(p: Array) -> Array:
    """Rows divided by their totals."""
    p = jnp.where(p >= 0, p, 0)
    weight = lax.stop_gradient(p.sum(-1, keepdims=True))
    return p / jnp.where(weight > 0, weight, 1)


def divisor(total: Array) -> Array:
    """What to divide a row of counts by. One without a usable total is left to the checks."""
    return jnp.where((total > 0) & (total < jnp.inf), total, 1)


def shares(counts: Array) -> Array:
    """Counts divided by their totals along the last axis, in the derivatives too."""
    return counts / divisor(counts.sum(-1, keepdims=True))


def audit_rows(successors: Array, p: Array, states: int) -> list[Array]:
    """`Transitions.audit` for rows that lie along the last axis. Padding may point anywhere."""
    stray = ((successors < 0) | (successors >= states)) & (p != 0)
    terms = p, (p < 0).astype(p.dtype), stray.astype(p.dtype)
    if p.shape[-1] <= FEW_SUCCESSORS:
        row_total, negatives, strays = (total(jnp.unstack(x, axis=-1)) for x in terms)
    else:
        row_total, negatives, strays = sums(*terms)
    return [row_total, negatives > 0, strays > 0]
