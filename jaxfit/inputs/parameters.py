"""p0, bounds, fixed, tied and shared: what is known about each parameter before the fit."""

import graphlib
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxfit.engine.batch import Selection
from jaxfit.inputs.data import numeric
from jaxfit.model.formula import Formula, FormulaFunction
from jaxfit.model.model import Model

_OPEN = (-np.inf, np.inf)


@dataclass
class Parameters:
    """The parameters that the solver sees: all but the tied ones.

    A value is a float, or a flat array with one entry per fit.
    """

    names: tuple[str, ...]
    values: list[Any]  # a start or a fixed value; None where it is to be found
    free: tuple[int, ...]  # those that are shared by all fits come last
    bounds: list[tuple[Any, Any]] | None
    ties: tuple[FormulaFunction, ...] = ()  # in the order in which they can be computed
    tied: tuple[str, ...] = ()
    n_shared: int = 0

    @property
    def free_names(self) -> list[str]:
        return [self.names[index] for index in self.free]

    @property
    def shared(self) -> tuple[int, ...]:
        return self.free[len(self.free) - self.n_shared :]

    def starts(self, fits: Selection, count: int) -> np.ndarray:
        """`(P, count)`, with 0 for a value that is still to be found."""
        return _table([0.0 if value is None else value for value in self.values], fits, count)

    def limits(self, fits: Selection, count: int) -> np.ndarray | None:
        """`(2, P, count)`: the lower and upper bounds."""
        if self.bounds is None:
            return None
        sides = [pair[side] for side in (0, 1) for pair in self.bounds]
        return _table(sides, fits, count).reshape(2, -1, count)

    def example(self) -> list[float]:
        """Plausible values for the first fit, within its bounds."""
        values = [1.0 if v is None else v if type(v) is float else v[0] for v in self.values]
        limits = self.limits(slice(0, 1), 1)
        return values if limits is None else np.clip(values, *limits[:, :, 0]).tolist()

    def untied(self, model: Model) -> Callable[..., Any]:
        """The model's function of `names` alone."""
        if not self.ties:
            return model.function
        function, wanted, complete = model.function, model.names, self.completion()

        def tied(x: Any, *values: Any) -> Any:
            known = complete(values)
            return function(x, *(known[name] for name in wanted))

        return tied

    def completion(self) -> Callable[[Sequence[Any]], dict[str, Any]]:
        """A function from the values of `names` to those of every parameter, by name."""
        names, ties = self.names, tuple(zip(self.tied, self.ties, strict=True))

        def complete(values: Sequence[Any]) -> dict[str, Any]:
            known = dict(zip(names, values, strict=True))
            for name, tie in ties:
                known[name] = tie((), *(known[each] for each in tie.names))
            return known

        return complete


def _table(values: Sequence[Any], fits: Selection, count: int) -> np.ndarray:
    if all(type(value) is float for value in values):
        column = np.array(values)[:, None]
        return column if count == 1 else np.broadcast_to(column, (len(values), count))
    table = np.empty((len(values), count))
    for row, value in zip(table, values, strict=True):
        row[:] = value if type(value) is float else value[fits]
    return table


