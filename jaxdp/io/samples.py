"""The model that logged steps estimate."""

import math
from typing import Any

import numpy as np
import scipy.sparse
from jax.typing import ArrayLike

from jaxdp.core.inputs import as_floats, count, refuse_oversize
from jaxdp.core.optional import require
from jaxdp.core.tree import is_concrete
from jaxdp.io.columns import as_codes, as_flags, is_whole, item, unlisted
from jaxdp.io.labels import labelled
from jaxdp.io.named import Named, terminal_flags, with_an_end
from jaxdp.model.mdp import MDP
from jaxdp.model.smoothed import Smoothed

FEW_NUMBERS, NUMBERS_PER_STEP = 1 << 16, 4  # integers beyond both of these are labels, such as IDs
CELLS_PER_STEP = 2  # with up to this many possible outcomes, all are counted in one table


def from_samples(
    states: Any,
    actions: Any,
    rewards: ArrayLike,
    next_states: Any,
    *,
    terminated: ArrayLike | None = None,
    num_states: int | None = None,
    num_actions: int | None = None,
    prior: ArrayLike | None = None,
    terminal: Any = (),
    terminal_value: Any = None,
    dead_ends: bool = False,
) -> MDP:
    """A model whose probabilities are the shares seen in a log, and whose rewards are its means.

    `.counts[s, a]` says how often each pair was seen. One that never was is forbidden.

    >>> mdp = jaxdp.from_samples([0, 0, 0, 1], [0, 0, 1, 0], [1, 2, 5, 0], [0, 1, 1, 0])
    >>> mdp.R.tolist(), mdp.counts.tolist()
    ([[1.5, 5.0], [0.0, -inf]], [[2, 1], [1, 0]])

    Args:
        states, actions, rewards, next_states: An entry for each step. Integers from 0 keep their
            numbers. Anything else is a label, as in `from_table`, and so is a row of a matrix.
        terminated: True where a step ends its episode. It then leads to a terminal state, and
            its next state may be missing, or -1.
        num_states, num_actions: By default, enough for the numbers that were seen. A state that
            the log never mentions is a dead end.
        prior: A count to add to every next state of every pair, so that none is forbidden; a pair
            that was never seen pays 0. One number keeps the model sparse; `[S, A, S]` doesn't.
        terminal, terminal_value, dead_ends: As in `from_table`.
    """
    if not is_concrete(states, actions, rewards, next_states, terminated, prior):
        raise ValueError("the steps decide the model's shape, so they can't be traced")
    paid = _rewards(rewards)
    steps = paid.shape
    if (ended := None if terminated is None else _flags(terminated, steps)) is not None:
        next_states = _without_blanks(states, next_states, ended, steps)
        states, steps = _column(states, "states", steps), ended.shape
        actions = _column(actions, "actions", paid.shape)
    (here, there), names = _coded({"states": states, "next_states": next_states}, steps, num_states)
    (action,), choices = _coded({"actions": actions}, steps, num_actions)

    final = terminal_flags(terminal, names, here)
    is_unseen = unlisted(len(names), here, there)
    if terminal is True:
        final &= ~is_unseen
    if ended is not None:
        final, there = with_an_end(final, here, there, ended)
    S, A = len(final), len(choices)
    here, action, there, counts, shares, means = _tallied(S, A, here, action, there, paid.ravel())
    has_prior = prior is not None and bool(np.any(prior))
    renumbers = not has_prior and not isinstance(choices, range)
    if not renumbers:
        refuse_oversize("the table of rewards", (S, A), 8, "give the states as labels, not numbers")
    named = Named(names, choices, here, action, there, shares, means, final, renumbers=renumbers)

    seen = named.outcomes.total(counts)
    if has_prior:
        return _with_prior(named, seen, prior, terminal_value, dead_ends)
    for s in np.flatnonzero(unlisted(S, here) & ~unlisted(S, there) & ~final & (not dead_ends))[:1]:
        raise ValueError(
            f"the log enters state {item(names, s)!r}, but has no step from there; if episodes end "
            f"there, pass terminated= or terminal=[{item(names, s)!r}]; if not, drop the steps "
            "that lead there, or pass prior= to allow what wasn't seen, or dead_ends=True to "
            "avoid it"
        )
    dead_ends = dead_ends or bool((is_unseen & ~final[: len(names)]).any())
    return named.model(terminal_value, dead_ends, False, counts=seen.astype(np.int32))


def _rewards(rewards: Any) -> np.ndarray:
    try:
        paid = np.atleast_1d(np.asarray(rewards, float))
    except (TypeError, ValueError) as error:
        raise ValueError(f"rewards must be a number for each step: {error}") from error
    if not paid.size:
        raise ValueError("the log has no steps")
    if not np.isfinite(paid.sum()):
        for place in np.argwhere(~np.isfinite(paid))[:1]:
            raise ValueError(f"rewards{place.tolist()} is {paid[*place]}; drop or mend that step")
    return paid


def _column(values: Any, name: str, steps: tuple[int, ...]) -> Any:
    """An entry for each step, as one array or Series. A row of a matrix becomes a tuple."""
    if isinstance(values, list | tuple) and len(steps) == 1:
        is_text = any(issubclass(kind, str | tuple) for kind in set(map(type, values)))
        values = np.fromiter(values, object, len(values)) if is_text else values
    if getattr(values, "ndim", None) != 1 or not hasattr(values, "iloc"):
        values = np.asarray(values)
    if values.shape[: len(steps)] != steps or values.ndim > len(steps) + 1:
        raise ValueError(f"{name} has shape {values.shape}, but rewards has {steps}; match them")
    if values.ndim > len(steps):
        rows = values.reshape(-1, values.shape[-1])
        return rows[:, 0] if rows.shape[1] == 1 else np.fromiter(map(tuple, rows.tolist()), object)
    return values if values.ndim == 1 else values.ravel()


