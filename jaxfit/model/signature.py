"""Which arguments of a Python function are parameters to fit."""

import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any


class UncountedError(ValueError):
    """A function takes *args, and nothing says how many."""

    leading: Sequence[str] = ()  # the parameters before them


def read_signature(
    function: Callable[..., Any], given: Sequence[str] | None
) -> tuple[Callable[..., Any], tuple[str, ...], dict[str, float]]:
    """The function with positional parameters, their names, and their default values."""
    if given is None and _is_plain(function):  # `inspect` takes as long as a small fit
        code = function.__code__
        return function, code.co_varnames[1 : code.co_argcount], {}
    if hasattr(function, "lower") and hasattr(function, "__wrapped__"):
        function = function.__wrapped__  # jax.jit would answer from its own, maybe stale, trace
    signature = inspect.signature(getattr(function, "pyfunc", function))  # within np.vectorize
    options = _options(function, signature)
    names: list[str] = []
    keywords: list[str] = []
    defaults: dict[str, float] = {}
    skipped = False
    for place, each in enumerate(signature.parameters.values()):
        if each.kind is each.VAR_POSITIONAL:
            if given is None:
                error = UncountedError(
                    "the model takes *args, so its parameters cannot be counted; "
                    "give p0, or use jaxfit.Model(function, names=[...])"
                )
                error.leading = names
                raise error
            return function, tuple(given), defaults
        if place == 0:
            continue  # x
        has_default = each.default is not each.empty
        numeric = isinstance(each.default, numbers.Real) and not isinstance(each.default, bool)
        if each.kind is each.VAR_KEYWORD or (has_default and (each.name in options or not numeric)):
            skipped = True
            continue
        names.append(each.name)
        if skipped or each.kind is each.KEYWORD_ONLY:
            keywords.append(each.name)
        if has_default:
            defaults[each.name] = float(each.default)
    if given is not None and list(given) != names:
        raise ValueError(f"names is for f(x, *p); this function names its own: {', '.join(names)}")
    if keywords:
        function = _by_position(function, len(names) - len(keywords), tuple(keywords))
    return function, tuple(names), defaults


def _is_plain(function: Callable[..., Any]) -> bool:
    """Whether it has only positional arguments, with no defaults, and no decorator's signature."""
    if not inspect.isfunction(function) or vars(function) or function.__defaults__:
        return False
    code = function.__code__
    return not (code.co_kwonlyargcount or code.co_flags & inspect.CO_VARARGS)


def _options(function: Callable[..., Any], signature: inspect.Signature) -> set[str]:
    """The arguments whose default is a setting, and no start: keyword-only, or settled."""
    settled: set[str] = set()
    # `partial` makes every argument after a settled one keyword-only, so ask the function beneath.
    if isinstance(function, functools.partial):
        signature, settled = inspect.signature(function.func), set(function.keywords)
    declared = signature.parameters.values()
    return settled | {each.name for each in declared if each.kind is each.KEYWORD_ONLY}


def _by_position(
    function: Callable[..., Any], count: int, keywords: tuple[str, ...]
) -> Callable[..., Any]:
    """`function`, whose parameters after the first `count` are passed on as `keywords`."""

    def positional(x: Any, *values: Any) -> Any:
        return function(x, *values[:count], **dict(zip(keywords, values[count:], strict=True)))

    return positional
