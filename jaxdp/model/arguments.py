"""The arguments of `MDP`, in the forms that users give them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from jaxdp.core.inputs import as_floats
from jaxdp.core.rounding import mean_error
from jaxdp.core.tree import is_concrete
from jaxdp.model.dense import Dense
from jaxdp.model.exogenous import Exogenous
from jaxdp.model.sparse import Sparse
from jaxdp.model.transitions import Transitions


def as_transitions(P: Any, name: str) -> Transitions:
    """Transitions from an array, SciPy matrices, or themselves."""
    if isinstance(P, Transitions):
        return P
    listed = isinstance(P, list | tuple) and len(P) > 0 and scipy.sparse.issparse(P[0])
    if listed or scipy.sparse.issparse(P):
        return Sparse.from_scipy(P)
    P = as_floats(P, name)
    _check_dense_shape(P.shape)
    return Dense(P)


def wrapped(P: Any) -> Transitions:
    """`MDP.P` as transitions."""
    return P if isinstance(P, Transitions) else Dense(P)


def model_fields(
    P: Any, R: Any, mask: Any, terminal: Any, start: Any, reward_error: Any
) -> dict[str, Any]:
    """The constructor's arguments as arrays of one precision, with their shapes checked."""
    given, P = P, as_transitions(P, "P")
    batch, S, A = P.layout()
    R = R if is_concrete(R) else as_floats(R, "R")
    if not batch and isinstance(P, Dense) and np.shape(R) == P.P.shape:
        if is_concrete(given, R):  # on the host, where large terms cancel in float64
            R, _ = mean_reward(np.asarray(given, float), np.asarray(R, float), np)
        else:
            R, reward_error = mean_reward(P.P, as_floats(R, "R"))
    R = as_floats(R, "R")
    if S is None or A is None:
        S, A = R.shape[-2:] if R.ndim >= 2 else (R.size, R.size // P.width)
    if not batch and R.shape == (S,):
        R = jnp.broadcast_to(R[:, None], (S, A))
    if R.shape != (*batch, S, A):
        hint = "it holds the expected reward of each state and action"
        if isinstance(P, Dense) and R.shape[-2:] in ((A, S), (A, A)):
            hint = "if P is laid out as [a, s, s'], use jaxdp.from_arrays(P, R, layout='ass')"
        if R.shape == (*batch, A, S):
            hint = "it looks transposed, or " + hint
        if R.shape[-2:] == (S, A):
            hint = "to share one array, build the model inside vmap: vmap(lambda R: ... MDP(P, R))"
        raise ValueError(f"R must have shape {(*batch, S, A)} to match P, not {R.shape}; {hint}")
    if isinstance(P, Exogenous):
        P.check_size(S, A)

    floats = [x for x in jax.tree.leaves((P, R)) if jnp.issubdtype(x.dtype, jnp.floating)]
    dtype = jnp.result_type(*floats)
    P, R = P.astype(dtype), R.astype(dtype)
    if mask is not None:
        R = jnp.where(_broadcast(mask, R.shape, 2, "mask").astype(bool), R, -jnp.inf)
    if terminal is not None:
        terminal = _broadcast(_terminal_flags(terminal, S), R.shape[:-1], 1, "terminal").astype(
            bool
        )
    if start is not None:
        start = np.arange(S) == start if isinstance(start, int) and 0 <= start < S else start
        start = _broadcast(as_floats(start, "start"), R.shape[:-1], 1, "start")
    if reward_error is not None:
        used = jnp.isfinite(R) & jnp.isfinite(reward_error)
        reward_error = lax.stop_gradient(jnp.where(used, reward_error, 0).astype(dtype))
    stored = P.P if isinstance(P, Dense) else P
    return dict(P=stored, R=R, terminal=terminal, start=start, reward_error=reward_error)


def _check_dense_shape(shape: tuple[int, ...]) -> None:
    if len(shape) >= 3 and shape[-3] == shape[-1] and 0 not in shape[-3:]:
        return
    hint = ""
    if len(shape) >= 3 and shape[-2] == shape[-1]:
        hint = "; it looks like [a, s, s']: use jaxdp.from_arrays(P, R, layout='ass')"
    elif len(shape) >= 3 and shape[-3] == shape[-2]:
        hint = "; it looks like [s, s', a]: use jaxdp.from_arrays(P, R, layout='ssa')"
    elif len(shape) == 2:
        hint = "; for a Markov chain use P[:, None, :], and for a list of pairs, jaxdp.from_pairs"
    raise ValueError(f"P must have shape [S, A, S], not {shape}{hint}")


def mean_reward(p: Any, rewards: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """The expected reward over the last axis, and its error in roundoffs: terms may cancel."""
    ruled_out = rewards == -np.inf
    forbidden = (ruled_out & (p > 0)).any(-1) | ruled_out.all(-1)
    terms = p * xp.where(xp.isfinite(rewards) | ((p > 0) & ~ruled_out), rewards, 0)
    weight = p.sum(-1) if xp is np else lax.stop_gradient(p.sum(-1))
    mean = xp.where(weight > 0, terms.sum(-1) / xp.where(weight > 0, weight, 1), 0)
    error = (mean_error(p.shape[-1]) + 2) * abs(terms).sum(-1)
    return xp.where(forbidden, -np.inf, mean), error


def _terminal_flags(terminal: Any, S: int) -> Any:
    """Bool flags, from flags or from state numbers."""
    terminal = sorted(terminal) if isinstance(terminal, set) else terminal
    flags = np.asarray(terminal) if is_concrete(terminal) else jnp.asarray(terminal)
    if flags.dtype == bool:
        return flags
    if not is_concrete(flags):
        raise ValueError("a traced terminal must be a bool array with one entry for each state")
    if flags.shape[-1:] == (S,) and np.isin(flags, (0, 1)).all():
        if S <= 2 and sorted(flags.ravel()) == list(range(S)):
            raise ValueError(f"terminal={flags.tolist()} could be flags or states; pass bools")
        return flags
    if flags.ndim > 1 or not np.isin(flags, np.arange(S)).all():
        raise ValueError(f"terminal must be {S} bools, or states from 0 to {S - 1}, not {terminal}")
    return np.isin(np.arange(S), flags)


def _broadcast(values: Any, shape: tuple[int, ...], rank: int, name: str) -> Array:
    """`values` for every member of a batch."""
    values = jnp.asarray(values)
    if values.shape not in (shape, shape[-rank:]):
        raise ValueError(f"{name} must have shape {shape[-rank:]}, not {values.shape}")
    return jnp.broadcast_to(values, shape)
