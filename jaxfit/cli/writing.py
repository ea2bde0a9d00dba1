"""Results as JSON, as tables on disk and as pictures."""

import argparse
import contextlib
import json
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxfit.cli.reading import Columns, Stack
from jaxfit.cli.terminal import aligned, printable

_SUFFIXES = {
    "--out": (".csv", ".tsv", ".parquet"),
    "--plot": (".png", ".pdf", ".svg", ".jpg", ".jpeg"),
}
_MAX_SHOWN = 200


def check_targets(args: argparse.Namespace) -> None:
    """Refuse before the work, and not after it, an output that cannot or must not be written."""
    arrays = [word for word in (*args.x, args.sigma or "") if word.lower().endswith(".npy")]
    inputs = [os.stat(name) for name in (args.file, *arrays) if name != "-"]
    if args.file == "-":
        with contextlib.suppress(OSError):  # standard input may be redirected from a file
            inputs.append(os.fstat(sys.stdin.fileno()))
    for option, name in (("--out", args.out), ("--plot", args.plot)):
        if name is None:
            continue
        path = Path(name).resolve()
        if path.exists() and any(os.path.samestat(path.stat(), each) for each in inputs):
            raise ValueError(f"{option} {name} would overwrite the input; choose another name")
        if Path(name).suffix.lower() not in _SUFFIXES[option]:
            raise ValueError(f"{option} {name}: end the name in {', '.join(_SUFFIXES[option])}")
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise ValueError(f"{option} {name} is not a file that can be written; choose another")
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"{option} {name}: its folder is missing or read-only; choose another")


def save(
    args: argparse.Namespace, table: Callable[[], pd.DataFrame], draw: Callable[[], Any]
) -> None:
    """Write --out and --plot. Neither takes its place until both are complete."""
    with contextlib.ExitStack() as pending:
        if args.out:
            _write_table(table(), pending.enter_context(_draft(args.out)))
        if args.plot:
            import matplotlib.pyplot as plt

            plt.switch_backend("Agg")
            figure = np.ravel(draw())[0].figure
            pending.callback(plt.close, figure)
            figure.savefig(pending.enter_context(_draft(args.plot)), dpi=150, bbox_inches="tight")


@contextlib.contextmanager
def _draft(name: str) -> Iterator[Path]:
    """A path to write, which replaces `name` in one step if all goes well."""
    target = Path(name).resolve()
    with tempfile.TemporaryDirectory(prefix=".jaxfit-", dir=target.parent) as folder:
        draft = Path(folder, "draft" + Path(name).suffix.lower())
        yield draft
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def _write_table(table: pd.DataFrame, path: Path) -> None:
    if path.suffix == ".parquet":
        table.to_parquet(path, index=False)
        return
    table = table.apply(lambda column: column.map(_as_text) if column.dtype.kind == "O" else column)
    separator = "\t" if path.suffix == ".tsv" else ","
    table.rename(columns=_as_text).to_csv(path, sep=separator, index=False)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula; an apostrophe keeps it text."""
    if isinstance(cell, str) and re.match(r"\s*[-=+@]", cell):
        return cell if re.fullmatch(r"[-+][\d.]+([eE][-+]?\d+)?", cell) else "'" + cell
    return cell


def label_columns(groups: pd.Index | None, shape: tuple[int, ...]) -> pd.DataFrame:
    """A row for each fit, with its group's labels or its position in the stack."""
    if groups is not None:
        return groups.to_frame(index=False)
    positions = np.indices(shape).reshape(len(shape), math.prod(shape))
    return pd.DataFrame(positions.T, columns=[f"index_{axis}" for axis in range(len(shape))])


def labelled(labels: pd.DataFrame, *results: pd.DataFrame) -> pd.DataFrame:
    """The frames side by side. A label that has the name of a result gets the prefix `group_`."""
    taken = {name for frame in results for name in frame}
    labels = labels.rename(columns=lambda name: f"group_{name}" if name in taken else name)
    return pd.concat([each.reset_index(drop=True) for each in (labels, *results)], axis=1)


def shown(table: pd.DataFrame, labels: int) -> str:
    """A table for the terminal, whose first columns are labels."""
    head = table.head(_MAX_SHOWN if len(table) <= _MAX_SHOWN else 10).astype(object)
    rows = [
        ["(missing)" if i < labels and pd.isna(cell) else cell for i, cell in enumerate(row)]
        for row in head.itertuples(index=False, name=None)
    ]
    rest = len(table) - len(head)
    more = f"\n... and {rest:,} more; --out or --json gives them all" if rest else ""
    return aligned([list(table.columns), *rows], labels) + more


def print_report(source: Columns | Stack, *sections: str) -> None:
    notes = "\n".join(map(printable, source.notes))
    print("\n\n".join(section for section in (*sections, notes) if section))


def print_json(document: dict[str, Any], source: Columns | Stack | None = None) -> None:
    if isinstance(source, Columns):
        document |= {"rows_read": source.rows_read, "rows_dropped": source.rows_dropped}
    if source is not None:
        document["notes"] = source.notes
    print(json.dumps(_plain(document), indent=2, allow_nan=False))


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, np.ndarray | np.number | np.bool_):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, str | int):
        return value
    return None if pd.isna(value) else str(value)
