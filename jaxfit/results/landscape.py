"""`Landscape`: the sum of squares over a grid of parameters."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from jaxfit.engine import pipeline
from jaxfit.engine.batch import Settings, Solution
from jaxfit.engine.grids import Axes, Table
from jaxfit.inputs.problem import Problem
from jaxfit.results.common import check_level, picked, unused_name
from jaxfit.status import Status

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_MAX_MINIMA = 10_000


@dataclass(repr=False, eq=False)
class Landscape:
    """The residual sum of squares at every point of a grid.

    Attributes:
        axes: the grid's values by name, in the order of its axes.
        rss: batch axes, then the grid's. It is infinite where the model is not finite, and NaN for
            a data set that has a fault. With `sigma`, each residual is divided by it first.
        params: by name, the values of the parameters that were refitted, in the shape of `rss`.
        n_points: how many points each data set has in use.
    """

    axes: dict[str, np.ndarray]
    rss: np.ndarray
    params: dict[str, np.ndarray]
    n_points: Any
    _problem: Problem
    _settings: Settings
    _sets: np.ndarray  # which of the problem's data sets these are

    @classmethod
    def from_table(
        cls, problem: Problem, settings: Settings, axes: Axes, table: Table, counts: np.ndarray
    ) -> "Landscape":
        batch, names = problem.data.layout.batch, problem.parameters.names
        sizes = [len(axes[index]) for index in table.order]
        order = [*range(len(batch)), *(len(batch) + table.order.index(index) for index in axes)]

        def on_grid(values: np.ndarray) -> np.ndarray:
            values.reshape(len(counts), -1)[counts == 0] = np.nan
            shaped = values.reshape(*batch, *sizes).transpose(order)
            return shaped.astype(np.float32) if settings.single_precision else shaped

        refitted = () if table.refitted is None else map(on_grid, table.refitted)
        return cls(
            axes={names[index]: values for index, values in axes.items()},
            rss=on_grid(table.values),
            params=dict(zip(problem.parameters.free_names, refitted, strict=True)),
            n_points=counts.reshape(batch)[()],
            _problem=problem,
            _settings=settings,
            _sets=np.arange(len(counts)).reshape(batch),
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the batch; `()` for one data set."""
        return self._sets.shape

    @property
    def weighted(self) -> bool:
        """Whether the residuals were divided by a `sigma`."""
        return self._problem.data.sigma is not None

    @property
    def chi2(self) -> np.ndarray:
        """`rss`, under the name that `Fit` gives to a weighted sum."""
        return self.rss

    @cached_property
    def rmse(self) -> np.ndarray:
        """`sqrt(rss / n_points)`."""
        counts = np.maximum(self.n_points, 1).astype(self.rss.dtype)
        values = self.rss / np.reshape(counts, self.shape + (1,) * len(self.axes))
        return np.sqrt(values, out=values)

    @cached_property
    def best(self) -> dict[str, Any]:
        """By name, the grid's and the refitted values at the lowest finite point, else NaN."""
        # One axis at a time, since flattening a transposed result would copy it.
        index: tuple[Any, ...] = tuple(np.indices(self.shape))
        for _ in self.axes:
            rest = self.rss[index] if len(index) > len(self.shape) else self.rss
            index += (rest.min(tuple(range(len(self.shape) + 1, rest.ndim))).argmin(-1),)
        found = np.isfinite(self.rss[index])
        return {name: np.where(found, value, np.nan)[()] for name, value in self._at(index).items()}

    def _at(self, index: tuple[Any, ...]) -> dict[str, Any]:
        places = zip(self.axes.items(), index[len(self.shape) :], strict=True)
        point = {name: values[place] for (name, values), place in places}
        return point | {name: values[index] for name, values in self.params.items()}

    def minima(self) -> list[dict[str, float]]:
        """One data set's local minima, lowest first, each like `best`. Those on an edge count.

        A narrow valley that crosses the grid at an angle leaves a chain of false minima on it. So a
        fit descends from each, and of those that end at the same place only the lowest is kept.
        """
        from scipy import ndimage

        if self.shape:
            raise ValueError(
                f"minima() is for one data set, and this batch has shape {self.shape}; index it "
                "first"
            )
        lowest_nearby = ndimage.minimum_filter(self.rss, 3, mode="nearest")
        low = (self.rss == lowest_nearby) & np.isfinite(self.rss)
        plateaus = ndimage.label(low, np.ones((3,) * low.ndim))[0][low]
        places = np.argwhere(low)[np.unique(plateaus, return_index=True)[1]]
        places = places[np.argsort(self.rss[tuple(places.T)], kind="stable")[:_MAX_MINIMA]]
        points = self._at(tuple(places.T))
        kept = self._distinct(points) if len(places) > 1 else range(len(places))
        return [{name: float(values[i]) for name, values in points.items()} for i in kept]

    def _distinct(self, points: dict[str, np.ndarray]) -> list[int]:
        """The first of each set of `points` from which fits descend to within one grid cell."""
        ends, names = self._descend(points), self._problem.parameters.names
        cells = np.empty((len(self.axes), len(ends)))
        for row, (name, values) in zip(cells, self.axes.items(), strict=True):
            row[:] = np.interp(ends.params[names.index(name)], np.sort(values), range(len(values)))
        kept: list[int] = []
        for i in range(len(ends)):
            same = (np.abs(cells[:, kept] - cells[:, i, None]) < 1).all(0)
            if ends.status[i] == Status.UNDETERMINED:  # a flat valley is one minimum
                same |= np.isclose(ends.cost[kept], ends.cost[i], 1e-9, 0)
            if not same.any():
                kept.append(i)
        return kept

    def _descend(self, points: dict[str, np.ndarray]) -> Solution:
        """A fit from each of `points`, within the grid."""
        names, count = self._problem.parameters.names, len(next(iter(points.values())))
        batch = self._problem.batch(self._sets.reshape(1)).repeated(count)
        params, bounds = np.array(batch.params), batch.open_bounds()
        for name, values in points.items():
            params[names.index(name)] = values
        for name, values in self.axes.items():
            bounds[:, names.index(name)] = [[values.min()], [values.max()]]
        free = tuple(sorted(map(names.index, points)))
        batch = batch.replace(params=params, free=free, bounds=bounds, missing=())
        return pipeline.minimize(
            batch, self._settings._replace(n_fits=count, single_precision=False)
        )

    def threshold(self, level: float = 0.95, dimensions: int | None = None) -> Any:
        """The `rss` that bounds the joint confidence region of `dimensions` parameters.

        By default that is all the grid's. It is measured from the lowest grid point.
        """
        check_level(level)
        count = dimensions or len(self.axes)
        lowest = self.rss.min(tuple(range(len(self.shape), self.rss.ndim)))
        if self._problem.absolute_sigma:
            return lowest + special.chdtri(count, 1 - level)
        dof = self.n_points - len(self.axes) - len(self.params)
        safe = np.maximum(dof, 1)
        factor = 1 + count / safe * special.fdtri(count, safe, level)
        return np.where(dof > 0, lowest * factor, np.inf)[()]

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Draw a curve, a contour map or pairwise views, as suits the grid. Returns the axes."""
        from jaxfit import plot

        return plot.landscape(self, ax=ax, **options)

    def _variables(self) -> dict[str, np.ndarray]:
        taken = {*self.axes, *self.params}
        metrics = {unused_name(name, taken): getattr(self, name) for name in ("rss", "rmse")}
        return metrics | self.params

    def _batch_axes(self) -> dict[str, np.ndarray]:
        return {f"dim_{axis}": np.arange(size) for axis, size in enumerate(self.shape)}

    def to_xarray(self) -> "xr.Dataset":
        """`rss`, `rmse` and the refitted parameters, with the grid as coordinates."""
        try:
            import xarray as xr
        except ImportError:
            raise ImportError(
                "to_xarray() needs xarray; install jaxfit with its xarray extra"
            ) from None
        dims = [*self._batch_axes(), *self.axes]
        variables = {name: (dims, values) for name, values in self._variables().items()}
        return xr.Dataset(variables, self.axes)

    def to_dataframe(self) -> "pd.DataFrame":
        """One row for each grid point of each data set."""
        import pandas as pd

        levels = self._batch_axes() | self.axes
        grids = np.meshgrid(*levels.values(), indexing="ij", copy=False)
        columns = dict(zip(levels, grids, strict=True)) | self._variables()
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()})

    def __getitem__(self, key: Any) -> "Landscape":
        if not self.shape:
            raise TypeError("indexing picks data sets of a batch; for a grid point, index .rss")
        sets, index = np.asarray(self._sets[key]), picked(self.shape, key)
        params = {name: values[index] for name, values in self.params.items()}
        return dataclasses.replace(
            self, rss=self.rss[index], params=params, n_points=self.n_points[index], _sets=sets
        )

    def __repr__(self) -> str:
        grid = " x ".join(f"{name} ({len(values)})" for name, values in self.axes.items())
        head = f"Landscape of {self._problem.model.label} over {grid}"
        if self.shape:
            return f"{head}, for {math.prod(self.shape):,} data sets"
        best = ", ".join(f"{name} = {value:.7g}" for name, value in self.best.items())
        return f"{head}\nlowest rss {self.rss.min():.7g} at {best}"
