"""Numbers in a table that are written as text, with marks for decimals and for thousands."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxdp.core.optional import require
from jaxdp.io.columns import is_whole, refuse

OTHER = {".": ",", ",": "."}
GAPS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
SIGN = "[-+\N{MINUS SIGN}]?"
# Groups of three digits, or in India of two before the last; and then any decimals.
GROUPED = re.compile(
    rf"{SIGN}[1-9]\d{{0,2}}(?P<group>[.,{GAPS}])(\d{{2,3}}(?P=group))*\d{{3}}"
    r"((?!(?P=group))(?P<decimal>[.,])\d*)?"
)
IN_DOUBT = re.compile(rf"{SIGN}[1-9]\d{{0,2}}[.,]\d{{3}}")  # as 1.250 and 1,250 are
PLAIN = re.compile(rf"{SIGN}\d*(?P<decimal>[.,])\d[^.,]*")
DOUBT = "that mark could set off decimals or thousands; pass decimal= or thousands="


class Marks(NamedTuple):
    """The decimal mark. If they `are_sure`, the other one sets off thousands.

    If they `were_applied`, columns that are numbers already were read with them, and bear them out.
    """

    decimal: str = "."
    are_sure: bool = False
    were_applied: bool = False

    @classmethod
    def of(cls, decimal: str | None, thousands: str | None) -> Self:
        """From what the user says."""
        is_known = decimal in (None, *OTHER) and thousands in (None, *OTHER, *GAPS)
        if not is_known or (decimal and decimal == thousands):
            raise ValueError(
                f"decimal={decimal!r} and thousands={thousands!r} must differ: each is '.' or ',', "
                "and thousands may also be a space or an apostrophe"
            )
        decimal = decimal or OTHER.get(thousands or "")
        return cls(decimal, True) if decimal else cls()


def shown_marks(columns: Sequence[Any], is_all: bool) -> Marks:
    """Those of the first cell that has only one reading. These may be only the first rows."""
    for column in columns:
        for cell in column.dropna().unique():
            if decimal := _decimal_in(cell.strip()):
                return Marks(decimal, True)
    for column in columns if is_all else ():
        refuse(column, column.str.strip().str.fullmatch(IN_DOUBT.pattern, na=False), DOUBT)
    return Marks()


def _decimal_in(cell: str) -> str | None:
    if IN_DOUBT.fullmatch(cell):
        return None
    if found := GROUPED.fullmatch(cell):
        return found["decimal"] or OTHER.get(found["group"])
    return found["decimal"] if (found := PLAIN.fullmatch(cell)) else None


def as_numbers(columns: Sequence[Any], marks: Marks) -> list[np.ndarray]:
    """Floats, from columns of numbers or of text."""
    parsed = [_parsed(column, marks.decimal) for column in columns]
    is_sure = marks.are_sure or any(
        (grouped & ~in_doubt).any() or not is_whole(x[np.isfinite(x)])
        for column, (x, grouped, in_doubt) in zip(columns, parsed, strict=True)
        if any(doubts.any() for *_, doubts in parsed)
        and (marks.were_applied or column.dtype.kind not in "biuf")
    )
    rule = f"it must be a plain number like -1234{marks.decimal}5, with no unit"
    hint = "; for decimal commas, read_csv takes decimal=','" * (marks.decimal != ",")
    for column, (numbers, _, in_doubt) in zip(columns, parsed, strict=True):
        is_bad = np.isnan(numbers)
        refuse(column, is_bad, rule + hint * ("," in str(column.iloc[is_bad.argmax()])))
        refuse(column, in_doubt & (not is_sure), DOUBT)
    return [numbers for numbers, *_ in parsed]


def _parsed(column: Any, decimal: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The numbers, or NaN; which have their thousands set off; and which of those may not."""
    grouped, in_doubt = np.zeros((2, len(column)), bool)
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan), grouped, in_doubt
    text = column.astype(str).str.strip()
    swaps = str.maketrans({"\N{MINUS SIGN}": "-", ".": decimal} | {decimal: "."})
    numbers = require("pandas").to_numeric(text.str.translate(swaps), errors="coerce")
    numbers = np.array(numbers.to_numpy(float, na_value=np.nan))
    (rest,) = np.nonzero(np.isnan(numbers))
    for i, cell in zip(rest, text.iloc[rest], strict=True):
        found = GROUPED.fullmatch(str(cell))
        if not found or found["group"] == decimal or found["decimal"] not in (None, decimal):
            break  # the table is refused at this row
        numbers[i] = float(cell.replace(found["group"], "").translate(swaps))
        grouped[i], in_doubt[i] = found["group"] in OTHER, bool(IN_DOUBT.fullmatch(cell))
    return numbers, grouped, in_doubt
