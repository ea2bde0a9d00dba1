"""`Model`: a function of x and named parameters, and the ways to make and combine one."""

import copy
import operator
import pickle
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import cloudpickle
import jax
import numpy as np

from jaxfit.model.formula import Formula, formula_function
from jaxfit.model.numpy_calls import numpy_on_tracers, on_host
from jaxfit.model.signature import UncountedError, read_signature

Values = dict[str, Any]


class Model:
    """A curve with named parameters.

    Args:
        definition: a function `f(x, a, b, ...)` or a formula such as `"a*exp(-x/tau) + c"`.
        names: the parameter names of `f(x, *p)`, or those of a formula in another order.
        variables: a formula's predictors, if they are not `x` or `x1`, `x2`, ...
        bounds: natural limits such as `{"tau": (0, None)}`. A fit's own `bounds` replace them.
        derived: formulas of the parameters by name, for `Fit.derive` and the summary.
        canonical: takes a dict of parameter arrays and returns, for a model with symmetries, the
            changed entries of the preferred set that gives the same curve.

    Models combine with `+`, `-` and `*`, and are called like their function.
    """

    def __init__(
        self,
        definition: "ModelLike",
        *,
        names: Sequence[str] | None = None,
        variables: Sequence[str] | None = None,
        bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
        derived: Mapping[str, str] | None = None,
        canonical: Callable[[Values], Values] | None = None,
    ) -> None:
        self.function: Callable[..., Any]  # takes x, then the parameters by position
        self.names: tuple[str, ...]
        self.formula: str | None = None  # the text, if the model was given as one
        self.defaults: dict[str, float] = {}
        self.bounds: dict[str, tuple[float | None, float | None]] = {}
        self.derived: dict[str, Callable[[Values], Any]] = {}
        self.canonical: Callable[[Values], Values] | None = None
        self.kind: Hashable  # equal for models that are the same curve under other names
        # The kind and names of each term of a sum. Terms of one kind can trade places.
        self.parts: tuple[tuple[Hashable, tuple[str, ...]], ...] = ()
        if isinstance(definition, Model):
            vars(self).update(vars(definition))
        elif isinstance(definition, str):
            parsed = formula_function(definition, tuple(variables or ()), tuple(names or ()))
            self.function, self.names = parsed, parsed.names
            self.label = self.formula = definition
            self.kind = definition, parsed.variables, parsed.names
        elif callable(definition):
            self.function, self.names, self.defaults = read_signature(definition, names)
            name = getattr(getattr(definition, "func", definition), "__name__", "model")
            self.label = "model" if name == "<lambda>" else name
            self.kind = definition if isinstance(definition, types.FunctionType) else object()
        else:
            raise TypeError(
                "model must be a function f(x, a, b, ...), a formula or a jaxfit.Model, "
                f"not {type(definition).__name__}"
            )
        if not self.names:
            raise ValueError(f"the model {self.label!r} has no parameters to fit; add one")
        if bounds:
            self.check_names(bounds, "bounds")
            self.bounds = {**self.bounds, **bounds}
        for name, text in (derived or {}).items():
            quantity = Formula(text)
            self.check_names(quantity.names, f"derived[{name!r}]")
            if name in self.names:
                raise ValueError(f"derived names {name!r}, which is a parameter; rename it")
            self.derived = {**self.derived, name: quantity}
        self.canonical = canonical or self.canonical

    def __call__(self, x: Any, *values: Any, **named: Any) -> Any:
        """The curve at `x`: a float64 NumPy array, unless JAX is tracing an argument."""
        self.check_names(named, "the call")
        given = {**self.defaults, **dict(zip(self.names, values, strict=False)), **named}
        if len(values) > len(self.names) or len(given) < len(self.names):
            raise TypeError(f"the model takes x and then {', '.join(self.names)}")
        arguments = [x, *(given[name] for name in self.names)]
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            with numpy_on_tracers():
                x = np.asarray(x, float) if isinstance(x, list | range) else x
                return self.function(x, *arguments[1:])
        with on_host(), jax.ensure_compile_time_eval():
            output = self.function(*map(_in_float64, arguments))
        return output if isinstance(output, jax.core.Tracer) else np.array(output)[()]

    def __repr__(self) -> str:
        return f"Model({self.label!r}, parameters: {', '.join(self.names)})"

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(vars(self))  # plain pickle refuses lambdas and closures

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))

    def __copy__(self) -> "Model":
        return Model(self)

    def check_names(self, names: Any, argument: str) -> None:
        """Raise unless each of `names` is a parameter."""
        for name in names:
            if name not in self.names:
                raise ValueError(
                    f"{argument} names {name!r}, which is not a parameter of the model; "
                    f"use one of {', '.join(self.names)}"
                )

    def prefixed(self, prefix: str) -> "Model":
        """The same model with `prefix` before the name of each parameter and derived quantity."""

        def renamed(mapping: Mapping[str, Any]) -> dict[str, Any]:
            return {prefix + name: value for name, value in mapping.items()}

        def plain(values: Values) -> Values:
            return {name: values[prefix + name] for name in self.names}

        model = copy.copy(self)
        model.names, model.formula = tuple(prefix + name for name in self.names), None
        model.defaults, model.bounds = renamed(self.defaults), renamed(self.bounds)
        model.derived = renamed({k: lambda v, f=f: f(plain(v)) for k, f in self.derived.items()})
        model.parts = tuple((f, tuple(prefix + n for n in names)) for f, names in self.parts)
        if canonical := self.canonical:
            model.canonical = lambda values: renamed(canonical(plain(values)))
        return model

    def without(self, *names: str) -> "Model":
        """The same model with `names`, such as an offset, set to zero and removed."""
        self.check_names(names, "without")
        function, every, zeros = self.function, self.names, dict.fromkeys(names, 0.0)

        def kept(mapping: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in mapping.items() if name not in zeros}

        def reduced(kind: Hashable, own: tuple[str, ...]) -> tuple[Hashable, tuple[str, ...]]:
            gone = tuple(i for i, name in enumerate(own) if name in zeros)
            return (kind, gone) if gone else kind, tuple(n for n in own if n not in zeros)

        def padded(rule: Callable[[Values], Any]) -> Callable[[Values], Any]:
            return lambda values: rule(values | zeros)

        def rest_only(x: Any, *values: Any) -> Any:
            given = zeros | dict(zip(rest, values, strict=True))
            return function(x, *(given[name] for name in every))

        kind, rest = reduced(self.kind, every)
        model = Model(rest_only, names=rest, bounds=kept(self.bounds))
        model.label, model.kind, model.defaults = self.label, kind, kept(self.defaults)
        model.derived = {name: padded(each) for name, each in self.derived.items()}
        model.parts = tuple(reduced(*part) for part in self.parts)
        if canonical := self.canonical:
            model.canonical = lambda values: kept(padded(canonical)(values))
        return model

    def __add__(self, other: "ModelLike") -> "Model":
        return _combine(operator.add, "+", self, other)

    def __sub__(self, other: "ModelLike") -> "Model":
        return _combine(operator.sub, "-", self, other)

    def __mul__(self, other: "ModelLike") -> "Model":
        return _combine(operator.mul, "*", self, other)

    def __radd__(self, other: "ModelLike | int") -> "Model":
        return self if isinstance(other, int) and other == 0 else Model(other) + self  # type: ignore[arg-type]

    def __rmul__(self, other: "ModelLike") -> "Model":
        return Model(other) * self


