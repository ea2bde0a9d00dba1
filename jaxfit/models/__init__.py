"""Ready-made models."""

from jaxfit.model.model import Model


def _named(label: str, formula: str) -> Model:
    model = Model(formula)
    model.label = label
    return model


def polynomial(degree: int) -> Model:
    """`c0 + c1*x + ... + cn*x^n`."""
    terms = ["c0", "c1*x", *(f"c{k}*x^{k}" for k in range(2, degree + 1))]
    return _named(f"polynomial({degree})", " + ".join(terms[: degree + 1]))


constant = _named("constant", "offset")
line = _named("line", "slope*x + intercept")
exponential = _named("exponential", "amplitude*exp(-x/tau) + offset")
gaussian = _named("gaussian", "height*exp(-0.5*((x - center)/sigma)^2)")


def catalog() -> dict[str, Model]:
    """Every ready-made model by name."""
    return {name: value for name, value in globals().items() if isinstance(value, Model)}
