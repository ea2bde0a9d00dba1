"""Special functions that JAX lacks or loops over, from elementwise operations on real numbers.

JAX's own `wofz` loops over a table, which would keep a model off the pointwise path. The method
here is that of J. A. C. Weideman, SIAM J. Numer. Anal. 31 (1994) 1497: in the upper half plane,

    w(z) = u / sqrt(pi) + 2 u^2 p(2 L u - 1),  where u = 1 / (L - iz)

and p is a real polynomial. The error is below 1e-13 of |w|.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_TERMS = 36
_L = math.sqrt(_TERMS / math.sqrt(2))
_ROOT_PI = math.sqrt(math.pi)

_Pair = tuple[Array, Array]  # real and imaginary parts: XLA does not vectorise complex numbers


@jax.jit
def wofz(z: Any) -> Array:
    """The Faddeeva function, `exp(-z^2) erfc(-iz)`."""
    return lax.complex(*_scaled_faddeeva(*_floats(jnp.real(z), jnp.imag(z), 1.0)))


@jax.jit
def voigt_profile(x: Any, sigma: Any, gamma: Any) -> Array:
    """A Gaussian of deviation `sigma` convolved with a Lorentzian of half width `gamma`."""
    x, sigma, gamma = _floats(x, sigma, gamma)
    sign = jnp.where(sigma < 0, -1, 1).astype(x.dtype)  # scipy continues it to negative widths
    return sign * _scaled_faddeeva(x, sign * gamma, jnp.abs(sigma) * 2**0.5)[0] / _ROOT_PI


@jax.jit
def voigt_fwhm(sigma: Any, gamma: Any) -> Array:
    """The full width at half maximum of `voigt_profile`."""
    half_height = voigt_profile(0.0, sigma, gamma) / 2

    def newton(_: int, x: Array) -> Array:
        value, slope = jax.jvp(lambda x: voigt_profile(x, sigma, gamma), (x,), (jnp.ones_like(x),))
        return x - (value - half_height) / slope

    # Whiting's estimate is within about 1%, and each step squares the error.
    estimate = gamma / 2 + jnp.sqrt(gamma**2 / 4 + 2 * math.log(2) * sigma**2)
    return 2 * lax.fori_loop(0, 4, newton, estimate)


@jax.jit
def erfcx(x: Any) -> Array:
    """`exp(x^2) erfc(x)` of a real x, without overflow in the first factor."""
    return _scaled_faddeeva(*_floats(0.0, x, 1.0))[0]


@jax.jit
def dawsn(x: Any) -> Array:
    """Dawson's integral of a real x."""
    return _scaled_faddeeva(*_floats(x, 0.0, 1.0))[1] * (_ROOT_PI / 2)


@functools.partial(jax.jit, static_argnums=0)
def bessel_j(order: int, x: Any) -> Array:
    """The Bessel function J0 or J1 of a real x."""
    (x,) = _floats(x)
    near = jnp.abs(x) < 20
    # Bessel's integral, by the midpoint rule on a quarter turn: the error is about J52(x).
    nodes = np.sin((np.arange(13) + 0.5) * np.pi / 26).tolist()
    integral = sum(s * jnp.sin(s * x) if order else jnp.cos(s * x) for s in nodes) / len(nodes)
    # Hankel's expansion for large arguments, DLMF 10.17.3.
    far = jnp.where(near, 20, jnp.abs(x))
    term, sums = jnp.ones_like(far), [jnp.ones_like(far), jnp.zeros_like(far)]
    for k in range(1, 16):
        term *= (-1) ** (k + 1) * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k) / far
        sums[k % 2] += term
    phase = far - math.pi * (order / 2 + 0.25)
    wave = (sums[0] * jnp.cos(phase) - sums[1] * jnp.sin(phase)) / jnp.sqrt(math.pi / 2 * far)
    return jnp.where(near, integral, wave * jnp.sign(x) if order else wave)


def _floats(*values: Any) -> list[Array]:
    dtype = jnp.result_type(*values, float)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError("only wofz takes complex arguments; write the model with it")
    return [jnp.asarray(value, dtype) for value in values]


def _scaled_faddeeva(x: Array, y: Array, scale: Array) -> _Pair:
    """w((x + iy) / scale) / scale, in a form that holds down to a scale of zero."""
    below = y < 0
    along = _L * scale + jnp.where(below, -y, y)
    norm = along * along + x * x
    u = along / norm, x / norm
    series = _times(u, _polynomial(2 * _L * scale * u[0] - 1, 2 * _L * scale * u[1]))
    real, imag = _times(u, (1 / _ROOT_PI + 2 * scale * series[0], 2 * scale * series[1]))

    # Below the real axis, w(z) = 2 exp(-z^2) - conj w(conj z). Elsewhere, harmless arguments keep
    # an overflow in this unused term out of the derivatives.
    reflected = below & (scale > 0)
    unit = jnp.where(reflected, scale, 1)
    a, b = x / unit, jnp.where(reflected, y, 0) / unit
    size = jnp.where(reflected, 2 / unit, 0) * jnp.exp((b - a) * (b + a))
    return (
        size * jnp.cos(2 * a * b) + jnp.where(below, -real, real),
        imag - size * jnp.sin(2 * a * b),
    )


def _times(first: _Pair, second: _Pair) -> _Pair:
    (a, b), (c, d) = first, second
    return a * c - b * d, a * d + b * c


@jax.custom_jvp
def _polynomial(real: Array, imag: Array) -> _Pair:
    return _evaluate(_coefficients(0), real, imag)


@_polynomial.defjvp
def _polynomial_jvp(point: _Pair, tangent: _Pair) -> tuple[_Pair, _Pair]:
    """One evaluation of p' serves every parameter."""
    return _polynomial(*point), _times(_evaluate(_coefficients(1), *point), tangent)


def _evaluate(terms: Sequence[float], real: Array, imag: Array) -> _Pair:
    """Divide by the real quadratic with this root, and evaluate the remainder a z + b."""
    twice, square = real + real, real * real + imag * imag
    a, b = terms[-1] * twice + terms[-2], terms[-3] - terms[-1] * square
    for term in terms[-4::-1]:
        a, b = b + twice * a, term - square * a
    return a * real + b, a * imag


@functools.cache
def _coefficients(derivative: int) -> list[float]:
    """p has the Fourier coefficients of (L^2 + t^2) exp(-t^2), where t = L tan(angle / 2)."""
    count = 4 * _TERMS
    t = _L * np.tan(np.pi * np.arange(count) / count)
    series = np.fft.rfft((_L**2 + t**2) * np.exp(-(t**2))).real / count
    return np.polynomial.polynomial.polyder(series[1 : _TERMS + 1], derivative).tolist()
