"""`jaxfit landscape`."""

import argparse
from typing import Any

import numpy as np
import pandas as pd

from jaxfit.adapters.tables.columns import Table, read_table
from jaxfit.cli import compile_cache, options, reading, writing
from jaxfit.cli.terminal import Exit, printable, tell
from jaxfit.inputs.rows import RaggedRows
from jaxfit.results.landscape import Landscape
from jaxfit.sweep import landscape

_MAX_MINIMA = 10  # in the report; --json has them all


def run(args: argparse.Namespace) -> Exit:
    writing.check_targets(args)
    model: Any = options.read_model(args.model)
    grid = options.named(args.grid, "--grid", options.steps, "slope=0:20:400")
    keywords = options.common(args)
    source = reading.read(args)
    arrays = source.arguments
    groups = None
    if isinstance(source, reading.Columns):
        table = read_table(**source.arguments)
        model = table.model(model)
        arrays = _arrays(table)
        groups = table.groups
        source.notes.extend(f"{name} is measured in {axis}." for name, axis in table.time.items())
    if args.plot and (args.by or arrays["y"].ndim > 1):
        raise ValueError("--plot draws the landscape of one data set; give just one, or use --out")
    if not args.no_cache:
        compile_cache.enable()
    found = landscape(model, grid=grid, **arrays, **keywords)

    labels = writing.label_columns(groups, found.shape)
    best = pd.DataFrame({name: np.ravel(values) for name, values in found.best.items()})
    grid_axes = tuple(range(len(found.shape), found.rss.ndim))
    lowest = pd.DataFrame(
        {name: np.ravel(getattr(found, name).min(grid_axes)) for name in ("rss", "rmse")}
    )
    _warn_of_edges(found)
    writing.save(args, lambda: _table(found, labels), found.plot)
    if args.json:
        results = _document(found, labels, best, lowest)
        writing.print_json({"model": args.model, "axes": found.axes, **results}, source)
    else:
        points = writing.shown(writing.labelled(labels, best, lowest), labels.shape[1])
        title = printable(repr(found).split("\n")[0])
        writing.print_report(source, title, f"Lowest grid point:\n{points}", _other_minima(found))
    if failed := np.count_nonzero(~np.isfinite(lowest["rss"])):
        tell("warning", f"{failed:,} data sets are finite at no grid point; check them, and --grid")
    return Exit.FAILED_FITS if failed else Exit.SUCCESS


def _arrays(table: Table) -> dict[str, Any]:
    """A table as the arrays of `landscape`: groups become rows, padded with missing points."""

    def rows(values: Any, label: str = "") -> Any:
        if table.groups is None:
            return pd.Series(values, name=label)
        return RaggedRows(values, table.offsets)[:]

    x = tuple(map(rows, table.x, table.x_labels))
    sigma = None if table.sigma is None else rows(table.sigma)
    return {"x": x if len(x) > 1 else x[0], "y": rows(table.y), "sigma": sigma}


def _document(
    found: Landscape, labels: pd.DataFrame, best: pd.DataFrame, lowest: pd.DataFrame
) -> dict[str, Any]:
    """The JSON of one landscape, or a list of them. The frames have a row for each."""
    rows = zip(best.to_dict("records"), lowest.to_dict("records"), strict=True)
    records = [{"best": point, **errors} for point, errors in rows]
    if not found.shape:
        return {**records[0], "minima": found.minima()}
    groups = zip(labels.to_dict("records"), records, strict=True)
    return {"landscapes": [{"group": label, **record} for label, record in groups]}


def _other_minima(found: Landscape) -> str:
    minima = [] if found.shape else found.minima()
    if len(minima) < 2:
        return ""
    listed = writing.shown(pd.DataFrame(minima[:_MAX_MINIMA]), 0)
    return f"{len(minima):,} local minima, from the lowest:\n{listed}"


def _warn_of_edges(found: Landscape) -> None:
    for name, values in found.axes.items():
        if len(values) > 2 and np.isin(found.best[name], (values.min(), values.max())).any():
            tell("warning", f"the lowest point is at an end of the range of {name}; widen --grid")


def _table(found: Landscape, labels: pd.DataFrame) -> pd.DataFrame:
    """A row for each grid point of each data set, after the data set's labels."""
    points = found.to_dataframe().iloc[:, len(found.shape) :]
    return writing.labelled(labels.loc[labels.index.repeat(len(points) // len(labels))], points)
