"""Ready-made models, which fit with no start and give one canonical answer.

>>> import jaxfit as jf
>>> (jf.models.gaussian + jf.models.line).names
('height', 'center', 'sigma', 'slope', 'intercept')
"""

from jaxfit.model.model import Model
from jaxfit.models.library import (
    constant,
    damped_sine,
    dose_response,
    double_exponential,
    elliptic_gaussian_2d,
    exponential,
    gaussian,
    gaussian_2d,
    gompertz,
    line,
    logistic,
    lorentzian,
    michaelis_menten,
    polynomial,
    power_law,
    pseudo_voigt,
    rotated_gaussian_2d,
    sine,
    stretched_exponential,
    voigt,
)

__all__ = [
    "catalog", "constant", "damped_sine", "dose_response", "double_exponential",
    "elliptic_gaussian_2d", "exponential", "gaussian", "gaussian_2d", "gompertz", "line",
    "logistic", "lorentzian", "michaelis_menten", "polynomial", "power_law", "pseudo_voigt",
    "rotated_gaussian_2d", "sine", "stretched_exponential", "voigt",
]  # fmt: skip


def catalog() -> dict[str, Model]:
    """Every ready-made model by name. `polynomial` is a function of the degree, and not listed."""
    return {name: value for name, value in globals().items() if isinstance(value, Model)}
