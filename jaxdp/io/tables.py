"""Tables with one row for each transition."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdp.core.inputs import is_rounded_zero
from jaxdp.core.optional import require
from jaxdp.core.status import NO_ACTION_REMEDY
from jaxdp.io.columns import as_codes, as_flags, as_numbers, item, locate, refuse, tidy, unlisted
from jaxdp.io.labels import Labels, labelled
from jaxdp.io.outcomes import Outcomes, from_listed
from jaxdp.model.checks import SUM_TOLERANCE
from jaxdp.model.mdp import MDP

FEW_PAIRS = 1 << 20  # up to here every action has the same number in every state
MOST_WASTE = 4  # and beyond it too, unless that makes the arrays this many times larger


def from_table(
    table: Any,
    *,
    terminal: Any = (),
    terminal_value: Any = None,
    dead_ends: bool = False,
    normalize: bool = False,
    **headers: Any,
) -> MDP:
    """A model from a DataFrame, or a mapping of columns, with one row for each transition.

    States and actions may be any labels; see `labels` and `to_frame`. An action with no row in a
    state is forbidden there. Rows with the same state, action and next state add up.

    Args:
        terminal: The labels of the terminal states, or True for all that have no rows of their own.
        terminal_value: What they are worth: a number, or a mapping from their labels.
        dead_ends: Other states with no rows of their own are worth -inf; see `MDP`.
        normalize: The probabilities are counts or rounded figures, to be divided by their totals.
        headers: `state=`, `action=`, `next_state=`, `probability=` and `reward=` name the columns
            whose headers are unusual. So do `terminated=`, for a column that marks the transitions
            that end an episode, and `batch=`, for one that tells models apart, as `idoutcome` does.
    """
    frame = require("pandas").DataFrame(table)
    places = locate(frame.columns.tolist(), headers)
    columns = {role: frame.iloc[:, i] for role, i in places.items()}
    return from_columns(columns, None, terminal, terminal_value, dead_ends, normalize)


def from_columns(
    columns: dict[str, Any],
    decimal: str | None,
    terminal: Any,
    terminal_value: Any,
    dead_ends: bool,
    normalize: bool,
) -> MDP:
    """A model from a pandas Series for each role. Columns from a file come with a decimal mark."""
    columns, parse = _without_blank_rows(columns), decimal is not None
    (here, there), states = as_codes(columns["state"], columns["next_state"], parse=parse)
    (action,), actions = as_codes(columns["action"], parse=parse)
    batch = None
    if "batch" in columns:
        (member,), batch = as_codes(columns["batch"], parse=parse)
    p, rewards = (as_numbers(columns[role], decimal or ".") for role in ("probability", "reward"))
    p = np.where(is_rounded_zero(p), 0, p)
    most = np.finfo(float).max if normalize else 1 + SUM_TOLERANCE
    rule = "finite, and 0 or more" if normalize else "from 0 to 1; for counts, pass normalize=True"
    refuse(columns["probability"], (p < 0) | (p > most), f"it must be {rule}")
    largest = jnp.finfo(jnp.result_type(float)).max
    refuse(
        columns["reward"],
        (rewards > largest) | ((rewards < -largest) & (rewards != -np.inf)),
        "rewards must be finite in this precision, or -inf to forbid the action",
    )

    final = _terminal_flags(terminal, states, here)
    if "terminated" in columns:  # as in Gymnasium: these rows lead to one more state
        ended = as_flags(columns["terminated"])
        final |= unlisted(len(states), here, there[~ended])
        there, final = np.where(ended, len(states), there), np.append(final, True)
    refuse(
        columns["next_state"],
        (unlisted(len(final), here) & ~final & (not dead_ends))[there],
        lambda i: (
            "that state has no rows of its own; correct it, or if the episode ends there, pass "
            f"terminal=[{item(states, there[i])!r}], or terminal=True for all such states; "
            "if to be there is ruin, pass dead_ends=True"
        ),
    )

    slot, choices = _slots(here, action, len(final), len(actions))
    labels = Labels(states, actions, choices[: len(states)], batch)
    shape, pairs = choices.shape, here * choices.shape[1] + slot
    if batch is not None:
        shape, pairs = (len(batch), *shape), member * choices.size + pairs
    outcomes = Outcomes(shape, pairs, there, p)
    R = outcomes.expected(rewards)
    _refuse_incomplete(outcomes, R, final, labels, columns["state"].index, dead_ends, normalize)
    P, kept = outcomes.with_rewards(rewards)
    mdp = from_listed(
        P,
        R,
        outcomes.listed,
        terminal=final if final.any() else None,
        terminal_value=_terminal_values(terminal_value, states, final),
        dead_ends=dead_ends,
        normalize=normalize,
        outcome_rewards=kept,
    )
    return labelled(mdp, labels)


def _without_blank_rows(columns: dict[str, Any]) -> dict[str, Any]:
    blank = columns["probability"].isna().to_numpy()
    if blank.any():
        blank = np.all([column.isna() for column in columns.values()], axis=0)
        columns = {role: column[~blank] for role, column in columns.items()}
    if blank.all():
        raise ValueError("the table has no rows; it needs one for each transition")
    return columns


def _terminal_flags(terminal: Any, states: Any, here: np.ndarray) -> np.ndarray:
    if isinstance(terminal, bool) or terminal is None:
        return unlisted(len(states), here) & bool(terminal)
    is_one = np.isscalar(terminal) or (isinstance(terminal, tuple) and terminal in states)
    flags = np.zeros(len(states), bool)
    for label in map(tidy, [terminal] if is_one else terminal):
        if isinstance(label, bool | np.bool_) or label not in states:
            raise ValueError(
                f"terminal lists {label!r}, which is not a state; "
                f"it takes labels from the table, such as {item(states, -1)!r}"
            )
        flags[states.get_loc(label)] = True
    return flags


def _terminal_values(values: Any, states: Any, final: np.ndarray) -> Any:
    """One for each state, if they come under labels, as in a dict or a pandas Series."""
    if not hasattr(values, "items"):
        return values
    by_state: list[Any] = [0.0] * len(final)
    for label, value in values.items():
        if tidy(label) not in states or not final[s := states.get_loc(tidy(label))]:
            raise ValueError(
                f"terminal_value lists {label!r}, which is not a terminal state; "
                "correct it, or list it in terminal= too"
            )
        by_state[s] = value
    return by_state


def _slots(here: np.ndarray, action: np.ndarray, S: int, A: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's action number, and `Labels.choices`."""
    if S * A > FEW_PAIRS:  # as when the action is "go to that state"
        pairs, pair = np.unique(here * A + action, return_inverse=True)
        owner = pairs // A
        slot = np.arange(len(pairs)) - np.searchsorted(owner, owner)
        if MOST_WASTE * (slot.max() + 1) < A:
            choices = np.full((S, slot.max() + 1), -1)
            choices[owner, slot] = pairs % A
            return slot[pair], choices
    return action, np.broadcast_to(np.arange(A), (S, A))


