"""Where a table starts among a file's rows, and what its columns are called."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

HEADER_ROWS = 500  # how far down a header is looked for
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,]*([eE][-+]?\d+)?|nan|", re.I)


class Start(NamedTuple):
    row: int  # the table's first
    is_header: bool
    matches: int  # how many of the wanted names it holds


def positions_of(names: Sequence[str], wanted: str) -> list[int]:
    """The positions that `wanted` may mean: by its exact name, else in any case, else by number."""
    if exact := [i for i, name in enumerate(names) if name == wanted]:
        return exact
    if alike := [i for i, name in enumerate(names) if _folded(name) == _folded(wanted)]:
        return alike
    return [int(wanted) - 1] if wanted.isdecimal() and 0 < int(wanted) <= len(names) else []


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_start(rows: list[list[str]], wanted: Sequence[str]) -> Start:
    """The row with most of the `wanted` names, or else the first that is as full as the table."""
    names = {_folded(name) for name in wanted if not name.isdecimal()}
    filled = [sum(map(bool, row)) for row in rows]
    if not any(filled):
        raise ValueError("the file is empty; give a table with a header and rows of numbers")
    matches = [len(names.intersection(map(_folded, row))) for row in rows]
    if best := max(matches):
        # Export details above a table may mention the same names, on shorter rows or in comments.
        candidates = [i for i, count in enumerate(matches) if count == best]
        first = next((i for i in candidates if _heads_data(rows, i)), candidates[0])
        return Start(first, True, best)
    usual = max(set(filled) - {0}, key=lambda width: (filled.count(width), width))
    full = [i for i, count in enumerate(filled) if count >= usual]
    first = next((i for i in full if _is_data(rows[i]) or _heads_data(rows, i)), full[0])
    return Start(first, not _is_data(rows[first]), 0)


def _is_data(row: Sequence[str]) -> bool:
    return sum(bool(cell and _NUMBER.fullmatch(cell)) for cell in row) >= 2


def _heads_data(rows: list[list[str]], index: int) -> bool:
    """Whether the next row that is not empty holds numbers, or begins as a date does."""
    below = next((row for row in rows[index + 1 :] if any(row)), [])
    return _is_data(below) or (len(below) > 1 and below[0][:1].isdigit())


def named(grid: pd.DataFrame, has_header: bool) -> pd.DataFrame:
    """The rows that are not empty, under the names in the first row or else the numbers from 1."""
    top = grid.iloc[0].tolist()
    grid = grid.iloc[1:] if has_header else grid
    filled = grid != ""
    width = max(i for i, cell in enumerate(top) if cell) + 1
    if (beyond := filled.iloc[:, width:].any(axis=1)).any():
        raise ValueError(
            f"row {beyond.idxmax()} has more cells than the first row's {width} "
            f"({', '.join(top[:width])}); name each column, and quote cells with separators"
        )
    names = [cell if has_header and cell else str(i + 1) for i, cell in enumerate(top[:width])]
    return grid.loc[filled.any(axis=1)].iloc[:, :width].set_axis(names, axis=1)
