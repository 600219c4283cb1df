"""CSV files, as programs and spreadsheets save them."""

import csv
import io
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxdp.core.optional import require
from jaxdp.io.columns import is_whole, locate, matches, refuse
from jaxdp.io.tables import from_columns
from jaxdp.model.mdp import MDP

SEPARATORS = ",;\t|"
FIRST_ROWS = 100  # the header stands among these, and as many after it show what the columns hold
NUMBERS = "probability", "reward"
BLOCK = 1 << 16  # bytes that are scanned at once, in cache


def read_csv(
    path: str | os.PathLike[str] | IO[str],
    *,
    terminal: Any = (),
    decimal: str | None = None,
    encoding: str = "utf-8",
    **headers: Any,
) -> MDP:
    """A model from a CSV file with one row for each transition; see `from_table`.

    The header shows the separator, and rows above it are skipped. Errors count rows as a
    spreadsheet does. `decimal` is needed only where the numbers leave the mark in doubt.
    """
    data = _text(path, encoding).encode()
    row, separator, header = _header(data, headers)
    places = locate(header, headers)

    def read(rows: int | None = None, floats: tuple[str, ...] = ()) -> dict[str, Any]:
        types = dict.fromkeys(range(len(header) + 1), "object")
        types |= {places[role]: "float64" for role in floats}
        frame = _parse(data, row, separator, types, decimal if floats else None, rows)
        return {role: frame[i].rename(header[i]) for role, i in places.items()}

    first = read(FIRST_ROWS)
    decimal = decimal or ("." if separator == "," else _decimal_mark(first, read))
    whole = _whole_labels(first, data, separator)
    try:
        columns = read(floats=(*NUMBERS, *whole))
    except ValueError:  # pandas doesn't say which cell is no number; read as text, it is found
        columns = None
    if columns is None or not all(is_whole(columns[role].dropna()) for role in whole):
        columns = read()
    return from_columns(columns, terminal, decimal)


def _text(source: Any, encoding: str) -> str:
    try:
        text = source.read() if hasattr(source, "read") else Path(source).read_text(encoding)
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"row {row} is not {encoding} text; save the file as CSV UTF-8, "
            "or pass its encoding, such as encoding='cp1252' or 'utf-16'"
        ) from error
    return text.removeprefix("\N{BYTE ORDER MARK}")


def _header(data: bytes, named: dict[str, Any]) -> tuple[int, str, list[str]]:
    """The number, the separator and the cells of the row that looks most like the header."""
    lines = [line.decode() for line in itertools.islice(io.BytesIO(data), FIRST_ROWS)]
    candidates = [
        (row, separator, [cell.strip() for cell in cells])
        for separator in SEPARATORS
        for row, cells in enumerate(
            csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
        )
        if len(cells) > 1
    ]
    if not candidates:
        raise ValueError(
            "the file is empty, or has one column; it needs a header, then a row for each "
            "transition, with commas, semicolons or tabs between the cells"
        )

    def likeness(candidate: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        row, _, cells = candidate
        return sum(map(bool, matches(cells, named).values())), sum(map(bool, cells)), -row

    return max(candidates, key=likeness)


def _parse(
    data: bytes, row: int, separator: str, types: dict[int, str], decimal: Any, rows: int | None
) -> Any:
    """The rows below the header, under their numbers. The last column is to catch stray cells."""
    frame = require("pandas").read_csv(
        io.BytesIO(data),
        sep=separator,
        decimal=decimal or ".",
        skiprows=row,
        nrows=rows,
        names=list(types),
        dtype=types,
        index_col=False,
        skipinitialspace=True,
        skip_blank_lines=False,
        keep_default_na=False,
        na_values=[""],
    )
    frame.index += row + 1
    stray = frame.iloc[:, -1].rename("the cell after the last column")
    refuse(stray, stray.notna(), f"put quotes around a cell that holds {separator!r}")
    return frame


def _decimal_mark(first: dict[str, Any], read: Callable[[], dict[str, Any]]) -> str:
    """The mark in the first number that can be read in one way only, unlike 1.250 or 1,250."""
    for load in (lambda: first), read:
        columns = [column.dropna() for role, column in load().items() if role in NUMBERS]
        doubtful = [column.str.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}\s*") for column in columns]
        for column, in_doubt in zip(columns, doubtful, strict=True):
            marks = column[~in_doubt].str.extract(r"^[-+]?\d*([.,])\d[^.,]*$")[0].dropna()
            if len(marks):
                return marks.iloc[0]
    for column, in_doubt in zip(columns, doubtful, strict=True):
        refuse(column, in_doubt, "that mark could set off decimals or thousands; pass decimal=")
    return "."


def _whole_labels(first: dict[str, Any], data: bytes, separator: str) -> list[str]:
    """The labels that are likely to lose nothing if read as numbers, which is much faster."""
    whole = [
        role
        for roles in (("state", "next_state"), ("action",), ("batch",))
        if all(r in first and first[r].dropna().str.fullmatch(r"\d+(\.0)?").all() for r in roles)
        for role in roles
    ]
    return [] if whole and _has_leading_zeros(data, separator) else whole


def _has_leading_zeros(data: bytes, separator: str) -> bool:
    """Whether any cell starts as 007 does. A regular expression takes as long as the parsing."""
    for start in range(0, len(data), BLOCK):
        chars = np.frombuffer(data[start : start + BLOCK + 2], np.uint8)
        opens = (chars == ord(separator)) | (chars <= ord('"'))  # or a line end, space or quote
        if (opens[:-2] & (chars[1:-1] == ord("0")) & (chars[2:] - ord("0") < 10)).any():
            return True
    return False
