"""Errors for calls that cannot be fitted, each naming its cause and the remedy."""

from typing import NoReturn

import numpy as np

from jaxfit.engine.batch import Batch, Settings
from jaxfit.engine.evaluate import predictions
from jaxfit.engine.plan import MAX_WIDTH
from jaxfit.inputs.problem import Problem
from jaxfit.status import Status

MAX_FREE = 200


def check_call(problem: Problem, settings: Settings) -> None:
    """Refuse combinations of arguments that are each fine alone."""
    parameters, layout = problem.parameters, problem.data.layout
    if not parameters.free:
        raise ValueError(
            "every parameter is fixed or tied; free one, or score them with jaxfit.losses"
        )
    if len(parameters.free) > MAX_FREE:
        raise ValueError(
            f"the model has {len(parameters.free)} free parameters and the limit is {MAX_FREE}; "
            "fit curves as a batch, with shared= for what they have in common"
        )
    check_layout(problem)
    long = max(layout.points) > MAX_WIDTH
    if settings.by_gradient and (problem.loss == "absolute" or long):
        cause = f"more than {MAX_WIDTH:,} points" if long else "loss='absolute'"
        raise ValueError(f"gradient methods cannot fit {cause}; use method='lm'")
    if parameters.n_shared and problem.data.n_fits > 1:
        _check_global_fit(problem, settings, long)


def _check_global_fit(problem: Problem, settings: Settings, long: bool) -> None:
    bounds, shared = problem.parameters.bounds, problem.parameters.shared
    sides = [side for index in shared for side in bounds[index]] if bounds else []
    refused = {
        "a gradient method": settings.by_gradient,
        "starts=": settings.starts,
        "loss='absolute'": problem.loss == "absolute",
        f"curves of more than {MAX_WIDTH:,} points": long,
        "bounds on them that differ by fit": any(np.ndim(s) and np.ptp(s) > 0 for s in sides),
    }
    for cause, present in refused.items():
        if present:
            raise ValueError(
                f"shared parameters do not work with {cause}; leave one of the two out"
            )


def check_layout(problem: Problem) -> None:
    """Refuse a column y, which would be many fits of one point."""
    data = problem.data
    is_column = data.layout.points == (1,) and data.lengths is None and data.n_fits > 1
    if is_column and not problem.parameters.n_shared:
        raise ValueError(
            f"y has shape {data.layout.shape}, so with points along its axis of length 1 it is "
            f"{data.n_fits} fits of one point each, against x of shape {data.x.arrays[0].shape}. "
            "Nothing is broadcast: flatten a column with .ravel(), or name the points' axis with "
            "axis="
        )


def count_points(problem: Problem) -> np.ndarray:
    """How many points each data set has in use: 0 if it has a fault, which a single one raises."""
    counts = np.empty(problem.data.n_fits, int)
    for block in problem.blocks():
        batch = problem.batch(block)
        y = batch.used_y()
        used, sigma = y == y, 1.0 if batch.sigma is None else batch.sigma
        faults = {
            Status.TOO_FEW_POINTS: used.sum(1) < max(len(batch.free), 1),
            Status.BAD_SIGMA: (used & ~np.logical_and(sigma > 0, sigma < np.inf)).any(1),
            Status.NOT_FINITE: np.isinf(y).any(1),
        }
        for status, present in faults.items():
            if not problem.data.layout.batch and present.any():
                raise_fault(problem, status)
        counts[block] = np.where(np.any(list(faults.values()), axis=0), 0, used.sum(1))
    return counts


def raise_fault(problem: Problem, status: Status) -> NoReturn:
    """Say what is wrong with the data of a single fit."""
    batch = problem.batch(slice(0, 1))
    y = batch.used_y()[0]
    used = ~np.isnan(y)
    if status == Status.TOO_FEW_POINTS:
        count, dropped = used.sum(), len(y) - used.sum()
        note = f" ({dropped} more are missing or left out)" if dropped else ""
        raise ValueError(
            f"{count} data points{note} are fewer than the "
            f"{len(problem.parameters.free) or len(batch.params)} parameters to fit; "
            "add points, or hold some parameters with fixed="
        )
    if status == Status.BAD_SIGMA:
        sigma = np.asarray(batch.sigma, float).ravel()
        point = int(np.argmax(used & ~((sigma > 0) & (sigma < np.inf))))
        what = "zero" if sigma[point] == 0 else f"{sigma[point]:g}"
        raise ValueError(
            f"sigma is {what} at {_place(batch, point)}, but it must be positive and finite; "
            "correct it or leave the point out with where=. For counts, use loss='poisson'"
        )
    for name, values in (*(("x", np.asarray(x, float).ravel()) for x in batch.x), ("y", y)):
        if (bad := used & np.isinf(values)).any():
            raise ValueError(
                f"{name} is infinite at {_place(batch, int(bad.argmax()))}; "
                "correct it, or set it to NaN to leave the point out"
            )
    if batch.loss == "poisson" and (bad := used & (y < 0)).any():
        raise ValueError(
            f"y is negative at {_place(batch, int(bad.argmax()))}, but loss='poisson' takes "
            "counts; use another loss"
        )
    _raise_for_start(batch, problem.parameters.names, used)


def _raise_for_start(batch: Batch, names: tuple[str, ...], used: np.ndarray) -> NoReturn:
    """The data are sound, so say what is wrong with the model at its start."""
    start = batch.clipped(batch.params)
    if (bad := ~np.isfinite(start[:, 0])).any():
        index = int(bad.argmax())
        raise ValueError(
            f"the model is not finite at p0: {names[index]} is not a finite number; "
            f"correct it in {'p0 or bounds' if index in batch.free else 'fixed'}"
        )
    if batch.missing:
        raise ValueError(
            "the model is not finite at any start that was tried; give p0, or leave out the "
            "points at which it is undefined"
        )
    shown = ", ".join(f"{name}={value:g}" for name, value in zip(names, start[:, 0], strict=True))
    values = predictions(batch, start)[0, 0]
    if (bad := used & ~np.isfinite(values)).any():
        raise ValueError(
            f"the model is not finite at p0 ({shown}), first at "
            f"{_place(batch, int(bad.argmax()))}; "
            "choose a start at which it is, or leave p0 out to have one found"
        )
    cause = "or its derivatives are too large to square"
    if batch.loss == "poisson":
        cause = "expects counts that are not positive"
    raise ValueError(
        f"the loss is not finite at p0 ({shown}): the model {cause}; choose another start, or "
        "rescale the data"
    )


def _place(batch: Batch, point: int) -> str:
    where = ", ".join(f"{float(np.asarray(x).ravel()[point]):g}" for x in batch.x)
    return f"point {point}, x = {where}"
