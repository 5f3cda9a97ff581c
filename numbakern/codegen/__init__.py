"""The kernel generator: a vector vocabulary for Numba, a compiler and a cache. Internal.

LLVM IR and the names of instructions appear in this package and nowhere else.
"""

from . import operators  # noqa: F401 (teaches Numba the operators of vectors)
from .compiler import inline, outline
from .dot import dot
from .formats import (
    ABSENT,
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    TAGGED,
    Format,
)
from .kernel import Kernel, kernel, launch, specialised
from .linking import builtin, c_function
from .maths import exp, nearest_integer, normal_cdf, sigmoid
from .memory import broadcast, load, prefetch, store
from .native import Native
from .pointers import across, address_of, down, exists, grid, pointer, stack, untagged
from .records import Bytes, Doubles, Floats, Integers, Singles
from .target import CACHE_LINE, LANES, TARGET
from .vectors import (
    absolute,
    convert,
    every,
    fill,
    lane_numbers,
    maximum,
    minimum,
    multiply_add,
    reinterpret,
    repeat,
    round_to,
    sqrt,
    swap,
    total,
    totals,
    where,
    without_denormals,
)

__all__ = [
    "ABSENT",
    "BFLOAT16",
    "CACHE_LINE",
    "FLOAT16",
    "FLOAT32",
    "FLOAT64",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "LANES",
    "TAGGED",
    "TARGET",
    "Bytes",
    "Doubles",
    "Floats",
    "Format",
    "Integers",
    "Kernel",
    "Native",
    "Singles",
    "absolute",
    "across",
    "address_of",
    "broadcast",
    "builtin",
    "c_function",
    "convert",
    "dot",
    "down",
    "every",
    "exists",
    "exp",
    "fill",
    "grid",
    "inline",
    "kernel",
    "lane_numbers",
    "launch",
    "load",
    "maximum",
    "minimum",
    "multiply_add",
    "nearest_integer",
    "normal_cdf",
    "outline",
    "pointer",
    "prefetch",
    "reinterpret",
    "repeat",
    "round_to",
    "sigmoid",
    "specialised",
    "sqrt",
    "stack",
    "store",
    "swap",
    "total",
    "totals",
    "untagged",
    "where",
    "without_denormals",
]
