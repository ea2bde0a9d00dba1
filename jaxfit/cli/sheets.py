"""A file's table as named columns, with each row under its number in the file."""

import argparse
import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

_SEPARATORS = (",", "\t", ";", "|", " ")
_HEADER_ROWS = 500  # how far down a header is looked for
_COMMENT = re.compile(r"\s*(#(\s|#|$)|```)")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?|nan|", re.I)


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


def find_column(names: Sequence[str], wanted: str) -> list[int]:
    """The positions that `wanted` may mean: by its exact name, else in any case, else by number."""
    return (
        [i for i, name in enumerate(names) if name == wanted]
        or [i for i, name in enumerate(names) if _folded(name) == _folded(wanted)]
        or ([int(wanted) - 1] if wanted.isdecimal() and 0 < int(wanted) <= len(names) else [])
    )


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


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
    first, named = _header(grid.head(_HEADER_ROWS).to_numpy().tolist(), wanted)[1:]
    notes = []
    if name is None and len(names) > 1:
        notes.append(f"Read the sheet {names[0]}; --sheet chooses among {', '.join(names)}.")
    has_fractions = any(isinstance(value, float) for value in values.to_numpy().flat)
    cells = _named(grid.set_axis(grid.index + 1).iloc[first:], named)
    return Sheet(cells, notes, "." if has_fractions else None)


def _delimited(text: str, wanted: Sequence[str], given: str | None) -> Sheet:
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(
            f"line {line} holds a NUL character; remove it, or name the encoding with --encoding"
        )
    given = {"tab": "\t", "\\t": "\t", "space": " "}.get(given or "", given)
    if given is not None and len(given) != 1:
        raise ValueError(f"--sep takes one character, 'tab' or 'space', not {given!r}")
    lines = io.StringIO(text, newline=None).read().split("\n")
    found = {
        separator: _header([_fields(line, separator) for line in lines[:_HEADER_ROWS]], wanted)
        for separator in ([given] if given else _SEPARATORS)
    }
    separator = max(found, key=lambda each: (found[each][0], _splits(lines, found[each][1], each)))
    _, first, named = found[separator]

    body = [
        line if line.strip() and not _COMMENT.match(line) else "" for line in lines[first + 1 :]
    ]
    comments = sum(bool(line.strip()) for line in lines[first + 1 :]) - sum(map(bool, body))
    body.insert(0, _uncommented(lines[first]))
    spaced = separator == " "
    try:
        grid = pd.read_csv(
            io.StringIO("\n".join(body) + "\n"),
            sep=r"\s+" if spaced else separator,
            names=range(max(len(x.split(None if spaced else separator)) for x in body) or 1),
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            index_col=False,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"the table is malformed ({error}); look for a stray quote") from None
    grid = grid.fillna("").apply(lambda column: column.str.strip())
    cells = _named(grid.set_axis(grid.index + first + 1), named)
    if spaced and (short := cells.iloc[:, -1] == "").any():
        raise ValueError(
            f"row {short.idxmax()} has fewer than the {cells.shape[1]} columns "
            f"({', '.join(cells.columns)}), and spaces cannot show which is empty; write NA there"
        )
    notes = [f"Skipped {comments:,} comment line{'s' * (comments > 1)}."] if comments else []
    return Sheet(cells, notes, None, separator)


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


def _splits(lines: Sequence[str], first: int, separator: str) -> tuple[bool, bool]:
    """Whether the separator divides the table. In `1,5;2,5` the semicolon is the likelier one."""
    widths = {len(_fields(line, separator)) for line in lines[first : first + 20] if line.strip()}
    divides = min(widths, default=0) > 1
    return divides and separator in "\t;", divides and len(widths) == 1


def _header(rows: list[list[str]], wanted: Sequence[str]) -> tuple[int, int, bool]:
    """How many of the names were found, the table's first row, and whether that is a header."""
    names = {_folded(name) for name in wanted if not name.isdecimal()}
    filled = [sum(map(bool, row)) for row in rows]
    if not any(filled):
        raise ValueError("the file is empty; give a table with a header and rows of numbers")
    matches = [len(names.intersection(map(_folded, row))) for row in rows]
    if best := max(matches):
        # Export details above a table may mention the same names, on shorter rows or in comments.
        candidates = [i for i, count in enumerate(matches) if count == best]
        return best, next((i for i in candidates if _heads_data(rows, i)), candidates[0]), True
    usual = max(sorted(set(filled) - {0}, reverse=True), key=filled.count)
    full = [i for i, count in enumerate(filled) if count >= usual]
    first = next((i for i in full if _is_data(rows[i]) or _heads_data(rows, i)), full[0])
    return 0, first, not _is_data(rows[first])


def _is_data(row: Sequence[str]) -> bool:
    return sum(bool(cell and _NUMBER.fullmatch(cell)) for cell in row) >= 2


def _heads_data(rows: list[list[str]], index: int) -> bool:
    below = next((row for row in rows[index + 1 :] if any(row)), [])
    return _is_data(below) or (len(below) > 1 and any(cell[:1].isdigit() for cell in below[:1]))


def _named(grid: pd.DataFrame, has_header: bool) -> pd.DataFrame:
    top = grid.iloc[0].tolist()
    grid = grid.iloc[1:] if has_header else grid
    filled = grid != ""
    width = max(i for i, cell in enumerate(top) if cell) + 1
    if (beyond := filled.iloc[:, width:].any(axis=1)).any():
        raise ValueError(
            f"row {beyond.idxmax()} has more cells than the first row's {width} "
            f"({', '.join(top[:width])}); name each column, and quote cells with separators"
        )
    names = [(has_header and cell) or str(i + 1) for i, cell in enumerate(top[:width])]
    return grid.loc[filled.any(axis=1)].iloc[:, :width].set_axis(names, axis=1)