def _refuse_incomplete(
    outcomes: Outcomes,
    R: np.ndarray,
    final: np.ndarray,
    labels: Labels,
    rows: Any,
    dead_ends: bool,
    normalize: bool,
) -> None:
    """The model's own rules, for every member of a batch and in the table's terms."""

    def name(*place: Any) -> str:
        member = [f"model {item(labels.batch, i)!r}, " for i in place[:-1]]
        return f"{''.join(member)}state {item(labels.states, place[-1])!r}"

    allowed, totals = ~np.isneginf(R), outcomes.sums
    for place in np.argwhere(~allowed.any(-1) & ~final & (not dead_ends))[:1]:
        raise ValueError(f"{name(*place)} has no allowed action; {NO_ACTION_REMEDY}")
    off = (
        allowed & ~final[:, None] & (totals == 0 if normalize else abs(totals - 1) > SUM_TOLERANCE)
    )
    for *place, slot in np.argwhere(off)[:1]:
        own = rows[outcomes.pairs == off.argmax()]
        listed = ", ".join(map(str, own[:10])) + ", ..." * (len(own) > 10)
        raise ValueError(
            f"row{'s' * (len(own) > 1)} {listed}: the probabilities of {name(*place)}, action "
            f"{item(labels.actions, labels.choices[place[-1], slot])!r} sum to "
            f"{totals[*place, slot]:.7g}, not 1; look for a missing, repeated or misspelt row, "
            "or for counts and rounded figures pass normalize=True"
        )
