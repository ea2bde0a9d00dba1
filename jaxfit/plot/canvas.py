"""What all pictures share: axes, scales, legends, and users' text."""

import math
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.gridspec import GridSpec

DATA, FAILED = "0.4", "#e8384f"
_HIDDEN = "\N{ZERO WIDTH SPACE}"


def literal(text: Any) -> str:
    """`text` in a form that matplotlib does not read as mathematics."""
    return str(text).replace("$", r"\$") if mpl.rcParams["text.parse_math"] else str(text)


def entry(text: Any) -> str:
    """`text` as the label of an artist. Legends skip a label that starts with an underscore."""
    label = literal(text)
    return _HIDDEN + label if label.startswith("_") else label


def legend(ax: Axes, crowded: bool = False, entries: Any = None, **options: Any) -> None:
    """A legend of all that is labelled. Finding the best place is too slow on `crowded` axes."""
    handles, labels = entries or ax.get_legend_handles_labels()
    if handles:
        options = {"loc": "upper right" if crowded else "best", "fontsize": "small", **options}
        options["markerscale"] = 4 if crowded else 1
        for text in ax.legend(handles, labels, **options).get_texts():
            text.set_text(text.get_text().removeprefix(_HIDDEN))


def label(ax: Axes, x: Any, y: Any) -> None:
    ax.set_xlabel(literal(x))
    ax.set_ylabel(literal(y))


def number(value: float, digits: int = 4) -> str:
    """Whole numbers of up to seven figures read better without an exponent."""
    return f"{value:.0f}" if 10**digits - 1 <= abs(value) < 1e7 else f"{value:.{digits}g}"


def assignments(values: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {number(value)}" for name, value in values.items())


def panel(ax: Any) -> Axes:
    return panels(ax, 1, 1)[0]


def panels(
    ax: Any,
    rows: int,
    columns: int,
    size: tuple[float, float] | None = None,
    cells: list[int] | None = None,
    heights: list[float] | None = None,
) -> np.ndarray:
    """A flat array with the axes of some `cells` of a grid, by default of all.

    `ax` is None for a new figure of `size` inches, an `Axes` to divide, or one for each cell.
    """
    cells = list(range(rows * columns)) if cells is None else cells
    if ax is None:
        figure = plt.figure(figsize=size, layout="compressed")
        grid = figure.add_gridspec(rows, columns, height_ratios=heights)
        return np.array([figure.add_subplot(grid[cell]) for cell in cells])
    given = np.ravel(ax)
    if not all(isinstance(each, Axes) for each in given):
        raise TypeError(f"ax must be matplotlib axes, or None for a new figure, not {ax!r}")
    if len(given) == len(cells):
        return given
    if len(given) != 1:
        raise ValueError(
            f"ax holds {len(given)} axes, and this picture has {len(cells)}; "
            "give that many, or a single one"
        )
    return _divided(given[0], rows, columns, cells, heights)


def _divided(
    ax: Any, rows: int, columns: int, cells: list[int], heights: list[float] | None
) -> np.ndarray:
    """The place of `ax` as a grid, of which `ax` itself becomes the first cell."""
    place = ax.get_subplotspec()
    if place is None:
        left, bottom, right, top = ax.get_position().extents
        place = GridSpec(1, 1, ax.figure, left, bottom, right, top)[0]
    managed = ax.figure.get_layout_engine() is not None  # then it makes room for labels itself
    if heights:
        gaps = {"hspace": 0.02 if managed else 0.06}
    else:
        gaps = {} if managed else {"wspace": 0.5, "hspace": 0.4}
    grid = place.subgridspec(rows, columns, height_ratios=heights, **gaps)
    ax.set_subplotspec(grid[cells[0]])
    return np.array([ax, *(ax.figure.add_subplot(grid[cell]) for cell in cells[1:])])


def wrapped_panels(ax: Any, count: int, width: float, height: float) -> np.ndarray:
    """`count` panels in rows, each of this size in inches."""
    widest = 3 if count < 10 else 4
    columns = 2 if count == 4 else min(count, widest)
    rows = math.ceil(count / columns)
    return panels(ax, rows, columns, (width * columns, height * rows), list(range(count)))


def natural_scale(values: np.ndarray) -> dict[str, Any]:
    """Arguments of `set_xscale`: logarithmic where a linear axis would crowd most of the values."""
    values = np.unique(values[np.isfinite(values)])
    positive = values[values > 0]
    if len(positive) >= 4 and values[0] >= 0 and positive[-1] >= 50 * positive[0]:
        low, middle, high = positive[0], np.median(positive), positive[-1]
        log_place = np.log(middle / low) / np.log(high / low)  # the median's, from 0 to 1
        if middle < 0.15 * high and 0.25 < log_place < 0.75:
            # A zero beside them, such as a control dose, has no place on a logarithmic axis.
            return {"value": "log"} if values[0] else {"value": "symlog", "linthresh": low}
    return {"value": "linear"}


def scale_x(ax: Axes, x: np.ndarray, xscale: str | None) -> None:
    """Set the scale that was asked for, or else the natural one if the axes are still untouched."""
    if xscale is not None:
        ax.set_xscale(xscale)
    elif not ax.has_data() and ax.get_xscale() == "linear":
        ax.set_xscale(**natural_scale(x))


def bin_count(values: int) -> int:
    """The bins of a histogram of this many values."""
    return int(np.clip(np.sqrt(values), 8, 60))


def bulk(values: np.ndarray) -> tuple[float, float]:
    """The range of the finite values, without the few that would squeeze the rest together."""
    values = values[np.isfinite(values)]
    if not values.size:
        return 0.0, 1.0
    low, high = np.percentile(values, [2, 98], method="nearest")
    if high > low:
        spread = high - low
        values = values[(values >= low - spread) & (values <= high + spread)]
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-9 * abs(high):  # equal values still need a range to be drawn in
        margin = 0.05 * abs(high) or 0.5
        return low - margin, high + margin
    return low, high
