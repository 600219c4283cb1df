"""Tables with one row for each transition."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdp.core.optional import require
from jaxdp.io.columns import as_codes, as_flags, as_numbers, item, locate, refuse, tidy, unlisted
from jaxdp.io.labels import Labels, labelled
from jaxdp.io.outcomes import Outcomes
from jaxdp.model.checks import SUM_TOLERANCE
from jaxdp.model.mdp import MDP

FEW_PAIRS = 1 << 20  # up to here every action has the same number in every state
MOST_WASTE = 4  # and beyond it too, unless that makes the arrays this many times larger


def from_table(table: Any, *, terminal: Any = (), **headers: Any) -> MDP:
    """A model from a DataFrame, or a mapping of columns, with one row for each transition.

    States and actions may be any labels; see `labels` and `to_frame`. An action with no row in a
    state is forbidden there. Rows with the same state, action and next state add up.

    Args:
        terminal: The labels of the terminal states, or True for all that have no rows of their own.
        headers: `state=`, `action=`, `next_state=`, `probability=` and `reward=` name the columns
            whose headers are unusual. So do `terminated=`, for a column that marks the transitions
            that end an episode, and `batch=`, for one that tells models apart, as `idoutcome` does.
    """
    frame = require("pandas").DataFrame(table)
    places = locate(frame.columns.tolist(), headers)
    return from_columns({role: frame.iloc[:, i] for role, i in places.items()}, terminal)


def from_columns(columns: dict[str, Any], terminal: Any, decimal: str | None = None) -> MDP:
    """A model from a pandas Series for each role. Columns from a file come with a decimal mark."""
    columns, parse = _without_blank_rows(columns), decimal is not None
    (here, there), states = as_codes(columns["state"], columns["next_state"], parse=parse)
    (action,), actions = as_codes(columns["action"], parse=parse)
    batch = None
    if "batch" in columns:
        (member,), batch = as_codes(columns["batch"], parse=parse)
    p, rewards = (as_numbers(columns[role], decimal or ".") for role in ("probability", "reward"))
    refuse(columns["probability"], (p < 0) | (p > 1 + SUM_TOLERANCE), "it must be from 0 to 1")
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
        (unlisted(len(final), here) & ~final)[there],
        lambda i: (
            "that state has no rows of its own; correct it, or if the episode ends there, pass "
            f"terminal=[{item(states, there[i])!r}], or terminal=True for all such states"
        ),
    )

    slot, choices = _slots(here, action, len(final), len(actions))
    labels = Labels(states, actions, choices[: len(states)], batch)
    shape, pairs = choices.shape, here * choices.shape[1] + slot
    if batch is not None:
        shape, pairs = (len(batch), *shape), member * choices.size + pairs
    outcomes = Outcomes(shape, pairs, there, p)
    R = outcomes.expected(rewards)
    _refuse_incomplete(outcomes, R, final, labels, columns["state"].index)
    return labelled(MDP(outcomes.transitions(), R, terminal=final if final.any() else None), labels)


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
    outcomes: Outcomes, R: np.ndarray, final: np.ndarray, labels: Labels, rows: Any
) -> None:
    """The model's own rules, for every member of a batch and in the table's terms."""

    def name(*place: Any) -> str:
        member = [f"model {item(labels.batch, i)!r}, " for i in place[:-1]]
        return f"{''.join(member)}state {item(labels.states, place[-1])!r}"

    allowed, totals = ~np.isneginf(R), outcomes.sums
    for place in np.argwhere(~allowed.any(-1) & ~final)[:1]:
        raise ValueError(
            f"{name(*place)} has no allowed action; give it rows, or declare it with terminal="
        )
    off = allowed & ~final[:, None] & (abs(totals - 1) > SUM_TOLERANCE)
    for *place, slot in np.argwhere(off)[:1]:
        own = rows[outcomes.pairs == off.argmax()]
        listed = ", ".join(map(str, own[:10])) + ", ..." * (len(own) > 10)
        raise ValueError(
            f"row{'s' * (len(own) > 1)} {listed}: the probabilities of {name(*place)}, action "
            f"{item(labels.actions, labels.choices[place[-1], slot])!r} sum to "
            f"{totals[*place, slot]:.7g}, not 1; look for a missing, repeated or misspelt row, "
            "or write more digits"
        )
