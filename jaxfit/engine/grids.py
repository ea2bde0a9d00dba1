"""Fill a landscape, a block at a time, in the cheapest way that the model's structure allows.

The result is a table. Its rows run over the data sets and some grid axes, and its columns over the
other axes; the caller views it in the grid's own order.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxfit.engine import devices, pipeline, rounds
from jaxfit.engine.batch import Batch, Selection, Settings
from jaxfit.engine.evaluate import weighted_residuals
from jaxfit.engine.launch import call
from jaxfit.engine.plan import MAX_WIDTH, padded
from jaxfit.engine.search import multistart
from jaxfit.engine.workers import each_block, split
from jaxfit.solvers.grid import sums_of_squares
from jaxfit.status import Status

Axes = dict[int, np.ndarray]  # values by the index of their parameter
_CACHE_VALUES = 1 << 16
_MAX_POINTS = 4096  # in one call of the kernel
_SEARCHED = 4096  # a profile of up to this many points also searches for a start at each


class Table(NamedTuple):
    values: np.ndarray  # (rows, columns)
    order: list[int]  # the parameters of the row axes, then of the column axes
    refitted: np.ndarray | None = None  # (p, rows)


class _Rows(NamedTuple):
    """Each data set at each point of some axes."""

    read: Callable[[Selection], Batch]
    n_sets: int
    axes: Axes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.n_sets, *map(len, self.axes.values())

    def batch(self, rows: Selection) -> Batch:
        rows = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        sets, *places = np.unravel_index(rows, self.shape)
        if self.n_sets == 1:
            batch = self.read(slice(0, 1)).repeated(len(rows))
        else:
            distinct, which = np.unique(sets, return_inverse=True)
            batch = self.read(distinct).take(which)
        batch.params = np.array(batch.params)
        for (index, values), place in zip(self.axes.items(), places, strict=True):
            batch.params[index] = values[place]
        return batch


def sweep(
    read: Callable[[Selection], Batch],
    n_sets: int,
    axes: Axes,
    settings: Settings,
    progress: bool | None,
) -> Table:
    """The cost at every point of `axes`, with the batches' free parameters refitted at each."""
    first = read(slice(0, 1))
    if first.free:
        return _profile(_Rows(read, n_sets, axes), first, settings, progress)
    longest_first = tuple(sorted(axes, key=lambda index: -len(axes[index])))
    inner, fill = first.linear(longest_first), _quadratic
    if math.prod(len(axes[index]) for index in inner) < 16 or first.n_points > MAX_WIDTH:
        # Two axes to a tile let what depends on just one of them be shared along the other.
        split_up = len(axes[longest_first[0]]) >= 96
        inner, fill = longest_first[: 1 if split_up else None], _direct
        if not first.curve.pointwise:
            inner, fill = (), _one_by_one
    across = {index: values for index, values in axes.items() if index not in inner}
    rows = _Rows(read, n_sets, across)
    columns = {index: axes[index] for index in inner}
    values = np.empty((math.prod(rows.shape), math.prod(map(len, columns.values()))))
    settings = settings._replace(n_fits=len(values))  # so that the rows share calls of a kernel
    tasks = fill(rows, columns, first.n_points, values, settings)
    numbers = [slice(i, i + 1) for i in range(len(tasks))]
    each_block(lambda one, own: tasks[one.start](own), numbers, settings, progress, "blocks")
    return Table(values, [*rows.axes, *columns])


Task = Callable[[Settings], None]


def _one_by_one(
    rows: _Rows, columns: Axes, n_points: int, out: np.ndarray, settings: Settings
) -> list[Task]:
    def task(block: slice, settings: Settings) -> None:
        batch = rows.batch(block)
        residuals = weighted_residuals(batch, batch.params)
        squares = np.where(np.isnan(batch.used_y()), 0, residuals) ** 2
        out[block, 0] = np.nan_to_num(squares.sum(1), nan=np.inf, posinf=np.inf)

    return [functools.partial(task, block) for block in split(len(out), 4 * n_points)]


