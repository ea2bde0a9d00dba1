"""The formula, bounds, derived quantities and symmetry of each ready-made model.

A width that enters only as its square has a sign rule and no bound: at a bound of zero the model is
0/0 or has no slope, and a step that lands there cannot come back.
"""

import numbers
from typing import Any

from jaxfit.model.model import Model
from jaxfit.models import symmetries


def _model(label: str, formula: str, order: str = "", **options: Any) -> Model:
    model = Model(formula, names=order.split() or None, **options)
    model.label = label
    return model


def polynomial(degree: int) -> Model:
    """`c0 + c1*x + c2*x^2 + ...` up to the power `degree`."""
    if not isinstance(degree, numbers.Integral) or degree < 0:
        raise ValueError(f"degree is {degree!r}; give a whole number, 0 or more")
    terms = ["c0", "c1*x", *(f"c{k}*x^{k}" for k in range(2, degree + 1))]
    return _model(f"polynomial({degree})", " + ".join(terms[: degree + 1]))


constant = _model("constant", "offset")
line = _model("line", "slope*x + intercept")

exponential = _model(
    "exponential",
    "amplitude*exp(-x/tau) + offset",
    derived={"half_life": "log(2)*tau", "rate": "1/tau"},
)
double_exponential = _model(
    "double_exponential",
    "amplitude1*exp(-x/tau1) + amplitude2*exp(-x/tau2) + offset",
    derived={
        "half_life1": "log(2)*tau1",
        "half_life2": "log(2)*tau2",
        "mean_tau": "(amplitude1*tau1 + amplitude2*tau2)/(amplitude1 + amplitude2)",
    },
    canonical=symmetries.fast_first,
)
stretched_exponential = _model(
    "stretched_exponential",
    "amplitude*exp(-(x/tau)^beta) + offset",
    bounds={"beta": (0, None)},
    derived={"half_life": "tau*log(2)^(1/beta)", "mean_tau": "tau*gamma(1 + 1/beta)"},
)
power_law = _model("power_law", "amplitude*x^exponent")

gaussian = _model(
    "gaussian",
    "height*exp(-0.5*((x - center)/sigma)^2)",
    derived={"fwhm": "sqrt(8*log(2))*abs(sigma)", "area": "sqrt(2*pi)*height*abs(sigma)"},
    canonical=symmetries.positive("sigma"),
)
lorentzian = _model(
    "lorentzian",
    "height/(1 + ((x - center)/gamma)^2)",
    derived={"fwhm": "2*abs(gamma)", "area": "pi*height*abs(gamma)"},
    canonical=symmetries.positive("gamma"),
)
voigt = _model(
    "voigt",
    "area*voigt_profile(x - center, abs(sigma), gamma)",
    bounds={"gamma": (0, None)},
    derived={
        "fwhm": "voigt_fwhm(abs(sigma), gamma)",
        "height": "area*voigt_profile(0, abs(sigma), gamma)",
    },
    canonical=symmetries.positive("sigma"),
)
pseudo_voigt = _model(
    "pseudo_voigt",
    "height*(fraction/(1 + 4*((x - center)/fwhm)^2)"
    " + (1 - fraction)*exp(-4*log(2)*((x - center)/fwhm)^2))",
    "height center fwhm fraction",
    bounds={"fraction": (0, 1)},
    derived={"area": "height*abs(fwhm)/2*(pi*fraction + sqrt(pi/log(2))*(1 - fraction))"},
    canonical=symmetries.positive("fwhm"),
)

logistic = _model(
    "logistic",
    "plateau/(1 + exp(-rate*(x - center)))",
    "plateau center rate",
    derived={"max_slope": "plateau*rate/4", "lag": "center - 2/rate"},
)
gompertz = _model(
    "gompertz",
    "plateau*exp(-exp(-rate*(x - center)))",
    "plateau center rate",
    derived={"max_slope": "plateau*rate/exp(1)", "lag": "center - 1/rate"},
)
dose_response = _model(
    "dose_response",
    "bottom + (top - bottom)/(1 + (x/abs(ec50))^-hill)",
    derived={"log_ec50": "log10(abs(ec50))", "span": "top - bottom"},
    canonical=symmetries.top_above_bottom,
)
michaelis_menten = _model(
    "michaelis_menten",
    "vmax*x/(km + x)",
    bounds={"km": (0, None)},
    derived={"efficiency": "vmax/km"},
)

sine = _model(
    "sine",
    "amplitude*sin(2*pi*frequency*x + phase) + offset",
    derived={"period": "1/abs(frequency)"},
    canonical=symmetries.wave,
)
damped_sine = _model(
    "damped_sine",
    "amplitude*sin(2*pi*frequency*x + phase)*exp(-x/tau) + offset",
    derived={
        "period": "1/abs(frequency)",
        "half_life": "log(2)*tau",
        "quality": "pi*abs(frequency)*tau",
    },
    canonical=symmetries.wave,
)


def _spot(*widths: str) -> dict[str, str]:
    """The derived quantities of a 2-D Gaussian with one width or two."""
    fwhm = {name.replace("sigma", "fwhm"): f"sqrt(8*log(2))*abs({name})" for name in widths}
    return fwhm | {"volume": f"2*pi*height*abs({widths[0]}*{widths[-1]})"}


gaussian_2d = _model(
    "gaussian_2d",
    "height*exp(-0.5*(((x1 - center_x)/sigma)^2 + ((x2 - center_y)/sigma)^2)) + offset",
    "height center_x center_y sigma offset",
    derived=_spot("sigma"),
    canonical=symmetries.positive("sigma"),
)
elliptic_gaussian_2d = _model(
    "elliptic_gaussian_2d",
    "height*exp(-0.5*(((x1 - center_x)/sigma_x)^2 + ((x2 - center_y)/sigma_y)^2)) + offset",
    "height center_x center_y sigma_x sigma_y offset",
    derived=_spot("sigma_x", "sigma_y"),
    canonical=symmetries.positive("sigma_x", "sigma_y"),
)
rotated_gaussian_2d = _model(
    "rotated_gaussian_2d",
    "height*exp(-0.5*((((x1 - center_x)*cos(angle) + (x2 - center_y)*sin(angle))/sigma_major)^2"
    " + (((x2 - center_y)*cos(angle) - (x1 - center_x)*sin(angle))/sigma_minor)^2)) + offset",
    "height center_x center_y sigma_major sigma_minor angle offset",
    derived=_spot("sigma_major", "sigma_minor"),
    canonical=symmetries.major_axis_first,
)
