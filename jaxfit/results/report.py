"""A `Fit` in words and in tables."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfit.results.common import unused_name
from jaxfit.results.residuals import patterned
from jaxfit.status import Status

if TYPE_CHECKING:
    import pandas as pd

    from jaxfit.results.fit import Fit

METRICS = (
    "rss", "rmse", "mae", "r2", "chi2", "reduced_chi2", "aic", "bic", "n_points", "dof", "n_steps",
)  # fmt: skip
_SAMPLE = 200  # fits of a batch whose residuals the summary looks at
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
    for name in fit.names:
        value, error = fit.params[name], fit.stderr[name]
        note = _role(fit, name) or ("at bound" if fit.at_bound[name] else "")
        rows.append((name, _precise(value, error), f"{error:.4g}", note))
    for name in fit.model.derived:
        value, error = fit.derive(f"`{name}`")
        rows.append((name, _precise(value, error), f"{error:.4g}", "derived"))
    metrics = ["rss", "rmse", "r2"] + ["chi2", "reduced_chi2"] * (problem.data.sigma is not None)
    scores = [f"{name} {getattr(fit, name):.7g}" for name in metrics] + [f"dof {fit.dof}"]
    return [*lines, "", *_aligned(rows), "", "  ".join(scores), *_doubts(fit)]


def _doubts(fit: "Fit") -> list[str]:
    lines = []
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
    if patterned(fit._outcome).any():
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
    if (flags := patterned(fit._outcome.take(sample))).any():
        lines.append(
            f"In {flags.sum()} of {len(sample)} fits looked at, the residuals are not noise. "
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
    return "shared" if index in parameters.shared else ""


def _precise(value: float, error: float) -> str:
    """Seven digits, or more if the error is smaller than those would show."""
    digits = 7
    if value and np.isfinite(value) and 0 < error < np.inf:
        digits = int(np.clip(np.log10(abs(value) / error) + 3, 7, 15))
    return f"{value:#.{digits}g}".rstrip(".")


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Each row is a name, numbers that align to the right, and a note."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *numbers, note in rows:
        cells = [name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), note]
        lines.append("  ".join(cells).rstrip())
    return lines


def columns(fit: "Fit") -> dict[str, Any]:
    """Every result by name; the status and the success come last."""
    result = {}
    for name in fit.names:
        result[name] = fit.params[name]
        result[unused_name(f"{name}_stderr", fit.names)] = fit.stderr[name]
    for name in (*METRICS, "status", "success"):
        result[unused_name(name, result)] = getattr(fit, name)
    return result


def table(fit: "Fit") -> "pd.DataFrame":
    import pandas as pd

    index = fit.groups
    if index is None and len(fit.shape) > 1:
        index = pd.MultiIndex.from_product([range(size) for size in fit.shape])
    values = {name: np.ravel(column) for name, column in columns(fit).items()}
    status = list(values)[-2]
    values[status] = pd.Categorical.from_codes(values[status], [each.name for each in Status])
    return pd.DataFrame(values, index)