ModelLike = Model | str | Callable[..., Any]


def as_model(model: ModelLike, *examples: Any) -> Model:
    """`model` as a `Model`. `examples` such as p0 and fixed name or count the p of `f(x, *p)`."""
    if isinstance(model, Model):
        return model
    try:
        return Model(model)
    except UncountedError as error:
        names = _names_from(examples, error.leading)
        if not names:
            raise
        return Model(model, names=[*error.leading, *(n for n in names if n not in error.leading)])


def _names_from(examples: Sequence[Any], leading: Sequence[str]) -> list[str]:
    """The keys of the dicts; or if an array comes first, p0, p1, ... after the `leading` names."""
    names: list[str] = []
    for example in examples:
        if isinstance(example, Mapping):
            names += [name for name in example if name not in names]
        elif example is not None and not names:
            count = np.shape(example)[-1] if np.ndim(example) else 1
            return [*leading, *(f"p{i}" for i in range(count - len(leading)))]
    return names


def _in_float64(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_in_float64, value))
    array = np.asarray(value)
    numeric = array.dtype.kind in "biufc"
    return array.astype(np.promote_types(array.dtype, np.float64))[()] if numeric else value


def _combine(join: Callable[..., Any], symbol: str, left: Model, other: ModelLike) -> Model:
    right = Model(other)
    if both := [name for name in left.names if name in right.names]:
        raise ValueError(
            f"both models have a parameter called {both[0]!r}; "
            "rename one model's with .prefixed('p1_') and use tied= if they should be equal, "
            f"or drop one with .without({both[0]!r})"
        )
    first, second, count = left.function, right.function, len(left.names)
    model = Model(
        lambda x, *values: join(first(x, *values[:count]), second(x, *values[count:])),
        names=left.names + right.names,
        bounds=left.bounds | right.bounds,
    )
    labels = [
        m.label if symbol == "+" or m.label.isidentifier() else f"({m.label})"
        for m in (left, right)
    ]
    model.label = f" {symbol} ".join(labels)
    model.kind, model.defaults = (left.kind, symbol, right.kind), left.defaults | right.defaults
    # A name with two meanings is dropped, or it would silently answer for one side only.
    taken = {*model.names, *(left.derived.keys() & right.derived.keys())}
    model.derived = {k: f for k, f in (left.derived | right.derived).items() if k not in taken}
    terms = {"+": (left, right), "-": (left,), "*": ()}[symbol]
    model.parts = sum((m.parts or ((m.kind, m.names),) for m in terms), ())
    if rules := [m.canonical for m in (left, right) if m.canonical]:
        model.canonical = lambda values: {k: v for rule in rules for k, v in rule(values).items()}
    return model
