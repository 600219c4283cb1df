"""Independent Markov chains, taken one at a time: their joint matrix is never formed.

Each function takes a value for every state (i, z), and gives a table `[Z, N]`. It folds over the
last axis and moves that to the front, once for each chain.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.core.inputs import as_probabilities
from jaxdp.model.folds import Terms, finish, fold_last, normalised
from jaxdp.xla.arrays import contract, lookup

Chains = tuple[Array, ...]


def are_several(shock: Any) -> bool:
    """Whether these are chains. A list of matrices of one size is a batch, as it is everywhere."""
    if not isinstance(shock, tuple | list) or not shock or min(map(rank, shock)) < 2:
        return False
    return isinstance(shock, tuple) or len({len(chain) for chain in shock}) > 1


def rank(values: Any) -> int:
    """The number of axes, even of a nested list that is ragged or traced."""
    is_nested = isinstance(values, tuple | list) and len(values) > 0
    return 1 + rank(values[0]) if is_nested else np.ndim(values)


def as_chains(shock: Any) -> Chains:
    """The user's matrix or matrices, each `[Z, Z]` after any batch axes."""
    named = {f"shock[{i}]": x for i, x in enumerate(shock)} if are_several(shock) else None
    chains = {name: as_probabilities(x, name) for name, x in (named or {"shock": shock}).items()}
    for name, chain in chains.items():
        if chain.ndim < 2 or chain.shape[-1] != chain.shape[-2] or not chain.size:
            raise ValueError(f"{name} must have shape [Z, Z], not {chain.shape}")
    return tuple(chains.values())


def mean_ahead(chains: Chains, v: Array) -> Array:
    """E v[i, z'], given z."""
    for chain in reversed(chains):
        v = contract("zy,iy->zi", normalised(chain), v.reshape(-1, len(chain)))
    return v.reshape(joint_size(chains), -1)


def most_ahead(chains: Chains, labels: Array) -> Array:
    """The greatest of labels[i, z'] over the z' that may follow z."""
    for chain in reversed(chains):
        (labels,) = fold_last(chain[:, None], [labels.reshape(1, -1, len(chain))], "max")
    return labels.reshape(joint_size(chains), -1)


def changes_ahead(chains: Chains, terms: Terms, v: Array) -> list[Array]:
    """The mean of each term, added up along the way from z to z', a chain at a time."""
    totals: list[Array] = []
    for chain in reversed(chains):
        there = v.reshape(1, -1, len(chain))
        v = there[0].T
        steps = list(terms(v[..., None], there))
        steps = [x + y.reshape(there.shape) for x, y in zip(steps, totals, strict=False)] or steps
        totals = finish(fold_last(chain[:, None], steps, "mean"), "mean")
    return [x.reshape(joint_size(chains), -1) for x in totals]


def joint_size(chains: Chains) -> int:
    """Z, the number of their joint states."""
    return int(np.prod([chain.shape[-1] for chain in chains]))


def jointly(vectors: list[Array], combine: Any = jnp.multiply) -> Array:
    """A value for each joint state, from one for each state of each chain."""
    return functools.reduce(lambda a, b: combine(a[:, None], b[None]).ravel(), vectors)


def joint_row(chains: Chains, z: Array) -> Array:
    """The probability of each z' after z."""
    places = jnp.unravel_index(z, [len(chain) for chain in chains])
    return jointly([lookup(chain, i) for chain, i in zip(chains, places, strict=True)])
