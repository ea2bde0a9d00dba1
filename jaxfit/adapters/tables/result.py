"""The result of `fit_table`."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxfit.adapters.tables.by_group import GroupValues
from jaxfit.adapters.tables.columns import find_column
from jaxfit.adapters.times import TimeAxis
from jaxfit.results.fit import Fit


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
        values = GroupValues(super().params)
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
        """`x` as the model takes it: the columns picked from a table, and times as numbers."""
        several = len(self._columns) > 1
        if isinstance(x, pd.DataFrame):
            parts = [find_column(x, column, "x") for column in self._columns]
        elif isinstance(x, Mapping):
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