def _flags(terminated: Any, steps: tuple[int, ...]) -> np.ndarray:
    flags = np.asarray(_column(terminated, "terminated", steps))
    if flags.dtype.kind in "biuf" and (flags.dtype == bool or ((flags == 0) | (flags == 1)).all()):
        return flags.astype(bool, copy=False)
    return as_flags(require("pandas").Series(flags, name="terminated"))


def _without_blanks(
    states: Any, next_states: Any, ended: np.ndarray, steps: tuple[int, ...]
) -> Any:
    """The next states. A step that has ended may have none, and is then given its own state."""
    here, there = _column(states, "states", steps), _column(next_states, "next_states", steps)
    if there.dtype.kind in "iuf" and here.dtype.kind in "iuf":
        values = np.asarray(there)
        is_blank = ended & ~((values >= 0) | ((values < 0) & (here.min() < 0)))
        return np.where(is_blank, here, values) if is_blank.any() else there
    is_blank = ended & np.asarray(require("pandas").isna(there))
    return (
        np.where(is_blank, np.asarray(here, object), np.asarray(there, object))
        if is_blank.any()
        else there
    )


def _is_integers(column: Any) -> bool:
    if column.dtype.kind not in "iuf":
        return False
    values = np.asarray(column)  # pandas may have missing ones
    return values.dtype.kind in "iu" or (values.dtype.kind == "f" and is_whole(values))


def _coded(given: dict[str, Any], steps: tuple[int, ...], size: int | None) -> tuple[Any, Any]:
    """The number of each step's entry in each column, and what the numbers stand for."""
    columns = {name: _column(values, name, steps) for name, values in given.items()}
    option = f"num_{next(iter(given))}"
    size = None if size is None else count(size, option, 1)
    if all(map(_is_integers, columns.values())):
        arrays = {name: np.asarray(x).astype(np.int64, copy=False) for name, x in columns.items()}
        low, high = min(x.min() for x in arrays.values()), max(x.max() for x in arrays.values())
        most = size or max(FEW_NUMBERS, NUMBERS_PER_STEP * math.prod(steps))
        if low >= 0 and high < most:
            return list(arrays.values()), range(size or high + 1)
        for name, x in arrays.items() if size else ():
            for i in np.flatnonzero((x < 0) | (x >= most))[:1]:
                raise ValueError(
                    f"{name}[{i}] is {x[i]}, but {option}={size} numbers them 0 to {most - 1}; "
                    f"to take them as labels, leave {option} out"
                )
    pd = require("pandas")
    series = [pd.Series(x, name=name).reset_index(drop=True) for name, x in columns.items()]
    codes, labels = as_codes(*series, parse=False)
    if size not in (None, len(labels)):
        raise ValueError(f"{option} is {size}, but the log has {len(labels)} labels; leave it out")
    return codes, labels


def _tallied(
    S: int,
    A: int,
    here: np.ndarray,
    action: np.ndarray,
    there: np.ndarray,
    rewards: np.ndarray,
) -> list[np.ndarray]:
    """Each outcome that was seen: its state, action, next state, count, share and mean reward."""
    pairs = here * A
    pairs += action
    if S * A * S <= CELLS_PER_STEP * len(rewards):
        pairs *= S
        pairs += there
        (cells,) = np.nonzero(counts := np.bincount(pairs))
        counts, totals = counts[cells], np.bincount(pairs, rewards)[cells]
        pairs, there = np.divmod(cells, S)
    else:
        owners = None
        if S * A > CELLS_PER_STEP * len(rewards):  # too many for a row each
            owners, pairs = np.unique(pairs, return_inverse=True)
        # SciPy adds up repeats, and with complex entries both sums take one pass.
        both = np.ones(len(rewards), complex)
        both.imag = rewards
        found = scipy.sparse.csr_array((both, (pairs, there))).tocoo()
        pairs, there = (x.astype(np.int64) for x in found.coords)
        pairs = pairs if owners is None else owners[pairs]
        counts, totals = found.data.real, found.data.imag
    (firsts,) = np.nonzero(np.diff(pairs, prepend=-1))
    shares = counts / np.add.reduceat(counts, firsts).repeat(np.diff(firsts, append=len(pairs)))
    return [*np.divmod(pairs, A), there, counts, shares, totals / counts]


def _with_prior(
    named: Named, seen: np.ndarray, prior: Any, terminal_value: Any, dead_ends: bool
) -> MDP:
    """The posterior mean of a Dirichlet prior."""
    outcomes, (S, A), prior = named.outcomes, seen.shape, np.asarray(prior, float)
    if not ((prior >= 0) & (prior < np.inf)).all() or prior.shape not in ((), (S,), (S, A, S)):
        raise ValueError(
            f"prior must be counts, finite and 0 or more: one number, or an array {(S, A, S)}"
        )
    if prior.ndim:
        refuse_oversize("a dense P", (S, A, S), 8, "a prior that is one number keeps it sparse")
        counts = outcomes.matrix().toarray().reshape(S, A, S) * seen[..., None] + prior
        total = counts.sum(-1)
        P: Any = counts / np.where(total > 0, total, 1)[..., None]
    else:
        total = seen + S * prior
        shares = (as_floats(x / total, "prior") for x in (seen, S * prior))
        P = Smoothed(outcomes.transitions().replace(band=None, order=None), *shares)
    R = np.where(seen > 0, outcomes.expected(named.rewards), 0)
    options: dict[str, Any] = named.ending(terminal_value) | {
        "mask": None if total.all() else total > 0,
        "dead_ends": dead_ends,
    }
    return labelled(MDP(P, R, counts=seen.astype(np.int32), **options), named.labels)