def _quadratic(
    rows: _Rows, columns: Axes, n_points: int, out: np.ndarray, settings: Settings
) -> list[Task]:
    """Over linear parameters c the cost is |R c - z|^2 + e^2, whatever the number of points."""
    linear, shape = tuple(columns), tuple(map(len, columns.values()))
    grids = np.ix_(np.zeros(1), *columns.values())[1:]
    target = out.reshape(-1, *shape)

    def task(block: slice, settings: Settings) -> None:
        batch = rows.batch(block)
        batch.params[list(linear)] = 0
        found = rounds.assess(batch.replace(free=linear, moving=0, bounds=None), settings)
        triangle = found.triangle.reshape(*found.triangle.shape, *(1,) * len(shape))
        n_rows = max(1, _CACHE_VALUES // out.shape[1])
        n_first = max(1, _CACHE_VALUES * shape[0] // out.shape[1])
        for top in range(0, len(found), n_rows):
            upper = triangle[:, :, top : top + n_rows]
            with np.errstate(all="ignore"):
                terms = [-row[-1] for row in upper]  # of R c - z, but for the first axis's part
                for j in range(1, len(shape)):
                    terms[: j + 1] = [terms[k] + upper[k, j] * grids[j] for k in range(j + 1)]
                rest = sum(term**2 for term in terms[1:])
                for left in range(0, shape[0], n_first):
                    part = target[block][top : top + n_rows, left : left + n_first]
                    np.add(upper[0, 0] * grids[0][:, left : left + n_first], terms[0], out=part)
                    part *= part
                    part += rest
        out[block][~np.isfinite(found.cost + found.triangle.sum((0, 1)))] = np.inf

    return [functools.partial(task, block) for block in split(len(out), n_points)]


def _direct(
    rows: _Rows, columns: Axes, n_points: int, out: np.ndarray, settings: Settings
) -> list[Task]:
    """Add up the squares point by point, on tiles of the table."""
    on_cpu = devices.is_cpu(settings.devices[0])
    n_rows, n_columns = out.shape
    wide = 128 if n_columns < 700 else 1024
    most = (1 << (15 if on_cpu else 20)) // wide
    tall = 1 if n_rows < 6 else most if n_rows >= most else 8
    width, depth = padded(min(n_points, _MAX_POINTS), True, 1), 4 if on_cpu else 32
    shape, varying = tuple(map(len, columns.values())), rows.n_sets > 1

    def task(block: slice, span: range, settings: Settings) -> None:
        batch = rows.batch(np.minimum(np.arange(block.start, block.start + tall), block.stop - 1))
        function = functools.partial(sums_of_squares, batch.curve, (tall, wide), on_cpu)
        params = [
            row[:, None] if i in rows.axes or (varying and np.ptp(row)) else row[:1, None]
            for i, row in enumerate(batch.params)
        ]
        data = batch if varying else batch.take(slice(0, 1))
        out[block, span.start : span.stop] = 0
        for first in range(0, n_points, width):
            part = data.on_points(slice(first, first + width))
            points = _in_blocks(part, width, depth)
            head = np.append(batch.numbers, 1.0), np.int32(-(-part.n_points // depth))
            for left in span[::wide]:
                flat = np.minimum(np.arange(left, left + wide), n_columns - 1)
                for index, place in zip(columns, np.unravel_index(flat, shape), strict=True):
                    params[index] = columns[index][place][None]
                shapes = tuple(array.shape for array in jax.tree.leaves((params, points)))
                key = "grid", batch.curve, tall, wide, shapes
                sums = call(key, function, settings.devices[0], True, *head, params, *points)
                target = out[block, left : left + wide]
                target += np.asarray(sums)[: len(target), : n_columns - left]

    reach = wide * max(1, (1 << 23) // (tall * wide * n_points))
    blocks = [slice(top, min(top + tall, n_rows)) for top in range(0, n_rows, tall)]
    spans = [range(left, min(left + reach, n_columns)) for left in range(0, n_columns, reach)]
    return [functools.partial(task, block, span) for block in blocks for span in spans]


def _in_blocks(part: Batch, width: int, depth: int) -> tuple[Any, ...]:
    """The arrays, y and the weights, laid out for `sums_of_squares`."""

    def blocked(array: Any) -> np.ndarray:
        turned = np.full((width, *np.shape(array)[:-1]), np.nan, np.result_type(array, float))
        turned[: part.n_points] = np.transpose(array)
        return turned.reshape(width // depth, depth, -1, 1)

    with np.errstate(divide="ignore"):
        weight = None if part.sigma is None else blocked(1 / part.sigma)
    return [blocked(array) for array in part.arrays], blocked(part.used_y()), weight


def _profile(rows: _Rows, first: Batch, settings: Settings, progress: bool | None) -> Table:
    count = math.prod(rows.shape)
    free, settings = list(first.free), settings._replace(n_fits=max(count, 2))
    values, refitted = np.empty((count, 1)), np.empty((len(free), count))
    searchable = not first.is_linear() and first.n_points <= MAX_WIDTH

    def work(block: slice, settings: Settings) -> None:
        batch = rows.batch(block)
        solution = pipeline.minimize(batch, settings)
        # Far from the optimum its parameters are a poor start, and may lead to a higher valley.
        doubtful = (solution.status != Status.CONVERGED) | (count <= _SEARCHED)
        fits = np.flatnonzero(doubtful & (solution.status < Status.TOO_FEW_POINTS))[:_SEARCHED]
        if searchable and len(fits):
            unstarted = batch.take(fits).replace(missing=batch.free)
            solution.keep_better(fits, multistart.search(unstarted, settings, multistart.QUICK))
        values[block, 0] = np.where(np.isnan(solution.cost), np.inf, solution.cost)
        refitted[:, block] = solution.params[free]

    each_block(work, split(count, first.n_points, settings), settings, progress)
    return Table(values, list(rows.axes), refitted)
