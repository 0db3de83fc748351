"""Powers of float64 scalars or vectors, from plain arithmetic: the same bits on every CPU."""

import math
from typing import Any

import numpy as np

from nearkin.simd.compiling import inlined
from nearkin.simd.operations import maximum, minimum, reinterpret, select

_ROUNDING_CONSTANT = 1.5 * 2**52  # adding it leaves the nearest integer in the low bits
_ROUNDING_CONSTANT_BITS = 0x4338000000000000
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
# Series, highest term first: log2((1 + s) / (1 - s)) / s in s**2, and 2**r in r.
_LOG_SERIES = tuple(2 / math.log(2) / n for n in range(21, 0, -2))
_EXP_SERIES = tuple(math.log(2) ** n / math.factorial(n) for n in range(13, -1, -1))
_MAX_MULTIPLIED_EXPONENT = 8


@inlined
def power(base: Any, exponent: float) -> Any:
    """base ** exponent, for base >= 0 and exponent > 0.

    The relative error is about 2**-52 times (1 + the size of the result's logarithm).
    """
    if exponent <= _MAX_MULTIPLIED_EXPONENT and exponent == int(exponent):
        product = base
        for _ in range(int(exponent) - 1):
            product = product * base
        return product
    return select(base > 0.0, _exp2(_log2(base) * exponent), 0.0)


@inlined
def _evaluate_polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    value = x * coefficients[0] + coefficients[1]
    for index in range(2, len(coefficients)):
        value = value * x + coefficients[index]
    return value


@inlined
def _log2(x: Any) -> Any:
    bits = reinterpret(x, np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = reinterpret(bits - (exponent << 52), np.float64)  # within a root of 2 from 1
    s = (mantissa - 1.0) / (mantissa + 1.0)
    integer_part = reinterpret(exponent + _ROUNDING_CONSTANT_BITS, np.float64) - _ROUNDING_CONSTANT
    return integer_part + s * _evaluate_polynomial(_LOG_SERIES, s * s)


@inlined
def _exp2(x: Any) -> Any:
    x = minimum(maximum(x, -1023.0), 1024.0)  # these two exponents encode zero and infinity
    rounded = x + _ROUNDING_CONSTANT
    scale = reinterpret((reinterpret(rounded, np.int64) + 1023) << 52, np.float64)
    return scale * _evaluate_polynomial(_EXP_SERIES, x - (rounded - _ROUNDING_CONSTANT))
