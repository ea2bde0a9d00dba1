"""Many fits at once: maps and histograms of their parameters, or the curves of a few groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from jaxfit.plot.canvas import (
    FAILED,
    bin_count,
    bulk,
    label,
    legend,
    literal,
    number,
    wrapped_panels,
)
from jaxfit.plot.curves import compare
from jaxfit.results.fit import Fit
from jaxfit.results.report import METRICS

_SHARP = 150  # a larger map has cells below a pixel, and a lone failure could vanish
_METRICS = ("mse", "cost", *METRICS)
# The ends of a colour bar that get an arrow, by whether values lie below and above its range.
_ARROWS: dict[Any, Any] = {
    (False, False): "neither",
    (True, False): "min",
    (False, True): "max",
    (True, True): "both",
}
Names = str | Sequence[str] | None


def maps(fit: Fit, ax: Any = None, *, names: Names = None, cmap: Any = "viridis") -> np.ndarray:
    """An image of each parameter of a 2-D batch, with failed fits in red.

    Args:
        names: parameters, errors such as "tau_stderr", or metrics such as "rmse". By default,
            the parameters that differ from fit to fit.
    """
    chosen = _quantities(fit, names)
    if len(fit.shape) != 2:
        raise ValueError(
            f"maps are for a batch of two dimensions, and this one has shape {fit.shape}; "
            "index it, or use jaxfit.plot.histograms"
        )
    failed = ~fit.success
    ratio = fit.shape[0] / fit.shape[1]
    axes = wrapped_panels(ax, len(chosen), 3.8, 0.9 + 2.4 * float(np.clip(ratio, 0.6, 1.4)))
    style = {"interpolation": "nearest", "aspect": "equal" if 1 / 3 <= ratio <= 3 else "auto"}
    for each, (name, values) in zip(axes, chosen.items(), strict=True):
        good = values[~failed]
        low, high = bulk(good)
        shown = np.ma.masked_array(values, failed)
        drawn = each.imshow(shown, vmin=low, vmax=high, cmap=cmap, **style)
        extend = _ARROWS[(good < low).any(), (good > high).any()]
        each.figure.colorbar(drawn, ax=each, extend=extend, shrink=0.85)
        if failed.any():
            marked = np.ma.masked_array(failed, ~failed)
            each.imshow(marked, cmap=ListedColormap([FAILED]), **style)
        if max(fit.shape) > _SHARP and 0 < failed.mean() < 0.01:
            rows, columns = np.nonzero(failed)
            each.scatter(columns, rows, 2, FAILED, marker="s", linewidths=0, rasterized=True)
        each.set_title(literal(name))
        label(each, "column", "row")
        for axis in (each.xaxis, each.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    if failed.any():
        axes[0].annotate(
            f"\N{BLACK SQUARE} {_failures(fit)}", (0.5, 0), (0, -4), xycoords=axes[0].xaxis.label,
            textcoords="offset points", ha="center", va="top", color=FAILED,
        )  # fmt: skip
    return axes


def histograms(fit: Fit, ax: Any = None, *, names: Names = None, bins: Any = None) -> np.ndarray:
    """A histogram of each parameter of a batch. `names` is as in `maps`.

    Failed fits are counted in the legend, and stacked in red where they have a value. The legend
    also counts the few values that lie far off the axis.
    """
    chosen = _quantities(fit, names)
    success = np.ravel(fit.success)
    axes = wrapped_panels(ax, len(chosen), 3.6, 3.0)
    bins = bin_count(success.size) if bins is None else bins
    for each, (name, values) in zip(axes, chosen.items(), strict=True):
        good, bad = values.ravel()[success], values.ravel()[~success]
        counts, edges = np.histogram(good, bins, bulk(good if good.size else bad))
        each.stairs(counts, edges, fill=True, color="C0", alpha=0.7)
        if np.isfinite(good).any():
            median = np.nanmedian(good)
            each.axvline(median, color="0.2", linewidth=1, label=f"median {number(median)}")
        if bad.size:
            stacked = counts + np.histogram(bad[np.isfinite(bad)], edges)[0]
            each.stairs(
                stacked, edges, baseline=counts, fill=True, color=FAILED, linewidth=0,
                label=_failures(fit),
            )  # fmt: skip
        if outside := good.size - counts.sum():
            each.plot([], [], " ", label=f"{outside:,} off the axis")
        label(each, name, "fits")
        each.set_ylim(0, 1.4 * max(each.dataLim.y1, 1))  # room for the legend
        each.xaxis.set_major_locator(MaxNLocator(5))
        each.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        legend(each, loc="upper right")
    return axes


def groups(fit: Fit, ax: Any = None, **options: Any) -> Axes:
    """The data and curve of each fit of a small batch or table. Options are those of `compare`."""
    _require_batch(fit)
    indices = list(np.ndindex(fit.shape))
    keys = indices if fit.groups is None else list(fit.groups)
    names = [", ".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in keys]
    if len(set(names)) < len(names):
        names = [f"{name} [{position}]" for position, name in enumerate(names)]
    members = (fit[index if len(index) > 1 else index[0]] for index in indices)
    ax = compare(dict(zip(names, members, strict=True)), ax, **options)
    if fit.groups is not None:
        title = ", ".join(str(name) for name in fit.groups.names if name is not None)
        ax.get_legend().set_title(literal(title), prop={"size": "small"})
    return ax


def _require_batch(fit: Fit) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(f"this picture takes the Fit of a batch, not {type(fit).__name__}")
    if not fit.shape:
        raise ValueError("this picture is of a batch; for a single fit use jaxfit.plot.fit")
    if not fit:
        raise ValueError("the batch is empty, so there is nothing to draw; select some fits")


def _quantities(fit: Fit, names: Names) -> dict[str, np.ndarray]:
    """By name, each array to draw, in the batch's shape."""
    _require_batch(fit)
    if names is None:
        names = [name for name in fit.names if _varies(fit.params[name])] or fit.names
    chosen = {}
    for name in [names] if isinstance(names, str) else names:
        if name in fit.names:
            chosen[name] = fit.params[name]
        elif name.removesuffix("_stderr") in fit.names:
            chosen[name] = fit.stderr[name.removesuffix("_stderr")]
        elif name in _METRICS:
            chosen[name] = getattr(fit, name)
        else:
            raise ValueError(
                f"names holds {name!r}; use a parameter ({', '.join(fit.names)}), one of those "
                f"followed by _stderr, or a metric ({', '.join(_METRICS)})"
            )
    if not chosen:
        raise ValueError("names is empty; name a parameter, or leave it out to draw them all")
    return {name: np.asarray(values, float) for name, values in chosen.items()}


def _varies(values: np.ndarray) -> bool:
    known = values[np.isfinite(values)]
    return bool((known != known[:1]).any())


def _failures(fit: Fit) -> str:
    return f"{np.count_nonzero(~fit.success):,} of {fit.success.size:,} failed"
