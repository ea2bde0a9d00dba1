"""`Landscape`: the sum of squares over a grid of parameters."""

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from jaxfit.engine import pipeline
from jaxfit.engine.batch import Settings
from jaxfit.engine.grids import Axes, Table
from jaxfit.inputs.problem import Problem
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
        order = [*range(len(batch)), *(len(batch) + table.order.index(index) for index in axes)]

        def on_grid(values: np.ndarray) -> np.ndarray:
            values.reshape(len(counts), -1)[counts == 0] = np.nan
            shaped = values.reshape(*batch, *(len(axes[index]) for index in table.order)).transpose(
                order
            )
            return shaped.astype(np.float32) if settings.single_precision else shaped

        refitted = zip(
            problem.parameters.free, () if table.refitted is None else table.refitted, strict=True
        )
        return cls(
            {names[index]: values for index, values in axes.items()},
            on_grid(table.values),
            {names[index]: on_grid(values) for index, values in refitted},
            counts.reshape(batch)[()],
            problem,
            settings,
            np.arange(len(counts)).reshape(batch),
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
        low = (self.rss == ndimage.minimum_filter(self.rss, 3, mode="nearest")) & np.isfinite(
            self.rss
        )
        plateaus = ndimage.label(low, np.ones((3,) * low.ndim))[0][low]
        places = np.argwhere(low)[np.unique(plateaus, return_index=True)[1]]
        places = places[np.argsort(self.rss[tuple(places.T)], kind="stable")[:_MAX_MINIMA]]
        points = self._at(tuple(places.T))
        kept = self._distinct(points) if len(places) > 1 else range(len(places))
        return [{name: float(values[i]) for name, values in points.items()} for i in kept]

    def _distinct(self, points: dict[str, np.ndarray]) -> list[int]:
        names, count = self._problem.parameters.names, len(next(iter(points.values())))
        batch = self._problem.batch(self._sets.reshape(1)).repeated(count)
        batch = batch.replace(params=np.array(batch.params), bounds=batch.open_bounds(), missing=())
        batch.free = tuple(sorted(map(names.index, points)))
        for name, values in points.items():
            batch.params[names.index(name)] = values
        for name, values in self.axes.items():
            batch.bounds[:, names.index(name)] = [[values.min()], [values.max()]]  # type: ignore[index]
        ends = pipeline.minimize(
            batch, self._settings._replace(n_fits=count, single_precision=False)
        )
        cells = np.array(
            [
                np.interp(ends.params[names.index(n)], np.sort(v), np.arange(len(v)))
                for n, v in self.axes.items()
            ]
        )
        kept: list[int] = []
        for i in range(count):
            same = (np.abs(cells[:, kept] - cells[:, i, None]) < 1).all(0)
            if ends.status[i] == Status.UNDETERMINED:  # a flat valley is one minimum
                same |= np.isclose(ends.cost[kept], ends.cost[i], 1e-9, 0)
            if not same.any():
                kept.append(i)
        return kept

    def threshold(self, level: float = 0.95, dimensions: int | None = None) -> Any:
        """The `rss` that bounds the joint confidence region of `dimensions` parameters.

        By default that is all the grid's. It is measured from the lowest grid point.
        """
        if not 0 < level < 1:
            raise ValueError(f"level is a probability between 0 and 1, such as 0.95, not {level!r}")
        count = dimensions or len(self.axes)
        lowest = self.rss.min(tuple(range(len(self.shape), self.rss.ndim)))
        if self._problem.absolute_sigma:
            return lowest + special.chdtri(count, 1 - level)
        dof = self.n_points - len(self.axes) - len(self.params)
        safe = np.maximum(dof, 1)
        return np.where(
            dof > 0, lowest * (1 + count / safe * special.fdtri(count, safe, level)), np.inf
        )[()]

    def plot(self, ax: Any = None, **options: Any) -> Any:
        """Draw a curve, a contour map or pairwise views, as suits the grid. Returns the axes."""
        from jaxfit import plot

        return plot.landscape(self, ax=ax, **options)

    def _variables(self) -> dict[str, np.ndarray]:
        taken = {*self.axes, *self.params}
        return {
            ("fit_" + name if name in taken else name): getattr(self, name)
            for name in ("rss", "rmse")
        } | self.params

    def to_xarray(self) -> "xr.Dataset":
        """`rss`, `rmse` and the refitted parameters, with the grid as coordinates."""
        try:
            import xarray as xr
        except ImportError:
            raise ImportError(
                "to_xarray() needs xarray; install jaxfit with its xarray extra"
            ) from None
        dims = [*(f"dim_{axis}" for axis in range(len(self.shape))), *self.axes]
        return xr.Dataset(
            {name: (dims, values) for name, values in self._variables().items()}, self.axes
        )

    def to_dataframe(self) -> "pd.DataFrame":
        """One row for each grid point of each data set."""
        import pandas as pd

        levels = {
            f"dim_{axis}": np.arange(size) for axis, size in enumerate(self.shape)
        } | self.axes
        grids = np.meshgrid(*levels.values(), indexing="ij", copy=False)
        columns = dict(zip(levels, grids, strict=True)) | self._variables()
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()})

    def __getitem__(self, key: Any) -> "Landscape":
        if not self.shape:
            raise TypeError("indexing picks data sets of a batch; for a grid point, index .rss")
        sets = np.asarray(self._sets[key])
        index = tuple(
            np.broadcast_to(grid, self.shape)[key] for grid in np.indices(self.shape, sparse=True)
        )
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
