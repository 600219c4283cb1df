"""Models given as a list of state-action pairs, as in QuantEcon."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from jaxdp.core.inputs import MAX_BYTES
from jaxdp.core.tree import is_concrete
from jaxdp.io.columns import unlisted
from jaxdp.io.outcomes import from_listed
from jaxdp.model.mdp import MDP
from jaxdp.model.ragged import from_rows

DENSE_SHARE = 0.25  # a dense matrix stays dense if it lists this share of all pairs


def from_pairs(states: ArrayLike, actions: ArrayLike, P: Any, R: ArrayLike, **options: Any) -> MDP:
    """A model from a list of L state-action pairs, in any order. Those not listed are forbidden.

    Args:
        states, actions: Int `[L]`.
        P: Each pair's row: an array, which may be traced, or a SciPy matrix `[L, S]`.
        R: Each pair's reward, `[L]`. It may be traced.
        **options: Those of `MDP`, such as `terminal=`.
    """
    is_sparse = scipy.sparse.issparse(P)
    if not is_sparse and is_concrete(P):
        P = np.asarray(P)
    if P.ndim != 2 or 0 in P.shape:
        raise ValueError(f"P must have shape [L, S], with a row for each pair, not {P.shape}")
    L, S = P.shape
    for name, values in ("states", states), ("actions", actions), ("R", R):
        if np.shape(values) != (L,):
            raise ValueError(
                f"{name} must have one entry for each of the {L} rows of P, "
                f"not shape {np.shape(values)}"
            )
    states = _numbers(states, "states", S, f"P has {S} columns, so states are 0 to {S - 1}")
    most = MAX_BYTES // (12 * S)
    actions = _numbers(actions, "actions", most, "number each state's actions 0, 1, 2, ...")
    A = int(actions.max()) + 1
    pairs = states * A + actions
    is_sorted = (pairs[1:] > pairs[:-1]).all()
    if not is_sorted:
        _refuse_repeats(pairs, A)

    if is_sparse or (is_concrete(P) and L < DENSE_SHARE * S * A):
        rows, rising = scipy.sparse.csr_array(P), slice(None) if is_sorted else np.argsort(pairs)
        P = from_rows(rows if is_sorted else rows[rising], pairs[rising], A)
    else:
        P = _scattered(P, pairs, (S, A, S), 0.0)
    R = _scattered(R, pairs, (S, A), -np.inf)
    return from_listed(P, R, ~unlisted(S * A, pairs).reshape(S, A), **options)


def from_quantecon(ddp: Any, **options: Any) -> MDP:
    """The model of a `quantecon.markov.DiscreteDP`.

    Args:
        ddp: In either of its forms. Pass `ddp.beta` to the solver as gamma.
        **options: Those of `MDP`, such as `terminal=`.
    """
    if not all(hasattr(ddp, name) for name in ("Q", "R", "s_indices", "a_indices")):
        raise ValueError(f"from_quantecon needs a DiscreteDP, not a {type(ddp).__name__}")
    if ddp.s_indices is None:
        return MDP(ddp.Q, ddp.R, **options)
    return from_pairs(ddp.s_indices, ddp.a_indices, ddp.Q, ddp.R, **options)


def _numbers(values: ArrayLike, name: str, limit: int, rule: str) -> np.ndarray:
    """Integers from 0 up to `limit`."""
    if not is_concrete(values):
        raise ValueError(f"{name} decide the model's shape and can't be traced; close over them")
    values = np.asarray(values)
    if values.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must be integers, not {values.dtype}; use .astype(int), "
            "or for labels jaxdp.from_table"
        )
    if (stray := (values < 0) | (values >= limit)).any():
        i = stray.argmax()
        hint = "; if they are numbered from 1, subtract 1" if values[i] == limit else ""
        raise ValueError(f"{name}[{i}] is {values[i]}, which is out of range; {rule}{hint}")
    return values.astype(np.int64, copy=False)


def _refuse_repeats(pairs: np.ndarray, A: int) -> None:
    ordered = np.sort(pairs)
    for pair in ordered[1:][ordered[1:] == ordered[:-1]][:1]:
        first, second = np.flatnonzero(pairs == pair)[:2]
        raise ValueError(
            f"the pair (state {pair // A}, action {pair % A}) is repeated, at positions {first} "
            f"and {second}; list each pair once, with all its next states in one row of P"
        )


def _scattered(values: Any, pairs: np.ndarray, shape: tuple[int, ...], fill: float) -> Any:
    """A table that holds `values` at the listed pairs and `fill` at the others."""
    flat = shape[0] * shape[1], *shape[2:]
    if not is_concrete(values):
        values = jnp.asarray(values)
        table = jnp.full(flat, fill, jnp.result_type(values, fill))
        return table.at[pairs].set(values).reshape(shape)
    values = np.asarray(values)
    on_host = np.full(flat, fill, np.result_type(values.dtype, fill))
    on_host[pairs] = values
    return on_host.reshape(shape)
