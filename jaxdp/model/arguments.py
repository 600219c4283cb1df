"""The arguments of `MDP`, in the forms that users give them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax

from jaxdp.core.inputs import as_floats, as_owned, as_probabilities, is_on_host
from jaxdp.core.tree import is_concrete
from jaxdp.model.dense import Dense
from jaxdp.model.exogenous import Exogenous
from jaxdp.model.masks import masked
from jaxdp.model.moves import is_at_hand
from jaxdp.model.outcomes import OutcomeRewards, mean_reward
from jaxdp.model.prizes import without_prizes
from jaxdp.model.sparse import Searchable, Sparse
from jaxdp.model.transitions import Transitions
from jaxdp.xla.batching import for_members


def as_transitions(P: Any, name: str, normalize: bool = False) -> Transitions:
    """Transitions from an array, SciPy matrices, or themselves."""
    listed = isinstance(P, list | tuple) and len(P) > 0 and scipy.sparse.issparse(P[0])
    if listed or scipy.sparse.issparse(P):
        P = Sparse.from_scipy(P)
    elif not isinstance(P, Transitions):
        # Elsewhere, to clear rounded zeros would copy the whole of P; its audit lets them be.
        P = Dense(as_probabilities(P, name) if is_on_host(P) else as_floats(P, name))
        _check_dense_shape(P.P.shape)
    return _normalized(P) if normalize else P


@jax.jit
def _normalized(P: Transitions) -> Transitions:
    return for_members(lambda P: P.normalized(), len(P.layout()[0]))(P)


def wrapped(P: Any) -> Transitions:
    """`MDP.P` as transitions."""
    return P if isinstance(P, Transitions) else Dense(P)


def model_fields(
    P: Any,
    R: Any,
    *,
    mask: Any,
    terminal: Any,
    terminal_value: Any,
    start: Any,
    reward_error: Any,
    outcome_rewards: OutcomeRewards | None,
    normalize: bool,
    replaces: Array | None,
) -> dict[str, Any]:
    """The constructor's arguments as arrays of one precision, with their shapes checked."""
    given, P = P, as_transitions(P, "P", normalize)
    R = R if is_concrete(R) else as_floats(R, "R")
    if isinstance(P, Dense) and P.P.ndim == 3 and np.shape(R) == P.P.shape:
        outcome_rewards = OutcomeRewards(as_floats(R, "R"))
        if is_concrete(given, R):  # on the host, where large terms cancel in float64
            p = given.P if isinstance(given, Dense) else given
            R, _ = mean_reward(np.asarray(p, float), np.asarray(R, float), np)
        else:
            R, reward_error = mean_reward(P.P, outcome_rewards.values)
    R = as_floats(R, "R")
    *batch, S, A = _shape(P, R)

    floats = [x for x in jax.tree.leaves((P, R)) if jnp.issubdtype(x.dtype, jnp.floating)]
    dtype = jnp.result_type(*floats)
    P, R = P.astype(dtype), R.astype(dtype)
    if terminal is not None:
        terminal = _broadcast(state_flags(terminal, S), (*batch, S), 1, "terminal").astype(bool)
    if terminal_value is not None:
        if terminal is None:
            raise ValueError("terminal_value needs terminal states; declare them with terminal=")
        x = as_floats(terminal_value, "terminal_value").astype(dtype)
        terminal_value = _broadcast(
            x if x.ndim else jnp.full(S, x), (*batch, S), 1, "terminal_value"
        )
    if R.ndim == 1:
        if terminal is not None and terminal_value is None:
            R = without_prizes(R, P, A, terminal)
        R = jnp.broadcast_to(R[:, None], (S, A))
    R, given_mask = masked(R, None if mask is None else as_mask(mask, R.shape), replaces)
    if isinstance(P, Searchable) and is_at_hand((R, terminal)):
        ends = np.False_ if terminal is None else np.asarray(terminal)[..., None]
        P = P.ordered_for((np.asarray(R) != -np.inf) & ~ends)
    if start is not None:
        start = np.arange(S) == start if isinstance(start, int) and 0 <= start < S else start
        start = _broadcast(as_probabilities(start, "start"), (*batch, S), 1, "start")
    if reward_error is not None:
        reward_error = as_owned(reward_error)
        used = jnp.isfinite(R) & jnp.isfinite(reward_error)
        reward_error = lax.stop_gradient(jnp.where(used, reward_error, 0).astype(dtype))
    return dict(
        P=P.P if isinstance(P, Dense) else P,
        R=R,
        terminal=terminal,
        start=start,
        reward_error=reward_error,
        terminal_value=terminal_value,
        given_mask=given_mask,
        outcome_rewards=outcome_rewards,
    )


def _shape(P: Transitions, R: Array) -> tuple[int, ...]:
    """The batch axes, S and A. R must have that shape, or for one model be `[S]`."""
    batch, S, A = P.layout()
    if S is None or A is None:
        S, A = R.shape[-2:] if R.ndim >= 2 else (R.size, R.size // P.width)
    if R.shape != (*batch, S, A) and (batch or R.shape != (S,)):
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
    return *batch, S, A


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


def as_mask(mask: Any, shape: tuple[int, ...]) -> Array:
    """Bools for the pairs of every member of a batch."""
    return _broadcast(mask, shape, 2, "mask").astype(bool)


def as_states(states: Any, S: int, name: str) -> Array:
    """Bools `[S]`, from flags or from state numbers."""
    return _broadcast(state_flags(states, S, name), (S,), 1, name).astype(bool)


def state_flags(states: Any, S: int, name: str = "terminal") -> Any:
    """Bool flags, from flags or from state numbers."""
    states = sorted(states) if isinstance(states, set) else states
    flags = np.asarray(states) if is_concrete(states) else jnp.asarray(states)
    if flags.dtype == bool:
        return flags
    if not is_concrete(flags):
        raise ValueError(f"a traced {name} must be a bool array with one entry for each state")
    if flags.shape[-1:] == (S,) and np.isin(flags, (0, 1)).all():
        if S <= 2 and sorted(flags.ravel()) == list(range(S)):
            raise ValueError(f"{name}={flags.tolist()} could be flags or states; pass bools")
        return flags
    if flags.ndim > 1 or not np.isin(flags, np.arange(S)).all():
        raise ValueError(f"{name} must be {S} bools, or states from 0 to {S - 1}, not {states}")
    return np.isin(np.arange(S), flags)


def _broadcast(values: Any, shape: tuple[int, ...], rank: int, name: str) -> Array:
    """`values` for every member of a batch."""
    values = as_owned(values)
    if values.shape not in (shape, shape[-rank:]):
        raise ValueError(f"{name} must have shape {shape[-rank:]}, not {values.shape}")
    return jnp.broadcast_to(values, shape)
