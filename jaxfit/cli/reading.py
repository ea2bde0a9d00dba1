"""FILE and the options that describe it, as a clean table or as a stack of curves."""

import argparse
import io
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxfit.adapters.tables.columns import did_you_mean
from jaxfit.cli import cells, options
from jaxfit.cli.headers import positions_of
from jaxfit.cli.sheets import Sheet, read_sheet
from jaxfit.cli.terminal import tell

_NPY = b"\x93NUMPY"
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.I)


class Columns(NamedTuple):
    """A table that holds only the columns in use, under the names that the user gave them."""

    arguments: dict[str, Any]  # for `fit_table`: frame, x, y, by, ...
    notes: list[str]
    rows_read: int
    rows_dropped: int


class Stack(NamedTuple):
    arguments: dict[str, Any]  # for `fit`: x, y, sigma and axis
    notes: list[str]


def read(args: argparse.Namespace) -> Columns | Stack:
    if args.file.lower().endswith(".npy"):
        return _stack(_array(args.file), args)
    if args.file == "-" and sys.stdin.isatty():
        raise ValueError("FILE is -, but nothing is piped in; pipe a table, or name a file")
    content = sys.stdin.buffer.read() if args.file == "-" else Path(args.file).read_bytes()
    if content.startswith(_NPY):
        return _stack(_array(io.BytesIO(content)), args)
    wanted = [*args.x, args.y, *args.by, args.sigma]
    names = [part for name in wanted if name for part in {name, *name.split(",")}]
    return _columns(read_sheet(content, names, args), args)


def _columns(sheet: Sheet, args: argparse.Namespace) -> Columns:
    names = list(sheet.cells.columns)
    notes = list(sheet.notes)
    if not args.x or not args.y:
        raise ValueError(f"name the columns with --x and --y; the file has {', '.join(names)}")
    x = _split(args.x, names)
    by = _split(args.by, names)
    measured = [*x, args.y, *([args.sigma] if args.sigma else [])]
    if both := set(by) & set(measured):
        raise ValueError(f"{both.pop()} is both data and in --by; group by another column")
    positions = {name: _position(names, name, notes) for name in [*measured, *by]}
    table = _without_totals(sheet.cells, notes)
    if table.empty:
        raise ValueError("the file has a header but no rows of data; check how it was written")
    frame = pd.DataFrame({name: table.iloc[:, at] for name, at in positions.items()})
    _convert(frame, measured, x, sheet, args)
    for name in by:
        frame[name] = _labels(frame[name], notes)
    dropped = _incomplete(frame[measured], notes)
    # Such rows stay, as missing points, so that a group with nothing left is still reported.
    frame[args.y] = frame[args.y].mask(dropped)
    if args.sigma and not by:  # among groups, it is the status of the one that has it
        sigma = frame[args.sigma]
        cells.refuse(sigma, (sigma <= 0) & ~dropped, "is not a positive sigma; correct it")
    arguments = {"frame": frame, "x": x, "y": args.y, "by": by, "sigma": args.sigma}
    arguments |= {"time_unit": args.time_unit, "time_origin": args.time_origin}
    totals = len(sheet.cells) - len(table)
    return Columns(arguments, notes, len(sheet.cells), int(dropped.sum()) + totals)


def _labels(column: pd.Series, notes: list[str]) -> pd.Series:
    """A column of --by, with word of whatever in it may make a group by mistake."""
    if pd.api.types.infer_dtype(column) == "string":
        column = cells.labels(column)
        if pair := cells.lookalikes(column.cat.categories):
            tell(
                "warning",
                f"column {column.name} has both {pair[0]!r} and {pair[1]!r}, which are separate "
                "groups; if they are one, spell them alike",
            )
    if unlabelled := column.isna().sum():
        notes.append(f"Rows with no {column.name} ({unlabelled:,}) form a group of their own.")
    return column


def _incomplete(frame: pd.DataFrame, notes: list[str]) -> pd.Series:
    """Which rows lack a value."""
    dropped = frame.isna().any(axis=1)
    if dropped.all():
        raise ValueError(f"no row has a value for each of {', '.join(frame)}; check the columns")
    if count := dropped.sum():
        rows = _first(frame.index[dropped], 5)
        notes.append(f"Dropped {count:,} of {len(frame):,} rows for missing values: {rows}.")
    return dropped


