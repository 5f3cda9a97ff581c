"""The functions that a rule may call. On plain numbers, each gives a plain number."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .on_tensors import FUNCTIONS, scalar
from .symbols import Symbol, applied, stands_for

Word = Callable[..., Any]
_MAX_PRODUCTS = 8  # a whole power up to this is multiplied out


def _primitive(name: str, operands: int, *aliases: str) -> Word:
    def word(*values: Any) -> Any:
        if len(values) != operands:
            raise TypeError(f"{name} takes {operands} numbers in a rule, but got {len(values)}")
        if any(isinstance(value, Symbol) for value in values):
            return applied(name, *values)
        return float(FUNCTIONS[name](*map(scalar, values)))

    word.__name__ = word.__qualname__ = name
    stands_for(word, name, *aliases)
    return word


def _derived(*names: str) -> Callable[[Word], Word]:
    def register(function: Word) -> Word:
        stands_for(function, *names)
        return function

    return register


# The first name is torch's, and the others are numpy's and math's.
_UNARY = "neg negative, abs absolute fabs, round rint around, asin arcsin, acos arccos, atan arctan"
_UNARY += ", floor, ceil, trunc, exp, exp2, expm1, log2, log10, log1p, erf"
_UNARY += ", sin, cos, tan, sinh, cosh, tanh"
_BINARY = "add, sub subtract, mul multiply, div divide true_divide, atan2 arctan2, hypot, fmod"
_BINARY += ", lt less, le less_equal, gt greater, ge greater_equal, eq equal, ne not_equal"
for _operands, _names in enumerate((_UNARY, _BINARY), 1):
    for _name, *_aliases in map(str.split, _names.split(",")):
        _primitive(_name, _operands, *_aliases)

sqrt = _primitive("sqrt", 1)
maximum, minimum = _primitive("maximum", 2), _primitive("minimum", 2)
multiply_add = _primitive("multiply_add", 3, "fma")
_floor, _log, _pow = _primitive("floor", 1), _primitive("log", 1), _primitive("pow", 2)
_select, _flush = _primitive("where", 3), _primitive("without_denormals", 2)
_primitive("copysign", 2)

sqrt.__doc__ = "The square root, which is NaN for a negative number."
maximum.__doc__ = "The larger of two numbers, or NaN if either is."
minimum.__doc__ = "The smaller of two numbers, or NaN if either is."
multiply_add.__doc__ = "`multiply_add(a, b, c)` is a * b + c, rounded once where the CPU can."


@_derived("where")
def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two numbers. Unlike `if`, it needs no second kernel when a hyperparameter changes."""
    if isinstance(condition, Symbol):
        return _select(condition, if_true, if_false)
    return if_true if condition else if_false


@_derived("sign")
def sign(x: Any) -> Any:
    """-1, 0 or 1, and NaN for NaN."""
    return where(x > 0, 1.0, where(x < 0, -1.0, x))


@_derived("lerp")
def lerp(start: Any, end: Any, weight: Any) -> Any:
    """start + weight * (end - start)."""
    return multiply_add(weight, end - start, start)


@_derived("clip", "clamp")
def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """`x`, held within the bounds that are given."""
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def without_denormals(x: Any, wanted: Any = True) -> Any:
    """Zero in place of a denormal. A slot that decays ends among those, and they are slow."""
    return _flush(x, wanted)


@_derived("pow", "power", "float_power")
def power(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, Symbol) and isinstance(base, Symbol):
        if exponent == 0.5:
            return sqrt(base)
        if exponent in range(1, _MAX_PRODUCTS + 1):
            return math.prod([base] * (int(exponent) - 1), start=base)
        if exponent == -0.5 or -exponent in range(1, _MAX_PRODUCTS + 1):
            return 1 / power(base, -exponent)
    return _pow(base, exponent)


_SHORT: dict[str, Word] = {
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "cbrt": lambda x: sign(x) * power(abs(x), 1 / 3),
    "log": lambda x, base=None: _log(x) if base is None else _log(x) / _log(base),
    "floor_divide": lambda x, y: _floor(x / y),
    "remainder": lambda x, y: x - _floor(x / y) * y,
    "fmax": lambda x, y: where((x > y) | (y != y), x, y),
    "fmin": lambda x, y: where((x < y) | (y != y), x, y),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == torch.inf,
    "isfinite": lambda x: abs(x) < torch.inf,
    "logical_not": lambda x: x == 0,
    "logical_and": lambda x, y: where(x, y != 0, 0.0),
    "logical_or": lambda x, y: where(x, 1.0, y != 0),
    "logical_xor": lambda x, y: (x != 0) != (y != 0),
    "zeros_like": lambda x: 0.0,
    "ones_like": lambda x: 1.0,
}
for _name, _word in _SHORT.items():
    stands_for(_word, _name)
