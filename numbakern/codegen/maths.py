"""Elementary functions of float32 vectors, written in the vector vocabulary."""

from .compiler import inline
from .formats import FLOAT32, INT32
from .hints import Vector
from .vectors import absolute, maximum, minimum, multiply_add, reinterpret, where

# Floats near this number are one apart, so adding it leaves a rounded integer in the low bits.
_ROUNDER = 1.5 * 2.0**23
_ROUNDER_BITS = 0x4B400000


@inline
def nearest_integer(x: Vector) -> Vector:
    """Round to int32, for |x| < 2**22. Unlike a conversion it is defined, if useless, for NaN."""
    return reinterpret(x + _ROUNDER, INT32) - _ROUNDER_BITS


@inline
def exp(x: Vector) -> Vector:
    """e**x to about 2e-7 of itself; 0 below -87.7 and inf above 88.4."""
    x = minimum(maximum(x, -88.0), 89.0)
    shifted = multiply_add(x, 1.4426950408889634, _ROUNDER)
    n = shifted - _ROUNDER
    # x = n ln 2 + r. The first part of ln 2 is short enough for an exact product.
    r = multiply_add(n, 2.1219444005469057e-4, multiply_add(n, -0.693359375, x))
    series = multiply_add(multiply_add(multiply_add(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = multiply_add(multiply_add(multiply_add(series, r, 0.5), r, 1.0), r, 1.0)
    return series * reinterpret(reinterpret(shifted, INT32) + 127 << 23, FLOAT32)


@inline
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - x))


@inline
def normal_cdf(x: Vector) -> Vector:
    """The standard normal distribution function to 1e-7 (Abramowitz and Stegun, 26.2.17)."""
    t = 1.0 / multiply_add(absolute(x), 0.2316419, 1.0)
    series = multiply_add(multiply_add(t, 1.330274429, -1.821255978), t, 1.781477937)
    series = multiply_add(multiply_add(series, t, -0.356563782), t, 0.319381530)
    tail = series * t * 0.3989422804014327 * exp(x * x * -0.5)
    return where(x < 0.0, tail, 1.0 - tail)
