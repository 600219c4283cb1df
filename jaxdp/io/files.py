"""CSV files, as programs and spreadsheets save them."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import lzma
import os
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxdp.core.optional import require
from jaxdp.io.columns import is_whole, locate, matches, refuse
from jaxdp.io.numbers import Marks, shown_marks
from jaxdp.io.tables import from_columns
from jaxdp.model.mdp import MDP

SEPARATORS = ",;\t|"
UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
FIRST_ROWS = 100  # the header stands among these, and as many after it show what the columns hold
NUMBERS = "probability", "reward"
BLOCK = 1 << 20  # bytes that are scanned at once, in cache


def read_csv(
    path: str | os.PathLike[str] | IO[str] | IO[bytes],
    *,
    terminal: Any = (),
    terminal_value: Any = None,
    dead_ends: bool = False,
    normalize: bool = False,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str = "utf-8",
    **headers: Any,
) -> MDP:
    """A model from a CSV file with one row for each transition.

    The header shows the separator, and rows above it are skipped. Errors count rows as a
    spreadsheet does.

    Args:
        path: Or an open file. One whose name ends in .gz, .bz2 or .xz is unpacked.
        decimal, thousands: The marks in numbers, needed only where those leave them in doubt.
        encoding: That of the file.
        terminal, terminal_value, dead_ends, normalize, **headers: As in `from_table`.
    """
    options, marks = (
        (True, terminal, terminal_value, dead_ends, normalize),
        Marks.of(decimal, thousands),
    )
    if isinstance(path, str | os.PathLike) and (unpack := UNPACKERS.get(Path(path).suffix.lower())):
        with unpack(path) as file:
            return from_columns(*_read(_as_utf8(file, encoding), marks, headers), *options)
    # pandas reads a large file on several threads, but only if it is given the file's name.
    if encoding == "utf-8" and isinstance(path, str | os.PathLike) and os.path.isfile(path):
        with contextlib.suppress(UnicodeDecodeError):  # _as_utf8 finds the row
            return from_columns(*_read(Path(path).absolute(), marks, headers), *options)
    return from_columns(*_read(_as_utf8(path, encoding), marks, headers), *options)


def _read(
    source: Path | bytes, marks: Marks, named: dict[str, Any]
) -> tuple[dict[str, Any], Marks]:
    """The column of each role, and the marks in its numbers."""
    row, separator, header = _header(source, named)
    places = locate(header, named)

    def read(rows: int | None = None, numeric: Collection[str] = ()) -> dict[str, Any]:
        text = [i for role, i in places.items() if role not in numeric]
        frame = _parse(source, row, separator, len(header), text, marks.decimal, rows)
        return {role: frame[i].rename(header[i]) for role, i in places.items()}

    first = read(FIRST_ROWS)
    if separator != "," and not marks.are_sure:
        marks = shown_marks([first[role] for role in NUMBERS], is_all=False)
    if separator != "," and not marks.are_sure:
        marks = shown_marks([x for role, x in read().items() if role in NUMBERS], is_all=True)
    whole = _whole_labels(first, source, separator)
    columns = read(numeric=(*NUMBERS, *whole))
    if not all(_is_faithful(columns[role], role in whole) for role in (*NUMBERS, *whole)):
        columns = read()
    return columns, marks._replace(were_applied=True)


def _is_faithful(column: Any, is_label: bool) -> bool:
    """Whether pandas found numbers and lost nothing, as it would with TRUE, or a label 1.10."""
    kind = column.dtype.kind
    return kind == "i" or (kind == "f" and (not is_label or is_whole(column.dropna())))


def _as_utf8(source: Any, encoding: str) -> bytes:
    try:
        data = source.read() if hasattr(source, "read") else Path(source).read_bytes()
        return (data if isinstance(data, str) else data.decode(encoding)).encode()
    except UnicodeDecodeError as error:
        row = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"row {row} is not {encoding} text; save the file as CSV UTF-8, "
            "or pass its encoding, such as encoding='cp1252' or 'utf-16'"
        ) from error


def _open(source: Path | bytes) -> IO[bytes]:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


def _header(source: Path | bytes, named: dict[str, Any]) -> tuple[int, str, list[str]]:
    """The number, the separator and the cells of the row that looks most like the header."""
    with io.TextIOWrapper(_open(source), "utf-8-sig") as file:
        lines = list(itertools.islice(file, FIRST_ROWS))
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
    source: Path | bytes,
    row: int,
    separator: str,
    width: int,
    text: list[int],
    decimal: str,
    rows: int | None,
) -> Any:
    """The rows below the header, under their numbers. The last column is to catch stray cells."""
    pd = require("pandas")
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        frame = pd.read_csv(
            source if isinstance(source, Path) else io.BytesIO(source),
            compression=None,
            sep=separator,
            decimal=decimal,
            skiprows=row,
            nrows=rows,
            names=range(width + 1),
            dtype=dict.fromkeys(text, object) or None,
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


def _whole_labels(first: dict[str, Any], source: Path | bytes, separator: str) -> list[str]:
    """The labels that are likely to lose nothing if read as numbers, which is much faster."""
    whole = [
        role
        for roles in (("state", "next_state"), ("action",), ("batch",))
        if all(r in first and first[r].dropna().str.fullmatch(r"\d+(\.0)?").all() for r in roles)
        for role in roles
    ]
    return [] if whole and _has_leading_zeros(source, separator) else whole


def _has_leading_zeros(source: Path | bytes, separator: str) -> bool:
    """Whether any cell starts as 007 does. A regular expression takes as long as the parsing."""
    with _open(source) as file:
        while block := file.read(BLOCK):
            chars = np.frombuffer(b"".join([b"\n", block, file.readline()]), np.uint8)
            found = chars[:-2] <= ord('"')  # a line end, space or quote
            found |= chars[:-2] == ord(separator)
            found &= chars[1:-1] == ord("0")
            found &= chars[2:] - ord("0") < 10
            if found.any():
                return True
    return False
