"""Vectorised forms of the functions that XLA's CPU back end computes one value at a time.

Each is a range reduction and a polynomial, accurate to a few roundings of its argument and
result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Chebyshev, Polynomial, chebyshev

_LOG_2 = Decimal(2).ln()


class Elementary:
    """The rewrites for one evaluation of a program, by the name of the primitive they replace.

    `one` is 1.0, but unknown to the compiler. XLA would recompute a chain of cheap operations in
    each derivative that uses it; it does not repeat a division, so each chain ends in one.
    """

    def __init__(self, one: Array) -> None:
        self.one = one
        self.double = one.dtype == np.float64
        self._results: dict[tuple[str, int], tuple[Array, Array]] = {}

    def find(self, name: str) -> Callable[..., Array] | None:
        single = ("exp", "div", "integer_pow", "pow", "sin", "cos", "tan", "atan", "abs", "log")
        double = ("log1p", "erf", "erfc")
        return getattr(self, name) if name in single or (self.double and name in double) else None

    def _once(self, name: str, function: Callable[[Array], Array], x: Array) -> Array:
        if (name, id(x)) not in self._results:
            self._results[name, id(x)] = x, function(x)
        return self._results[name, id(x)][1]

    def reciprocal(self, x: Array) -> Array:
        return self._once("reciprocal", lambda x: self.one / x, x)

    def div(self, x: Array, y: Array, **_: Any) -> Array:
        return x * self.reciprocal(y)

    def integer_pow(self, x: Array, *, y: int) -> Array:
        return lax.integer_pow(x if y >= 0 else self.reciprocal(x), abs(y))

    def abs(self, x: Array, **_: Any) -> Array:
        return self._once("abs", jnp.abs, x)

    def exp(self, x: Array, **_: Any) -> Array:
        # e^x = 2^k e^r with |r| <= log(2) / 2, and e^r = (E + O) / (E - O) for the even and odd
        # parts of a Pade approximant.
        integer, bits, bias = (np.int64, 52, 1023) if self.double else (np.int32, 23, 127)
        low, high = (x.dtype.type(k * math.log(2)) for k in (1 - bias, bias + 2))
        x = lax.clamp(low, x, high)
        # Adding 1.5 * 2^bits rounds, and leaves the exponent field of 2^(k - 1) in the low bits.
        # At the ends of the range that field means zero and infinity.
        shift = self.one * (1.5 * 2**bits + bias - 1)
        shifted = x * (1 / math.log(2)) + shift
        power = lax.bitcast_convert_type(
            lax.bitcast_convert_type(shifted, integer) << bits, x.dtype
        )
        k, head = shifted - shift, math.floor(math.log(2) * 2 ** (bits - 11)) / 2 ** (bits - 11)
        r = (x - k * head) - k * float(_LOG_2 - Decimal(head))
        order = 6 if self.double else 3
        terms = [math.comb(order, i) / math.perm(2 * order, i) for i in range(order + 1)]
        even, odd = _horner(terms[::2], r * r), r * _horner(terms[1::2], r * r)
        return (even + odd) * power / ((even - odd) * 0.5)

    def log(self, x: Array, **_: Any) -> Array:
        return self._once("log", self._log if self.double else jnp.log, x)

    def _log(self, x: Array) -> Array:
        # x = 2^k m with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh((m - 1) / (m + 1)).
        bits = lax.bitcast_convert_type(x, np.int64)
        k = (bits - np.float64(0.5**0.5).view(np.int64)) >> 52
        m = lax.bitcast_convert_type(bits - (k << 52), np.float64)
        s = (m - 1) / (m + 1)
        series = s * _horner([2 / (2 * i + 1) for i in range(10)], s * s)
        value = jnp.where(x < np.inf, k.astype(x.dtype) * math.log(2) + series, x)
        return jnp.where(x > 0, value, jnp.where(x == 0, -np.inf, np.nan)) / self.one

    def log1p(self, x: Array, **_: Any) -> Array:
        rounded = self.one + x
        lost = (x - (rounded - self.one)) / rounded
        return self._log(rounded) + jnp.where(jnp.isfinite(lost), lost, 0)

    def pow(self, x: Array, y: Array, **_: Any) -> Array:
        y = y.astype(x.dtype)
        exponent = y * self.log(self.abs(x))
        size = self.exp(jnp.where((y == 0) | (self.abs(x) == 1), 0, exponent))
        sign = jnp.where(jnp.floor(y) != y, np.nan, jnp.where(2 * jnp.floor(y / 2) == y, 1, -1))
        sign = jnp.where((x == -np.inf) & (sign != sign), 1, sign)
        return jnp.where(x < 0, sign.astype(x.dtype) * size, size)

    def sin(self, x: Array, **_: Any) -> Array:
        return self._sine(x, 0.0)

    def cos(self, x: Array, **_: Any) -> Array:
        return self._sine(x, 0.5)

    def tan(self, x: Array, **_: Any) -> Array:
        return self.sin(x) / self.cos(x)

    def _sine(self, x: Array, shift: float) -> Array:
        """sin(x + shift pi) = (-1)^k sin r, where r = x - (k - shift) pi lies within pi / 2."""
        k = jnp.floor(x * (1 / math.pi) + (shift + 0.5))
        r = x
        for part in _pi_parts(26 if self.double else 11):
            r = r - (k - shift) * part
        r = jnp.clip(r, -1.6, 1.6)  # where the spacing of floats exceeds pi, stay a sine
        r = jnp.where(2 * jnp.floor(k * 0.5) == k, r, -r)
        terms = [(-1) ** i / math.factorial(2 * i + 1) for i in range(11 if self.double else 6)]
        return jnp.clip(r * _horner(terms, r * r), -1, 1) / self.one

    def atan(self, x: Array, **_: Any) -> Array:
        # atan a = pi/4 + atan((a - 1) / (a + 1)) = pi/2 + atan(-1 / a)
        a, edge = jnp.abs(x), math.tan(math.pi / 8)
        low, high = a <= edge, a > 1 / edge
        t = jnp.where(low, a, jnp.where(high, -1, a - 1)) / jnp.where(
            low, 1, jnp.where(high, a, a + 1)
        )
        base = jnp.where(low, 0, jnp.where(high, math.pi / 2, math.pi / 4)).astype(x.dtype)
        value = base + t * _horner(_atan_terms(11 if self.double else 5), t * t)
        return jnp.where(x < 0, -value, value) / self.one

    def erf(self, x: Array, **_: Any) -> Array:
        terms = [
            (-1) ** i * 2 / (math.pi**0.5 * math.factorial(i) * (2 * i + 1)) for i in range(10)
        ]
        far = jnp.sign(x) * (1 - self._erfc_of_positive(jnp.abs(x)))
        return jnp.where(jnp.abs(x) < 0.3, x * _horner(terms, x * x), far) / self.one

    def erfc(self, x: Array, **_: Any) -> Array:
        tail = self._erfc_of_positive(jnp.abs(x))
        return jnp.where(x < 0, 2 - tail, tail) / self.one

    def _erfc_of_positive(self, a: Array) -> Array:
        t = 4 / (4 + a)
        return self.exp(-a * a) * t * _horner(_erfc_terms(), 2 * t - 1)


def _horner(terms: Sequence[float], x: Array) -> Array:
    total = lax.full_like(x, terms[-1])
    for term in terms[-2::-1]:
        total = lax.add(lax.mul(total, x), x.dtype.type(term))
    return total


@functools.cache
def _erfc_terms() -> list[float]:
    """erfcx(a) / t in powers of 2t - 1, where t = 4 / (4 + a)."""
    from scipy.special import erfcx

    u = chebyshev.chebpts1(400)
    fitted = Chebyshev.fit(u, erfcx(8 / (u + 1) - 4) * 2 / (u + 1), 22, [-1, 1])
    return [float(term) for term in fitted.convert(kind=Polynomial).coef]


@functools.cache
def _atan_terms(degree: int) -> list[float]:
    """atan(t) / t in powers of t^2, up to t = tan(pi / 8)."""
    domain = [0, math.tan(math.pi / 8) ** 2]
    fitted = Chebyshev.interpolate(lambda s: np.arctan(s**0.5) / s**0.5, degree, domain)
    return [float(term) for term in fitted.convert(kind=Polynomial).coef]


def _pi_parts(bits: int) -> tuple[float, float, float]:
    """Pi as a sum whose first two terms have so few bits that their multiples are exact."""
    first = math.floor(math.pi * 2.0 ** (bits - 2)) / 2.0 ** (bits - 2)
    second = math.floor((math.pi - first) * 2.0 ** (2 * bits - 2)) / 2.0 ** (2 * bits - 2)
    return first, second, (math.pi - first - second) + math.sin(math.pi)