def read_parameters(
    model: Model,
    batch: tuple[int, ...],
    p0: Any = None,
    bounds: Any = None,
    fixed: Any = None,
    tied: Any = None,
    shared: Any = (),
) -> Parameters:
    held = _by_name(model, fixed, "fixed", "{'c': 0.0}")
    ties = _read_ties(model, _by_name(model, tied, "tied", "{'w2': '2*w1'}"))
    shared = (shared,) if isinstance(shared, str) else tuple(shared or ())
    model.check_names(shared, "shared")
    for first, second, roles in (
        (held, ties, "fixed and tied"),
        (held, shared, "fixed and shared"),
        (ties, shared, "tied and shared"),
    ):
        if both := [name for name in first if name in second]:
            raise ValueError(f"{both[0]} is both {roles}; choose one")
    names = tuple(name for name in model.names if name not in ties)
    held = {
        name: per_fit(value, f"fixed[{name!r}]", batch, copy=True) for name, value in held.items()
    }
    given = _read_bounds(model, bounds, batch)
    for name, (lower, upper) in given.items():
        if name not in (*held, *ties, *shared) and np.size(lower) and np.all(lower == upper):
            held[name] = lower
    known = {**model.defaults, **_read_starts(model, p0, batch, (*held, *ties)), **held}
    free = [index for index, name in enumerate(names) if name not in held]
    limits = None
    if given or model.bounds:
        _check_bounds(given, held, ties)
        limits = _limits(names, _read_bounds(model, model.bounds, batch) | given, held)
    return Parameters(
        names=names,
        values=[known.get(name) for name in names],
        free=tuple(sorted(free, key=lambda index: names[index] in shared)),
        bounds=limits,
        ties=tuple(ties.values()),
        tied=tuple(ties),
        n_shared=len(set(shared)),
    )


def _check_bounds(bounds: dict[str, Any], held: dict[str, Any], tied: Container[str]) -> None:
    for name, (lower, upper) in bounds.items():
        if name in tied and not _is_open(lower, upper):
            raise ValueError(f"{name} is tied, so it cannot have bounds; bound what it is tied to")
        if name in held and np.any((held[name] < lower) | (held[name] > upper)):
            raise ValueError(f"fixed[{name!r}] lies outside its bounds; change one of them")


def _limits(
    names: Sequence[str], bounds: dict[str, Any], held: Container[str]
) -> list[tuple[Any, Any]] | None:
    """The bounds of each name; None if no free parameter has one."""
    limits = [_OPEN if name in held else bounds.get(name, _OPEN) for name in names]
    return None if all(_is_open(*pair) for pair in limits) else limits


def _is_open(lower: Any, upper: Any) -> bool:
    return bool(np.all(lower == -np.inf) and np.all(upper == np.inf))


def _is_named(value: Any) -> bool:
    """Whether `value` is a dict, or a pandas object labelled with names."""
    return isinstance(value, Mapping) or (
        hasattr(value, "keys") and all(isinstance(key, str) for key in list(value.keys()))
    )


