"""`fit_table`: one fit for each group of a long table."""

import difflib
import warnings
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxfit.adapters.times import TimeAxis, time_axis
from jaxfit.fitting import fit_data
from jaxfit.inputs.data import ragged_data, read_data
from jaxfit.model.formula import Formula
from jaxfit.model.model import Model, ModelLike, as_model
from jaxfit.results.fit import Fit


class _GroupValues(dict[str, Any]):
    """Arrays by name that remember their groups, so that another table can match them by label."""

    groups: pd.Index | None = None


class TableFit(Fit):
    """A `Fit` that also knows its table's columns.

    Attributes:
        time: for each x column of dates or durations, its `unit` and `origin`.
    """

    def __init__(self, fit: Fit, columns: Sequence[Hashable], time: dict[Hashable, TimeAxis]):
        vars(self).update(vars(fit))
        self._columns, self.time = columns, time

    @cached_property
    def params(self) -> dict[str, Any]:
        """The fitted values by name, in the order of `groups`."""
        values = _GroupValues(super().params)
        values.groups = self.groups if len(self.shape) == 1 else None
        return values

    def group(self, label: Any) -> "TableFit":
        """The fit with this label. Unlike `fit[3]`, an integer is a label and not a position."""
        if self.groups is None or not self.shape:
            raise TypeError("this is a single fit; pass by= to fit_table for one fit per group")
        return self[self.groups.get_loc(label)]

    def predict(self, x: Any) -> Any:
        """The model at `x`: numbers, dates, or a table with the x columns. A row for each group."""
        return super().predict(self._new_x(x))

    def band(self, x: Any, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        """As `Fit.band`, at any x that `predict` takes."""
        return super().band(self._new_x(x), *arguments, **options)

    def summary(self) -> str:
        notes = [f"{column} is measured in {axis}." for column, axis in self.time.items()]
        return "\n".join([super().summary(), *notes])

    def __getitem__(self, key: Any) -> "TableFit":
        return TableFit(super().__getitem__(key), self._columns, self.time)

    def _new_x(self, x: Any) -> Any:
        several = len(self._columns) > 1
        if isinstance(x, pd.DataFrame | Mapping):
            parts = [x[column] for column in self._columns]
        else:
            parts = list(x) if several and np.iterable(x) else [x]
        if len(parts) != len(self._columns):
            return x  # the base class says what is wrong
        parts = [
            self.time[column].numbers(part) if column in self.time else part
            for column, part in zip(self._columns, parts, strict=True)
        ]
        return tuple(parts) if several else parts[0]


def fit_table(
    model: ModelLike,
    frame: Any,
    x: Any,
    y: Hashable,
    by: Any = None,
    p0: Any = None,
    *,
    sigma: Any = None,
    where: Any = None,
    time_unit: str = "days",
    time_origin: Any = None,
    **options: Any,
) -> TableFit:
    """Fit a model to each group of a long table, or with no `by` to the whole of it.

    Args:
        model: as for `fit`. A formula may call its variables by their column names.
        frame: a DataFrame, a dict of columns, or an Arrow or Polars table.
        x: a column, or a list of them, which reaches a function as a tuple.
        y: a column. A row whose x or y is missing is left out.
        by: a column or a list. Groups are sorted, and a missing label is a label of its own.
        p0: as for `fit`, or an earlier result of `fit_table`.
        sigma, where: a column, or an array with a value for each row.
        time_unit: what dates and durations in x are counted in, from "microseconds" to "years".
        time_origin: the date at which x is 0, for all groups; the earliest by default.
        options: the other keywords of `fit`.

    A value in `p0`, `bounds`, `fixed` or `scale` may differ by group. A Series, a dict or the rows
    of a DataFrame are matched by label; a plain array is in the order of the result's `groups`.

    >>> table = {"t": [0, 1, 2, 0, 1], "v": [1, 3, 5, 4, 3], "well": list("aaabb")}
    >>> fit_table("k*t", table, x="t", y="v", by="well").params["k"].round(1)
    array([2.6, 3. ])
    """
    if "axis" in options:
        raise TypeError("a table's points are its rows, so there is no axis; name groups with by=")
    table = read_table(frame, x, y, by, sigma, where, time_unit, time_origin)
    if isinstance(p0, Fit):
        p0 = p0.params
    model = as_model(table.model(model), p0, options.get("fixed"))
    several = len(table.x) > 1
    if table.groups is None:
        data = read_data(table.x if several else table.x[0], table.y, table.sigma)
    else:
        data = ragged_data(table.x, table.y, table.sigma, table.offsets, several)
        data.order = table.order
        p0 = _starts(p0, table.groups, model)
        for name in options.keys() & {"fixed", "bounds", "scale"}:
            options[name] = _aligned(options[name], table.groups, name)
    data.x_labels, data.y_label = table.x_labels, str(y)
    fit = fit_data(model, data, p0, **options)
    fit.groups = table.groups
    return TableFit(fit, table.columns, table.time)


class Table(NamedTuple):
    """The columns of a call as numbers, with the rows of each group together."""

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
        names, count = Formula(model).names, len(self.columns)
        labels = [str(column) for column in self.columns]
        variables = []
        for index, label in enumerate(labels):
            alias = f"x{index + 1}" if count > 1 else "x"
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
        column = _column(frame, name, "x")
        if axis := time_axis(column, time_unit, time_origin):
            time[name] = axis
        predictors.append(axis.numbers(column) if axis else _numbers(column))
    values = _numbers(_column(frame, y, "y"))
    if where is not None:
        used = _per_row(frame, where, "where")
        if pd.api.types.infer_dtype(used) != "boolean":
            raise TypeError(f"where must be boolean, True for rows to use, not {used.dtype}")
        values = np.where(used.to_numpy(bool, na_value=False), values, np.nan)
    groups, offsets, order = _group(
        [_column(frame, n, "by") for n in _names(frame, by)], len(frame)
    )
    if sigma is not None:
        sigma = _numbers(_per_row(frame, sigma, "sigma"))[order]
    others = {name for name, dtype in frame.dtypes.items() if dtype.kind in "iuf"} - set(columns)
    sorted_x = tuple(each[order] for each in predictors)
    return Table(sorted_x, values[order], sigma, groups, offsets, order, columns, others, time)


def _names(frame: pd.DataFrame, names: Any) -> list[Any]:
    if isinstance(names, list | pd.Index) or (isinstance(names, tuple) and names not in frame):
        return list(names)
    return [] if names is None else [names]


def _column(frame: pd.DataFrame, name: Any, argument: str) -> pd.Series:
    if not pd.api.types.is_hashable(name):
        raise TypeError(f"{argument} must be the name of a column; for arrays, use jaxfit.fit")
    if name in frame.columns:
        if (column := frame[name]).ndim > 1:
            raise ValueError(f"{argument}: several columns are called {name!r}; rename them")
        return column
    if name is not None and name in frame.index.names:
        return pd.Series(frame.index.get_level_values(name), frame.index)
    known = [*map(str, frame.columns), *(str(n) for n in frame.index.names if n is not None)]
    hint = "".join(f"did you mean {n!r}? " for n in difflib.get_close_matches(str(name), known, 1))
    raise ValueError(f"{argument}={name!r} is not a column; {hint}the table has {', '.join(known)}")


def _per_row(frame: pd.DataFrame, value: Any, argument: str) -> pd.Series:
    if isinstance(value, str) or (np.isscalar(value) and value in frame.columns):
        return _column(frame, value, argument)
    if isinstance(value, pd.Series) and not value.index.equals(frame.index):
        if value.index.has_duplicates or not frame.index.isin(value.index).all():
            raise ValueError(f"{argument}'s index is not the table's; pass a column or an array")
    elif np.shape(value) not in ((), (len(frame),)):
        raise ValueError(
            f"{argument} has shape {np.shape(value)}; give one value for each of {len(frame)} rows"
        )
    return pd.Series(value, frame.index, name=argument)


def _numbers(column: pd.Series) -> np.ndarray:
    kind = column.dtype.kind
    if kind in "biufc":
        return column.to_numpy(complex if kind == "c" else float, na_value=np.nan)
    cells = (
        column.to_numpy(object, na_value=np.nan) if kind not in "Mm" else column.to_numpy(object)
    )
    try:
        return cells.astype(float)
    except (TypeError, ValueError):
        row = int(np.argmax(pd.isna(pd.to_numeric(cells, errors="coerce")) & pd.notna(cells)))
        raise ValueError(
            f"column {column.name!r} holds {cells[row]!r} at row {column.index[row]}, which is "
            "not a number; correct it, or convert the column with pd.to_numeric or pd.to_datetime"
        ) from None


def _group(keys: list[pd.Series], count: int) -> tuple[pd.Index | None, np.ndarray, np.ndarray]:
    if not keys:
        return None, np.array([0, count]), np.arange(count)
    grouped = keys[0].groupby(keys if len(keys) > 1 else keys[0], dropna=False, observed=True)
    sizes = grouped.size()
    # NumPy's stable sort of 16-bit integers is a radix sort, several times faster than its others.
    codes = grouped.ngroup().to_numpy(np.min_scalar_type(len(sizes)))
    return (
        sizes.index,
        np.append(0, np.cumsum(sizes.to_numpy(int))),
        np.argsort(codes, kind="stable"),
    )


def _starts(p0: Any, groups: pd.Index, model: Model) -> Any:
    """p0 by group. A group that has no start, or a failed fit's NaN, takes the others' median."""
    if isinstance(p0, pd.DataFrame) and p0.columns.isin(model.names).any():
        p0 = p0.loc[:, p0.columns.isin([*model.names, *groups.names])]
    p0 = _aligned(p0, groups, "p0")
    if not isinstance(p0, dict):
        return p0
    for name, values in p0.items():
        if isinstance(values, np.ndarray) and values.dtype.kind == "f":
            known = np.isfinite(values)
            p0[name] = np.where(known, values, np.median(values[known])) if known.any() else None
    return p0


def _aligned(value: Any, groups: pd.Index, argument: str) -> Any:
    """An option of `fit`, with whatever in it is labelled by group put in the order of `groups`."""
    if isinstance(value, _GroupValues) and value.groups is not None:
        value = pd.DataFrame(value, value.groups)
    if isinstance(value, pd.DataFrame) and set(groups.names) <= set(value.columns):
        value = value.set_index(list(groups.names))
    if argument == "scale":
        return _by_label(value, groups, argument)
    if isinstance(value, pd.DataFrame | Mapping):
        return {k: _by_label(v, groups, f"{argument}[{k!r}]") for k, v in value.items()}
    if isinstance(value, tuple | list) and any(isinstance(v, pd.DataFrame) for v in value):
        raise TypeError(f"give {argument} by name, such as {{'tau': (low['tau'], high['tau'])}}")
    return value


def _by_label(value: Any, groups: pd.Index, argument: str) -> Any:
    if isinstance(value, Mapping):
        value = pd.Series(value)
    if argument.startswith("bounds") and isinstance(value, tuple | list):
        return tuple(_by_label(side, groups, argument) for side in value)
    if not isinstance(value, pd.Series):
        return value
    if value.index.has_duplicates:
        twice = value.index[value.index.duplicated()][0]
        raise ValueError(f"{argument} has the label {twice!r} twice; give one value for each group")
    wanted, levels = groups, list(value.index.names)
    if groups.nlevels > 1 and set(levels) <= set(groups.names):  # some of `by`, in any order
        wanted = groups.to_frame(index=False).set_index(levels).index
    found = np.full(len(groups), -1)
    if wanted.nlevels == value.index.nlevels:
        found = value.index.get_indexer(wanted)
    if (found < 0).all() or ((found < 0).any() and not argument.startswith("p0")):
        raise ValueError(
            f"{argument} has no value for the group {groups[int(found.argmin())]!r}; "
            f"label it by {', '.join(map(str, groups.names))}, with a value for each group"
        )
    if value.dtype == object and all(isinstance(pair, tuple | list) for pair in value):
        sides = np.array(value.tolist(), float)[found].T  # None becomes NaN
        return tuple(np.where(np.isnan(sides), [[-np.inf], [np.inf]], sides))
    return np.where(found < 0, np.nan, _numbers(value.rename(argument))[found])
