"""The arguments of `MDP`, in the forms that users give them."""

from collections.abc import Mapping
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
from jaxdp.model.timing import Timing
from jaxdp.model.transitions import Transitions
from jaxdp.xla.batching import for_members


def as_transitions(P: Any, name: str, normalize: bool = False) -> Transitions:
    """Transitions from an array, SciPy matrices, or themselves."""
    if isinstance(P, Mapping):
        P = by_action(P, name)
        if not any(map(scipy.sparse.issparse, P)):
            P = (np if is_concrete(P) else jnp).stack(P, 1)
    is_list = isinstance(P, list | tuple) or getattr(P, "dtype", None) == np.dtype(object)
    if scipy.sparse.issparse(P) or (is_list and any(map(scipy.sparse.issparse, P))):
        P = Sparse.from_scipy(P)
    elif not isinstance(P, Transitions):
        # Elsewhere, to clear rounded zeros would copy the whole of P; its audit lets them be.
        P = Dense(as_probabilities(P, name) if is_on_host(P) else as_floats(P, name))
        _check_dense_shape(P.P.shape)
    return _normalized(P) if normalize else P


def by_action(tables: Mapping[Any, Any], name: str) -> list[Any]:
    """The values of a dict: by their keys if those are 0, 1, ..., or else in its own order."""
    is_numbered = tables.keys() == set(range(len(tables)))
    keys = sorted(tables) if is_numbered else list(tables)
    blocks = [x if hasattr(x, "shape") else np.asarray(x) for x in (tables[key] for key in keys)]
    if not blocks:
        raise ValueError(f"{name} is empty; it needs an entry for each action")
    for key, block in zip(keys, blocks, strict=True):
        if block.dtype == object:
            raise ValueError(
                f"{name}[{key!r}] is not an array; a dict must give each action's, and for nested "
                "dicts of outcomes use jaxdp.explore"
            )
        if block.shape != blocks[0].shape:
            raise ValueError(
                f"{name}[{key!r}] has shape {block.shape}, but {name}[{keys[0]!r}] has "
                f"{blocks[0].shape}; every action needs the same"
            )
    return blocks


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
    timing: Timing | None,
    tables: dict[str, Any],
) -> dict[str, Any]:
    """The constructor's arguments as arrays of one precision, with their shapes checked."""
    given, P = P, as_transitions(P, "P", normalize)
    if isinstance(R, Mapping):
        R = in_order_of(given, R)
    R = R if is_concrete(R) else as_floats(R, "R")
    if isinstance(P, Exogenous):
        R, mask = P.by_pair(R), P.by_pair(mask)
        tables = {name: P.by_state_or_pair(x, np.shape(R)) for name, x in tables.items()}
    if timing and timing.rate is not None and np.ndim(R) > timing.rate.ndim:
        raise ValueError(
            "R is per unit of time, so it is [S] or [S, A]; for a reward paid at each jump, "
            "add (Q * reward).sum(-1) to it, without the diagonal of Q"
        )
    if isinstance(P, Dense) and P.P.ndim == 3 and np.shape(R) == P.P.shape:
        outcome_rewards = OutcomeRewards(as_floats(R, "R"))
        if is_concrete(given, R):  # on the host, where large terms cancel in float64
            p = P.P if isinstance(given, Dense | Mapping) else given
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
    if timing and timing.lump is not None and terminal is not None and terminal_value is None:
        lump = as_floats(timing.lump, "lump")
        if lump.shape == terminal.shape == (S,):
            timing = timing.replace(lump=without_prizes(lump, P, A, terminal, name="lump"))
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
        timing=(timing or Timing()).with_tables(R, **tables),
    )


def in_order_of(P: Any, R: Mapping[Any, Any]) -> Any:
    """R[s, a] from a dict by action, which is matched with P's if that is one too."""
    if isinstance(P, Mapping):
        if R.keys() != P.keys():
            raise ValueError(
                f"R has the actions {list(R)}, but P has {list(P)}; give both the same"
            )
        R = {action: R[action] for action in P}
    elif R.keys() != set(range(len(R))):
        raise ValueError(
            f"R has the actions {list(R)}, but those of P are only numbered; give P as a dict "
            "too, or R as an array [S, A]"
        )
    columns = [x.toarray() if scipy.sparse.issparse(x) else x for x in by_action(R, "R")]
    if not columns[0].shape:
        raise ValueError("a dict R must give each action a reward for every state, not one number")
    return (np if is_concrete(columns) else jnp).stack(columns, 1)


def _shape(P: Transitions, R: Array) -> tuple[int, ...]:
    """The batch axes, S and A. R must have that shape, or for one model be `[S]`."""
    batch, S, A = P.layout()
    if S is None or A is None:
        S, A = R.shape[-2:] if R.ndim >= 2 else (R.size, R.size // getattr(P, "num_shocks", 1))
    if R.shape != (*batch, S, A) and (batch or R.shape != (S,)):
        hint = "it holds the expected reward of each state and action"
        if isinstance(P, Dense) and R.shape[-2:] in ((A, S), (A, A)):
            hint = "if P is laid out as [a, s, s'], use jaxdp.from_arrays(P, R, layout='ass')"
        if R.shape == (*batch, A, S):
            hint = "it looks transposed, or " + hint
        if R.shape[-2:] == (S, A):
            hint = "to share one array, build the model inside vmap: vmap(lambda R: ... MDP(P, R))"
        if isinstance(P, Exogenous) and batch:
            hint += "; a list of matrices is a batch, and independent shocks go in a tuple"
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