def _first(items: Any, most: int) -> str:
    listed = ", ".join(map(str, items[:most]))
    return f"{listed}, ..." if len(items) > most else listed


def _split(words: list[str], names: list[str]) -> list[str]:
    """`a,b` is two columns, unless one has that name."""
    parts = [[word] if positions_of(names, word) else word.split(",") for word in words]
    return list(dict.fromkeys(name.strip() for part in parts for name in part))


def _position(names: list[str], wanted: str, notes: list[str]) -> int:
    found = positions_of(names, wanted)
    if len(found) > 1:
        numbers = " and ".join(str(at + 1) for at in found)
        raise ValueError(f"columns {numbers} are both called {wanted!r}; give the number of one")
    if not found:
        hint = did_you_mean(wanted, names)
        fault = f"there is no column {wanted!r}; {hint}the file has {_first(names, 100)}."
        raise ValueError(" ".join([fault, *notes]))
    return found[0]


def _without_totals(table: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """A spreadsheet's closing Total or Mean row has numbers, and would pass for a point."""
    while len(table) > 1:
        row = table.iloc[-1].tolist()
        at = next((i for i, cell in enumerate(row) if str(cell)), 0)
        if not _TOTAL.fullmatch(str(row[at])) or (table.iloc[:, at] == row[at]).sum() > 1:
            break
        notes.append(f"Dropped row {table.index[-1]}, which is labelled {row[at]!r}.")
        table = table.iloc[:-1]
    return table


def _convert(
    frame: pd.DataFrame, measured: list[str], x: list[str], sheet: Sheet, args: argparse.Namespace
) -> None:
    """Replace the text in the `measured` columns with numbers, or in `x` with times."""
    text = {
        name: cells.present(frame[name], args.missing)
        for name in measured
        if frame[name].dtype.kind not in "biufMm"
    }
    dated = [name for name in x if name in text and cells.are_times(text[name])]
    if args.date_format and not dated and x[0] in text:
        dated = x[:1]
    for name in dated:
        frame[name] = cells.times(text.pop(name), args.date_format)
    mark = sheet.decimal or args.decimal or cells.decimal_mark([*text.values()], sheet.separator)
    for name, column in text.items():
        frame[name] = cells.numbers(column, mark)
    for name in measured:
        if (column := frame[name]).dtype.kind == "f":
            cells.refuse(column, column.isin([np.inf, -np.inf]), "is infinite; correct or clear it")


def _array(source: Any) -> np.ndarray:
    try:
        return np.load(source, mmap_mode="r" if isinstance(source, str) else None)
    except (ValueError, EOFError):
        name = source if isinstance(source, str) else "the input"
        raise ValueError(f"{name} is not a whole array of numbers; write it with np.save") from None


def _stack(y: np.ndarray, args: argparse.Namespace) -> Stack:
    if args.y or args.by:
        raise ValueError("a .npy file is y itself, one fit for each curve; leave out --y and --by")
    if not -y.ndim <= args.axis < y.ndim:
        raise ValueError(
            f"--axis {args.axis} is not an axis of the array, whose shape is {y.shape}"
        )
    count = y.shape[args.axis]
    x = [_values(word, "--x") for word in args.x] or [np.arange(count)]
    for each in x:
        if each.ndim == 1 and len(each) != count:
            raise ValueError(
                f"--x has {len(each)} values, but axis {args.axis} of the array, whose shape is "
                f"{y.shape}, has {count}; correct --x, or name the points' axis with --axis"
            )
    sigma = None if args.sigma is None else _values(args.sigma, "--sigma")
    if sigma is not None and sigma.size == 1:
        sigma = sigma.item()
    notes = [] if args.x else [f"With no --x, the points are at 0, 1, ... {count - 1}."]
    predictors = tuple(x) if len(x) > 1 else x[0]
    return Stack({"x": predictors, "y": y, "sigma": sigma, "axis": args.axis}, notes)


def _values(word: str, option: str) -> np.ndarray:
    if word.lower().endswith(".npy"):
        return _array(word)
    try:
        return options.steps(word)
    except ValueError as error:
        raise ValueError(
            f"{option}: {error}; for a stack give numbers, FROM:TO:COUNT or a .npy file"
        ) from None
