"""A table's columns as numbers, with the rows of each group together."""

import difflib
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxfit.adapters.times import TimeAxis, time_axis
from jaxfit.model.formula import Formula
from jaxfit.model.model import Model, ModelLike


class Table(NamedTuple):
    """The columns of a call. `y`, `sigma`, `order` and each of `x` are `(rows,)`."""

    x: tuple[np.ndarray, ...]
    y: np.ndarray
    sigma: np.ndarray | None
    groups: pd.Index | None
    offsets: np.ndarray  # group i is rows offsets[i] to offsets[i + 1]
    order: np.ndarray  # the row of the frame that each came from
    columns: list[Hashable]  # of x
    others: set[Hashable]  # the numeric columns that are not in x
    time: dict[Hashable, TimeAxis]

    @property
    def x_labels(self) -> tuple[str, ...]:
        return tuple(f"{c} ({self.time[c]})" if c in self.time else str(c) for c in self.columns)

    def model(self, model: ModelLike) -> ModelLike:
        """A formula with its variables called by column name, or else x, or x1, x2, ..."""
        if not isinstance(model, str):
            return model
        names = Formula(model).names
        labels = [str(column) for column in self.columns]
        variables = []
        for index, label in enumerate(labels):
            alias = f"x{index + 1}" if len(labels) > 1 else "x"
            by_alias = alias in names and alias not in labels
            if by_alias and label in names:
                raise ValueError(
                    f"the formula uses both {label} and {alias}, which are the same column; "
                    "use one for the variable, and another name for a parameter"
                )
            variables.append(alias if by_alias else label)
        built = Model(model, variables=variables)
        if doubtful := [name for name in built.names if name in self.others]:
            warnings.warn(
                f"{doubtful[0]} is fitted as a parameter, although a column has that name. "
                "If it is a predictor, add it to x; if not, rename it.",
                stacklevel=3,
            )
        return built


def read_table(
    frame: Any,
    x: Any,
    y: Hashable,
    by: Any = None,
    sigma: Any = None,
    where: Any = None,
    time_unit: str = "days",
    time_origin: Any = None,
) -> Table:
    if not isinstance(frame, pd.DataFrame):
        frame = frame.to_pandas() if hasattr(frame, "to_pandas") else pd.DataFrame(frame)
    if not len(frame):
        raise ValueError("the table has no rows; check the filter or the file that made it")
    if not (columns := _names(frame, x)):
        raise ValueError("x names no column; give the column of the predictor")
    predictors, time = [], {}
    for name in columns:
        column = find_column(frame, name, "x")
        if axis := time_axis(column, time_unit, time_origin):
            time[name] = axis
        predictors.append(axis.numbers(column) if axis else as_numbers(column))
    values = as_numbers(find_column(frame, y, "y"))
    if where is not None:
        used = _per_row(frame, where, "where")
        if pd.api.types.infer_dtype(used) != "boolean":
            raise TypeError(f"where must be boolean, True for rows to use, not {used.dtype}")
        values = np.where(used.to_numpy(bool, na_value=False), values, np.nan)
    keys = [find_column(frame, name, "by") for name in _names(frame, by)]
    groups, offsets, order = _group(keys, len(frame))
    if sigma is not None:
        sigma = as_numbers(_per_row(frame, sigma, "sigma"))[order]
    others = {name for name, dtype in frame.dtypes.items() if dtype.kind in "iuf"} - set(columns)
    sorted_x = tuple(each[order] for each in predictors)
    return Table(sorted_x, values[order], sigma, groups, offsets, order, columns, others, time)


def _names(frame: pd.DataFrame, names: Any) -> list[Any]:
    """One name or several, as a list. A tuple may be one name, under several levels of header."""
    if isinstance(names, list | pd.Index) or (isinstance(names, tuple) and names not in frame):
        return list(names)
    return [] if names is None else [names]


def find_column(frame: pd.DataFrame, name: Any, argument: str) -> pd.Series:
    """The column or the index level of this name."""
    if not pd.api.types.is_hashable(name):
        raise TypeError(f"{argument} must be the name of a column; for arrays, use jaxfit.fit")
    if name in frame.columns:
        if (column := frame[name]).ndim > 1:
            raise ValueError(f"{argument}: several columns are called {name!r}; rename them")
        return column
    if name is not None and name in frame.index.names:
        return pd.Series(frame.index.get_level_values(name), frame.index)
    known = [*map(str, frame.columns), *(str(n) for n in frame.index.names if n is not None)]
    hint = did_you_mean(str(name), known)
    raise ValueError(f"{argument}={name!r} is not a column; {hint}the table has {', '.join(known)}")


def did_you_mean(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, 1)
    return f"did you mean {close[0]!r}? " if close else ""


def _per_row(frame: pd.DataFrame, value: Any, argument: str) -> pd.Series:
    """The column that `value` names, or else `value` itself under the table's index."""
    if isinstance(value, str) or (np.isscalar(value) and value in frame.columns):
        return find_column(frame, value, argument)
    if isinstance(value, pd.Series) and not value.index.equals(frame.index):
        if value.index.has_duplicates or not frame.index.isin(value.index).all():
            raise ValueError(f"{argument}'s index is not the table's; pass a column or an array")
    elif np.shape(value) not in ((), (len(frame),)):
        raise ValueError(
            f"{argument} has shape {np.shape(value)}; give one value for each of {len(frame)} rows"
        )
    return pd.Series(value, frame.index, name=argument)


def as_numbers(column: pd.Series) -> np.ndarray:
    kind = column.dtype.kind
    if kind in "biufc":
        return column.to_numpy(complex if kind == "c" else float, na_value=np.nan)
    # NaN does not fit among times, which are refused below.
    cells = column.to_numpy(object) if kind in "Mm" else column.to_numpy(object, na_value=np.nan)
    try:
        return cells.astype(float)
    except (TypeError, ValueError):
        row = int(np.argmax(pd.isna(pd.to_numeric(cells, errors="coerce")) & pd.notna(cells)))
        raise ValueError(
            f"column {column.name!r} holds {cells[row]!r} at row {column.index[row]}, which is "
            "not a number; correct it, or convert the column with pd.to_numeric or pd.to_datetime"
        ) from None


def _group(keys: list[pd.Series], count: int) -> tuple[pd.Index | None, np.ndarray, np.ndarray]:
    """The `groups`, `offsets` and `order` of a `Table` with `count` rows."""
    if not keys:
        return None, np.array([0, count]), np.arange(count)
    grouped = keys[0].groupby(keys if len(keys) > 1 else keys[0], dropna=False, observed=True)
    sizes = grouped.size()
    # NumPy's stable sort of 16-bit integers is a radix sort, several times faster than its others.
    codes = grouped.ngroup().to_numpy(np.min_scalar_type(len(sizes)))
    offsets = np.append(0, np.cumsum(sizes.to_numpy(int)))
    return sizes.index, offsets, np.argsort(codes, kind="stable")