def _by_name(model: Model, value: Any, argument: str, example: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not _is_named(value):
        raise TypeError(f"{argument} must be a dict such as {example}, not {type(value).__name__}")
    model.check_names(value.keys(), argument)
    return dict(value.items())


def per_fit(value: Any, argument: str, batch: tuple[int, ...], copy: bool = False) -> Any:
    """A float, or a flat array with a value for each fit."""
    if isinstance(value, float | int):
        return float(value)
    if value is None:
        raise TypeError(f"{argument} is None; give a number")
    array = np.asarray(numeric(value, argument))
    if array.ndim == 0:
        return float(array)
    sizes = zip(array.shape, batch, strict=False)
    if array.ndim != len(batch) or any(size not in (1, full) for size, full in sizes):
        wanted = f"one number, or one per fit in shape {batch}" if batch else "one number"
        raise ValueError(f"{argument} has shape {array.shape}, but it must be {wanted}")
    flat = np.broadcast_to(array, batch).reshape(-1)
    return flat.astype(float) if copy else flat


def _read_starts(
    model: Model, p0: Any, batch: tuple[int, ...], optional: Sequence[str]
) -> dict[str, Any]:
    """From a dict by name, or an array `(..., n_params)` that may leave out `optional` names."""
    if p0 is None or _is_named(p0):
        named = _by_name(model, p0, "p0", "")
        return {k: per_fit(v, f"p0[{k!r}]", batch) for k, v in named.items() if v is not None}
    if isinstance(p0, list | tuple) and any(value is None for value in p0):
        raise TypeError("p0 holds None; to give only some values, use a dict by name")
    array = np.atleast_1d(np.asarray(numeric(p0, "p0")))
    names = names_on_last_axis(model, array.shape, "p0", optional)
    if array.ndim == 1:
        return dict(zip(names, map(float, array.tolist()), strict=True))
    return {name: per_fit(array[..., i], f"p0 for {name}", batch) for i, name in enumerate(names)}


def names_on_last_axis(
    model: Model, shape: tuple[int, ...], argument: str, optional: Sequence[str] = ()
) -> tuple[str, ...]:
    """The parameters that an array of this shape holds: all, or all but the `optional` ones."""
    if shape[-1] == len(model.names):
        return model.names
    names = tuple(name for name in model.names if name not in optional)
    if shape[-1] != len(names):
        raise ValueError(
            f"{argument} has shape {shape}, but its last axis must hold the model's "
            f"{len(model.names)} parameters ({', '.join(model.names)}); or use a dict by name"
        )
    return names


def bound_pairs(model: Model, bounds: Any) -> dict[str, Any]:
    """`(lower, upper)` by name, from either form of `bounds`."""
    if bounds is None:
        return {}
    if hasattr(bounds, "lb"):  # scipy.optimize.Bounds
        bounds = bounds.lb, bounds.ub
    if _is_named(bounds):
        pairs = _by_name(model, bounds, "bounds", "")
    elif not hasattr(bounds, "__len__") or len(bounds) != 2:
        raise ValueError(
            "bounds must be a dict such as {'tau': (0, None)}, or (lower, upper) with a value "
            f"for each of {', '.join(model.names)} on either side"
        )
    else:
        lower, upper = (_bound_side(model, side) for side in bounds)
        pairs = dict(zip(model.names, zip(lower, upper, strict=True), strict=True))
    for name, pair in pairs.items():
        if not hasattr(pair, "__len__") or len(pair) != 2:
            raise ValueError(f"bounds[{name!r}] must be (lower, upper), with None for no limit")
    return pairs


def _read_bounds(model: Model, bounds: Any, batch: tuple[int, ...]) -> dict[str, tuple[Any, Any]]:
    result = {}
    for name, pair in bound_pairs(model, bounds).items():
        argument = f"bounds[{name!r}]"
        lower, upper = (
            end if side is None else per_fit(side, argument, batch, copy=True)
            for side, end in zip(pair, _OPEN, strict=True)
        )
        if np.any(np.isnan(lower)) or np.any(np.isnan(upper)):
            raise ValueError(f"{argument} holds NaN; use None or inf for no limit")
        if np.any(wrong := np.greater(lower, upper)):
            low, high = (np.broadcast_to(side, wrong.shape)[wrong][0] for side in (lower, upper))
            raise ValueError(
                f"{argument}: the lower bound {low:g} is above the upper bound {high:g}; swap them"
            )
        result[name] = lower, upper
    return result


def _bound_side(model: Model, side: Any) -> Sequence[Any]:
    count = len(model.names)
    if isinstance(side, list | tuple) and len(side) == count and not any(map(np.ndim, side)):
        return side
    if side is None:
        return [None] * count
    if not isinstance(side, jax.Array):
        side = np.asarray(side)
    if side.size == 1:
        return [side.reshape(())] * count
    if np.shape(side)[-1] != count:
        raise ValueError(
            f"a side of bounds has shape {np.shape(side)}, but the model has {count} parameters "
            f"({', '.join(model.names)}); give one value for each, or use a dict by name"
        )
    return [side[..., index] for index in range(count)]


def _read_ties(model: Model, texts: dict[str, Any]) -> dict[str, FormulaFunction]:
    if not texts:
        return {}
    ties = {}
    for name, text in texts.items():
        if not isinstance(text, str):
            raise TypeError(
                f"tied[{name!r}] must be a formula such as '2*w1'; for a number use fixed"
            )
        formula = Formula(text)
        model.check_names(formula.names, f"tied[{name!r}]")
        ties[name] = FormulaFunction(formula, (), formula.names)
    needs = {name: tie.names for name, tie in ties.items()}
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise ValueError(
            f"tied goes in a circle ({' -> '.join(error.args[1])}); leave one of them free"
        ) from None
    return {name: ties[name] for name in order if name in ties}
