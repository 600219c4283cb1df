"""The columns of a table of transitions: their headers, and their cells as numbers or labels."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdp.core.optional import require

HEADERS = {
    "state": "state s from fromstate statefrom idstatefrom currentstate source",
    "action": "action a idaction decision",
    "next_state": "nextstate next s' state' sprime snext to tostate stateto idstateto successor",
    "probability": "probability prob p transitionprobability",
    "reward": "reward r payoff",
    "terminated": "terminated terminal done",
    "batch": "idoutcome",
}
ROLES = {header: role for role, headers in HEADERS.items() for header in headers.split()}
REQUIRED = "state", "action", "next_state", "probability", "reward"
FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def matches(headers: Sequence[Any], named: Mapping[str, Any]) -> dict[str, list[int]]:
    """For each role, the positions of the headers that could stand for it."""
    if unknown := sorted(named.keys() - HEADERS.keys()):
        raise TypeError(
            f"unknown argument {unknown[0]}=; columns are named by {', '.join(HEADERS)}"
        )
    found: dict[str, list[int]] = {role: [] for role in HEADERS}
    for i, header in enumerate(headers):
        chosen = [role for role, name in named.items() if _is_named(header, name, headers)]
        usual = ROLES.get(re.sub(r"[^\w']|_", "", str(header)).casefold())
        for role in chosen or ([usual] if usual and usual not in named else []):
            found[role].append(i)
    return found


def _is_named(header: Any, name: Any, headers: Sequence[Any]) -> bool:
    """Letter case and outer spaces count only where a header is exactly the name."""
    if name is None or name in headers:
        return header is not None and bool(header == name)
    return str(header).strip().casefold() == str(name).strip().casefold()


def locate(headers: Sequence[Any], named: Mapping[str, Any]) -> dict[str, int]:
    """The position of each role's column."""
    found = matches(headers, named)
    for role in HEADERS:
        if len(found[role]) > 1:
            raise ValueError(
                f"the columns {[headers[i] for i in found[role]]} could each be the {role}; "
                f"choose one with {role}=, or rename the others"
            )
        if not found[role] and (role in REQUIRED or named.get(role) is not None):
            wanted = f"{named[role]!r}" if role in named else f"for the {role}"
            costs = " (rewards are maximised, so negate costs first)" * (role == "reward")
            raise ValueError(
                f"no column {wanted} among the headers {list(headers)}; name it with {role}={costs}"
            )
    return {role: found[role][0] for role in HEADERS if found[role]}


def refuse(column: Any, broken: Any, problem: str | Callable[[int], str]) -> None:
    """Raise for the first broken cell of a pandas Series, whose index numbers the rows."""
    if (broken := np.asarray(broken)).any():
        i = int(broken.argmax())
        cell = "empty or NaN" if column.isna().iloc[i] else repr(item(column.array, i))
        cell = cell.removesuffix(".0")
        others = f" ({broken.sum() - 1} more like it)" if broken.sum() > 1 else ""
        reason = problem if isinstance(problem, str) else problem(i)
        raise ValueError(f"row {column.index[i]}: {column.name!r} is {cell}; {reason}{others}")


def item(values: Any, i: Any) -> Any:
    """One entry as a Python object, which prints as the user wrote it."""
    return values[i].item() if isinstance(values[i], np.generic) else values[i]


def as_flags(column: Any) -> np.ndarray:
    """Bools, from the usual ways to write them."""
    codes, cells = column.factorize(use_na_sentinel=False)
    flags = [FLAGS.get(str(cell).strip().lower().removesuffix(".0")) for cell in cells]
    refuse(column, np.array([flag is None for flag in flags])[codes], "write true or false")
    return np.array(flags)[codes]


def is_whole(numbers: Any) -> bool:
    """Whether these floats are integers, and small enough to be exact."""
    numbers = np.asarray(numbers)
    return bool((np.trunc(numbers) == numbers).all() and (abs(numbers) < 2**53).all())


def as_codes(*columns: Any, parse: bool) -> tuple[list[np.ndarray], Any]:
    """Number the labels that these columns share: the codes of each column, and the labels.

    Numbers are sorted; other labels keep the order in which they first appear. With `parse`, text
    becomes numbers if every label reads back as it was written, which 007 and 1.10 don't.
    """
    if all(column.dtype == np.int64 for column in columns) and (run := _consecutive(columns)):
        return run
    pd = require("pandas")
    cells = pd.concat(columns, ignore_index=True)
    if cells.dtype == float and is_whole(cells):
        cells = cells.astype(np.int64)
    is_number = cells.dtype.kind in "biuf"
    codes, found = pd.factorize(cells if is_number else np.asarray(cells, object), sort=is_number)
    if not is_number:
        merged, found = _merged(found, parse)
        codes = np.append(merged, -1)[codes]
    codes = codes.reshape(len(columns), -1)
    for column, own in zip(columns, codes, strict=True):
        refuse(column, own < 0, "every row needs a label there")
    if not is_number:
        _warn_of_twins(found, codes, columns)
    return list(codes), found


def _consecutive(columns: Sequence[Any]) -> tuple[list[np.ndarray], Any] | None:
    """Integers with no gaps, the usual labels of a large table, are their own codes."""
    cells = [column.to_numpy() for column in columns]
    low, high = min(int(x.min()) for x in cells), max(int(x.max()) for x in cells)
    if high - low >= sum(map(len, cells)):
        return None
    codes = [x - low if low else x for x in cells]
    if unlisted(high - low + 1, *codes).any():
        return None
    return codes, require("pandas").Index(low + np.arange(high - low + 1))


def unlisted(size: int, *codes: np.ndarray) -> np.ndarray:
    """Which of the numbers below `size` are not among these codes."""
    flags = np.ones(size, bool)
    for listed in codes:
        flags[listed] = False
    return flags


def tidy(label: Any) -> Any:
    """A label without the differences that nobody can see; None if that leaves nothing."""
    return unicodedata.normalize("NFC", label.strip()) or None if isinstance(label, str) else label


def _merged(found: np.ndarray, parse: bool) -> tuple[np.ndarray, Any]:
    """Join labels that look the same, such as "a" and "a ", or 1 and "1"."""
    labels = [tidy(label) for label in found]
    if parse and all(label and _number(label) is not None for label in labels):
        labels = [_number(label) for label in labels]
    elif others := {str(x).removesuffix(".0"): x for x in found if not isinstance(x, str)}:
        labels = [others.get(label, label) for label in labels]
    index = require("pandas").Index(labels, tupleize_cols=False)
    return index.factorize(sort=index.dtype.kind in "iuf")


def _number(text: str) -> float | None:
    plain = text.removesuffix(".0")
    if re.fullmatch(r"0|-?[1-9][0-9]*", plain):
        return int(plain)
    return float(text) if re.fullmatch(r"-?\d+\.\d+", text) and str(float(text)) == text else None


def _warn_of_twins(labels: Any, codes: np.ndarray, columns: Sequence[Any]) -> None:
    first: dict[Any, int] = {}
    for i, label in enumerate(np.asarray(labels, object)):
        if isinstance(label, str) and (twin := first.setdefault(label.casefold(), i)) != i:
            a, b = (columns[0].index[(codes == code).any(0).argmax()] for code in (twin, i))
            warnings.warn(
                f"{labels[twin]!r} (row {a}) and {label!r} (row {b}) differ only in letter case, "
                "and are kept apart",
                stacklevel=2,
            )
            return
