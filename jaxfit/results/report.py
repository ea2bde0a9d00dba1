"""A `Fit` in words and in tables."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.results.curves import checked_residuals
from jaxfit.results.outcome import Outcome
from jaxfit.status import Status

if TYPE_CHECKING:
    import pandas as pd

    from jaxfit.results.fit import Fit

METRICS = (
    "rss",
    "rmse",
    "mae",
    "r2",
    "chi2",
    "reduced_chi2",
    "aic",
    "bic",
    "n_points",
    "dof",
    "n_steps",
)
_SAMPLE = 200  # fits of a batch whose residuals the summary looks at
_MAX_POINTS = 1 << 22
_PATTERN = "A wrong model or a local minimum is likely: plot it, or try starts=20."


def count_statuses(status: np.ndarray) -> str:
    counts = np.bincount(np.ravel(status).astype(int))
    return ", ".join(f"{count:,} {Status(code)}" for code, count in enumerate(counts) if count)


def message(fit: "Fit") -> str:
    loose = [name for name, error in fit.stderr.items() if np.isinf(error)]
    if fit.status == Status.UNDETERMINED and loose:
        return fit.status.message.replace(
            "every parameter: see which errors are infinite", ", ".join(loose)
        )
    return fit.status.message


def summary(fit: "Fit") -> str:
    return "\n".join(_of_batch(fit) if fit.shape else _of_single(fit))


def _of_single(fit: "Fit") -> list[str]:
    problem = fit._outcome.problem
    group = "" if fit.groups is None else f" for {fit.groups[0]}"
    lines = [
        f"Fit of {fit.model.label} to {fit.n_points:,} points{group}{_loss(fit)}: {fit.status}",
        fit.message,
    ]
    if fit.status >= Status.NOT_FINITE:
        return lines
    rows = [("", "value", "stderr", "")]
    rows += [
        (
            name,
            _precise(fit.params[name], fit.stderr[name]),
            f"{fit.stderr[name]:.4g}",
            _role(fit, name) or ("at bound" if fit.at_bound[name] else ""),
        )
        for name in fit.names
    ]
    for name in fit.model.derived:
        value, error = fit.derive(f"`{name}`")
        rows.append((name, _precise(value, error), f"{error:.4g}", "derived"))
    metrics = ["rss", "rmse", "r2"] + ["chi2", "reduced_chi2"] * (problem.data.sigma is not None)
    lines += [
        "",
        *_aligned(rows),
        "",
        "  ".join(f"{name} {getattr(fit, name):.7g}" for name in metrics) + f"  dof {fit.dof}",
    ]
    if bound := [name for name in fit.names if fit.at_bound[name]]:
        lines.append(
            f"On a bound: {', '.join(bound)}. Standard errors take no account of bounds; profile "
            "intervals do."
        )
    if fit.dof <= 0 and not fit._outcome.noise_is_known:
        lines.append(
            "No degrees of freedom are left, so the errors are unknown. Add points, or give "
            "sigma with absolute_sigma=True."
        )
    if _patterned(fit._outcome).any():
        lines.append(f"The residuals are not noise: neighbouring ones agree. {_PATTERN}")
    return lines


def _of_batch(fit: "Fit") -> list[str]:
    count, good = len(fit._solution), fit.success
    lines = [
        f"{count:,} fits of {fit.model.label} in shape {fit.shape}{_loss(fit)}: "
        f"{count_statuses(fit.status)}"
    ]
    lines += [f"{Status(code)}: {Status(code).message}" for code in np.unique(fit.status[~good])]
    if not good.any():
        return lines
    rows: list[tuple[str, ...]] = [
        ("of successful fits", "median", "5%", "95%", "median stderr", "")
    ]
    for name, values in (*fit.params.items(), ("rmse", fit.rmse), ("r2", fit.r2)):
        quantiles = [f"{q:.6g}" for q in np.percentile(values[good], [50, 5, 95])]
        error, note = "", ""
        if name in fit.names and values is fit.params[name]:
            touching = np.count_nonzero(fit.at_bound[name])
            error = f"{np.median(fit.stderr[name][good]):.4g}"
            note = _role(fit, name) or (f"{touching:,} at bound" if touching else "")
        rows.append((name, *quantiles, error, note))
    lines += ["", *_aligned(rows)]
    successes = np.flatnonzero(good)
    sample = successes[np.unique(np.linspace(0, len(successes) - 1, _SAMPLE).astype(int))]
    if (patterned := _patterned(fit._outcome.take(sample))).any():
        lines.append(
            f"In {patterned.sum()} of {len(sample)} fits looked at, the residuals are not noise. "
            f"{_PATTERN}"
        )
    return lines


def _loss(fit: "Fit") -> str:
    loss = fit._outcome.problem.loss
    return "" if loss == "squared" else f", {loss} loss"


def _role(fit: "Fit", name: str) -> str:
    parameters = fit._outcome.problem.parameters
    if name in parameters.tied:
        return "= " + parameters.ties[parameters.tied.index(name)].formula.text
    index = parameters.names.index(name)
    if index not in parameters.free:
        return "fixed"
    return (
        "shared" if index in parameters.free[len(parameters.free) - parameters.n_shared :] else ""
    )


def _precise(value: float, error: float) -> str:
    """Seven digits, or more if the error is smaller than those would show."""
    needed = (
        np.log10(abs(value) / error) + 3
        if value and 0 < error < np.inf and np.isfinite(value)
        else 0
    )
    return f"{value:#.{int(np.clip(needed, 7, 15))}g}".rstrip(".")


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            [row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:]), row[-1]]
        ).rstrip()
        for row in rows
    ]


def _patterned(outcome: Outcome) -> np.ndarray:
    """Whether neighbouring residuals agree far more than noise would let them (Durbin-Watson)."""
    flags = np.zeros(len(outcome.solution), bool)
    if outcome.solution.n_points.sum() > _MAX_POINTS:
        return flags
    # Data that are gone or overwritten cannot be looked at, but the rest of the summary stands.
    with contextlib.suppress(ValueError), np.errstate(all="ignore"):
        for block, batch in outcome.batches():
            solution = outcome.solution.take(block)
            residuals = checked_residuals(batch, solution, outcome.settings.single_precision)
            residuals /= 1 if batch.sigma is None else batch.sigma
            keys = np.broadcast_to(
                batch.x[0] if len(batch.x) == 1 and not outcome.problem.data.is_complex else 0.0,
                residuals.shape,
            )
            order = np.argsort(np.where(np.isnan(residuals), np.inf, keys), axis=1, kind="stable")
            residuals = np.take_along_axis(residuals, order, 1)
            agreement = 1 - np.nansum(np.diff(residuals) ** 2, 1) / (2 * np.nansum(residuals**2, 1))
            threshold = np.clip(3.8 / np.sqrt(solution.n_points), 0.2, 0.75)
            flags[block] = (
                (agreement > threshold)
                & (solution.n_points >= 16)
                & (solution.rss > 1e-20 * solution.tss)
                & (solution.tss > 0)
            )
    return flags


def columns(fit: "Fit") -> dict[str, Any]:
    """Every result by name. A metric that a parameter's name would hide gets the prefix `fit_`."""
    result = {}
    for name in fit.names:
        result[name] = fit.params[name]
        result[_unused(f"{name}_stderr", fit.names)] = fit.stderr[name]
    for name in (*METRICS, "status", "success"):
        result[_unused(name, result)] = getattr(fit, name)
    return result


def _unused(name: str, taken: Any) -> str:
    return _unused("fit_" + name, taken) if name in taken else name


def table(fit: "Fit") -> "pd.DataFrame":
    import pandas as pd

    index = fit.groups
    if index is None and len(fit.shape) > 1:
        index = pd.MultiIndex.from_product([range(size) for size in fit.shape])
    values = {name: np.ravel(column) for name, column in columns(fit).items()}
    status = list(values)[-2]
    values[status] = pd.Categorical.from_codes(values[status], [each.name for each in Status])
    return pd.DataFrame(values, index)
