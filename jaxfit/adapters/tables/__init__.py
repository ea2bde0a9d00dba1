"""`fit_table`: one fit for each group of a long table."""

from collections.abc import Hashable
from typing import Any

from jaxfit.adapters.tables.by_group import aligned, aligned_starts
from jaxfit.adapters.tables.columns import read_table
from jaxfit.adapters.tables.result import TableFit
from jaxfit.fitting import fit_data
from jaxfit.inputs.data import ragged_data, read_data
from jaxfit.model.model import ModelLike, as_model
from jaxfit.results.fit import Fit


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
        p0 = aligned_starts(p0, table.groups, model)
        for name in options.keys() & {"fixed", "bounds", "scale"}:
            options[name] = aligned(options[name], table.groups, name)
    data.x_labels, data.y_label = table.x_labels, str(y)
    fit = fit_data(model, data, p0, **options)
    fit.groups = table.groups
    return TableFit(fit, table.columns, table.time)
