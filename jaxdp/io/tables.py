"""Tables with one row for each transition."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdp.core.inputs import is_rounded_zero
from jaxdp.core.optional import require
from jaxdp.io.columns import as_codes, as_flags, item, locate, matches, refuse, unlisted
from jaxdp.io.named import Named, terminal_flags, with_an_end
from jaxdp.io.numbers import Marks, as_numbers
from jaxdp.model.checks import SUM_TOLERANCE
from jaxdp.model.mdp import MDP


def from_table(
    table: Any,
    *,
    terminal: Any = (),
    terminal_value: Any = None,
    dead_ends: bool = False,
    normalize: bool = False,
    thousands: str | None = None,
    **headers: Any,
) -> MDP:
    """A model from a table with one row for each transition.

    States and actions may be any labels; see `labels` and `to_frame`. An action with no row in a
    state is forbidden there. Rows with the same state, action and next state add up.

    Args:
        table: A DataFrame, or a mapping of columns.
        terminal: The labels of the terminal states, or True for all that have no rows of their own.
        terminal_value: What they are worth: a number, or a mapping from their labels.
        dead_ends: Other states with no rows of their own are worth -inf; see `MDP`.
        normalize: The probabilities are counts or rounded figures, to be divided by their totals.
        thousands: The mark that sets off thousands in numbers given as text, where it is in doubt.
        headers: `state=`, `action=`, `next_state=`, `probability=` and `reward=` name the columns
            whose headers are unusual. So do `terminated=`, for a column that marks the transitions
            that end an episode, and `batch=`, for one that tells models apart, as `idoutcome` does.
    """
    frame = _flattened(require("pandas").DataFrame(table), headers)
    places = locate(frame.columns.tolist(), headers)
    columns = {role: frame.iloc[:, i] for role, i in places.items()}
    marks = Marks.of(None, thousands)
    return from_columns(columns, marks, False, terminal, terminal_value, dead_ends, normalize)


def _flattened(frame: Any, named: dict[str, Any]) -> Any:
    """The frame with one row of headers, and with columns for what only its index holds."""
    if frame.columns.nlevels > 1:  # as from `groupby().agg`: the level that names a role counts

        def header(levels: tuple[Any, ...]) -> Any:
            found = [x for x in (levels, *levels) if any(matches([x], named).values())]
            return found[0] if found else levels

        frame = frame.set_axis(list(map(header, frame.columns)), axis=1)
    in_columns, in_index = matches(list(frame.columns), named), matches(frame.index.names, named)
    levels = [i for role, places in in_index.items() if not in_columns[role] for i in places]
    return frame.reset_index(levels).reset_index(drop=True) if levels else frame


def from_columns(
    columns: dict[str, Any],
    marks: Marks,
    parse: bool,
    terminal: Any,
    terminal_value: Any,
    dead_ends: bool,
    normalize: bool,
) -> MDP:
    """A model from a pandas Series for each role. With `parse`, text labels may be numbers."""
    columns = _without_blank_rows(columns)
    (here, there), states = as_codes(columns["state"], columns["next_state"], parse=parse)
    (action,), actions = as_codes(columns["action"], parse=parse)
    batch = member = None
    if "batch" in columns:
        (member,), batch = as_codes(columns["batch"], parse=parse)
    p, rewards = as_numbers([columns["probability"], columns["reward"]], marks)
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

    final = terminal_flags(terminal, states, here)
    if "terminated" in columns:  # as in Gymnasium: these rows lead to one more state
        final, there = with_an_end(final, here, there, as_flags(columns["terminated"]))
    refuse(
        columns["next_state"],
        (unlisted(len(final), here) & ~final & (not dead_ends))[there],
        lambda i: (
            "that state has no rows of its own; correct it, or if the episode ends there, pass "
            f"terminal=[{item(states, there[i])!r}], or terminal=True for all such states; "
            "if to be there is ruin, pass dead_ends=True"
        ),
    )

    rows = columns["state"].index
    named = Named(states, actions, here, action, there, p, rewards, final, batch, member, rows)
    return named.model(terminal_value, dead_ends, normalize)


def _without_blank_rows(columns: dict[str, Any]) -> dict[str, Any]:
    blank = columns["probability"].isna().to_numpy()
    if blank.any():
        blank = np.all([column.isna() for column in columns.values()], axis=0)
        columns = {role: column[~blank] for role, column in columns.items()}
    if blank.all():
        raise ValueError("the table has no rows; it needs one for each transition")
    return columns
