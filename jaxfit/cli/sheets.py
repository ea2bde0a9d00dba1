"""A file's table as named columns, with each row under its number in the file."""

import argparse
import csv
import io
import re
import zipfile
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from jaxfit.cli.headers import HEADER_ROWS, Start, find_start, named

_SEPARATORS = (",", "\t", ";", "|", " ")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_COMMENT = re.compile(r"\s*(#(\s|#|$)|```)")


class Sheet(NamedTuple):
    cells: pd.DataFrame  # text, except in a typed file
    notes: list[str]
    decimal: str | None = None  # the mark, if the format settles it
    separator: str | None = None


def read_sheet(content: bytes, wanted: Sequence[str], args: argparse.Namespace) -> Sheet:
    """The header is the first row that holds the `wanted` names, so titles above it do no harm."""
    if content.startswith(b"PAR1"):
        return _parquet(content)
    if content.startswith(b"PK\x03\x04"):
        return _workbook(content, wanted, args.sheet)
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("this is an old or encrypted Excel file; save it as .xlsx or CSV")
    try:
        text = content.decode(args.encoding)
    except LookupError:
        raise ValueError(f"--encoding {args.encoding} is unknown; try cp1252 or utf-16") from None
    except UnicodeDecodeError as error:
        raise ValueError(
            f"the file is not {error.encoding} text (at byte {error.start}); "
            "name its encoding, such as --encoding cp1252 or --encoding utf-16"
        ) from None
    return _delimited(text, wanted, args.sep)


def _parquet(content: bytes) -> Sheet:
    frame = pd.read_parquet(io.BytesIO(content))
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = (frame.reset_index(levels) if levels else frame).rename(columns=str)
    return Sheet(frame.set_axis(range(1, len(frame) + 1)), [])


def _workbook(content: bytes, wanted: Sequence[str], name: str | None) -> Sheet:
    try:
        book = pd.ExcelFile(io.BytesIO(content), engine="openpyxl")
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError):
        raise ValueError("the file is not a whole xlsx workbook; save it as .xlsx or CSV") from None
    with book:
        names = book.sheet_names
        if name is not None and name not in names:
            raise ValueError(f"there is no sheet {name!r}; the workbook has {', '.join(names)}")
        values = book.parse(name or names[0], header=None, dtype=object, na_filter=False)
    grid = values.map(lambda value: "" if pd.isna(value) else str(value).strip())
    start = find_start(grid.head(HEADER_ROWS).to_numpy().tolist(), wanted)
    notes = []
    if name is None and len(names) > 1:
        notes.append(f"Read the sheet {names[0]}; --sheet chooses among {', '.join(names)}.")
    has_fractions = any(isinstance(value, float) for value in values.to_numpy().flat)
    cells = named(grid.set_axis(grid.index + 1).iloc[start.row :], start.is_header)
    return Sheet(cells, notes, "." if has_fractions else None)


def _delimited(text: str, wanted: Sequence[str], given: str | None) -> Sheet:
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"line {line} holds a NUL character; remove it, or name the encoding with --encoding"
        )
    lines = io.StringIO(text, newline=None).read().split("\n")
    separator, start = _layout(lines, wanted, given)
    body = lines[start.row + 1 :]
    comments = sum(bool(_COMMENT.match(line)) for line in body)
    # Comments become empty rows, so that every row keeps its number.
    body = ["" if _COMMENT.match(line) or line.isspace() else line for line in body]
    grid = _grid([_uncommented(lines[start.row]), *body], separator)
    cells = named(grid.set_axis(grid.index + start.row + 1), start.is_header)
    if separator == " " and (short := cells.iloc[:, -1] == "").any():
        raise ValueError(
            f"row {short.idxmax()} has fewer than the {cells.shape[1]} columns "
            f"({', '.join(cells.columns)}), and spaces cannot show which is empty; write NA there"
        )
    notes = [f"Skipped {comments:,} comment line{'s' * (comments > 1)}."] if comments else []
    return Sheet(cells, notes, None, separator)


def _layout(lines: list[str], wanted: Sequence[str], given: str | None) -> tuple[str, Start]:
    """The separator that reveals most of the `wanted` names, and where the table then starts."""
    given = _SEPARATOR_NAMES.get(given or "", given)
    if given is not None and len(given) != 1:
        raise ValueError(f"--sep takes one character, 'tab' or 'space', not {given!r}")
    starts = {
        separator: find_start([_fields(line, separator) for line in lines[:HEADER_ROWS]], wanted)
        for separator in ([given] if given else _SEPARATORS)
    }

    def merit(separator: str) -> tuple[int, bool, bool]:
        start = starts[separator]
        sample = lines[start.row : start.row + 20]
        widths = {len(_fields(line, separator)) for line in sample if line.strip()}
        divides = min(widths, default=0) > 1
        # In `1,5;2,5` both divide the rows evenly, and the semicolon is the likelier one.
        return start.matches, divides and separator in "\t;", divides and len(widths) == 1

    best = max(starts, key=merit)
    return best, starts[best]


def _grid(lines: list[str], separator: str) -> pd.DataFrame:
    """The cells of the lines as text, with short rows padded."""
    spaced = separator == " "
    width = max(len(line.split(None if spaced else separator)) for line in lines)
    try:
        grid = pd.read_csv(
            io.StringIO("\n".join(lines) + "\n"),
            sep=r"\s+" if spaced else separator,
            names=range(width or 1),
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            index_col=False,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"the table is malformed ({error}); look for a stray quote") from None
    return grid.fillna("").apply(lambda column: column.str.strip())


def _uncommented(line: str) -> str:
    """NumPy and gnuplot write their header as a comment."""
    return re.sub(r"^\s*#+ *(?=[^\W\d]|\")", "", line)


def _fields(line: str, separator: str) -> list[str]:
    line = _uncommented(line)
    line = " ".join(line.split()) if separator == " " else line
    try:
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in row]
