"""The kernel generator: a vector vocabulary for Numba, a compiler and a cache. Internal.

LLVM IR and the names of instructions appear in this package and nowhere else.
"""

from . import operators  # noqa: F401 (teaches Numba the operators of vectors)
from .atomics import call_at, fetch_add, observe, pause
from .compiler import inline, outline
from .dot import bfloat16_dot, dot, segment_sums, signed_dot
from .formats import (
    ABSENT,
    BFLOAT16,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    Format,
)
from .formulas import Formula, Term, evaluator
from .gathers import bit_fields, halves_at, look_up, signed_look_up
from .hints import Bytes, Doubles, Floats, Integers, Pointer, Singles, Vector
from .kernel import Kernel, Task, kernel, specialised
from .lanes import end_to_end, group_maxima, group_sums, largest, rearranged, transposed
from .linking import builtin, c_function
from .maths import exp, nearest_integer, normal_cdf, sigmoid
from .memory import broadcast, copy, load, prefetch, prefetch_far, store
from .native import Native
from .parallel import cached
from .pointers import across, address_of, down, elements, exists, grid, pointer, stack
from .records import Late, Typed, packer
from .target import CACHE_LINE, LANES, TARGET
from .vectors import (
    absolute,
    column,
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
    row_of,
    sqrt,
    swap,
    total,
    totals,
    where,
)

__all__ = [
    "ABSENT",
    "BFLOAT16",
    "CACHE_LINE",
    "FLOAT8",
    "FLOAT16",
    "FLOAT32",
    "FLOAT64",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "LANES",
    "TARGET",
    "Bytes",
    "Doubles",
    "Floats",
    "Format",
    "Formula",
    "Integers",
    "Kernel",
    "Late",
    "Native",
    "Pointer",
    "Singles",
    "Task",
    "Term",
    "Typed",
    "Vector",
    "absolute",
    "across",
    "address_of",
    "bfloat16_dot",
    "bit_fields",
    "broadcast",
    "builtin",
    "c_function",
    "cached",
    "call_at",
    "column",
    "convert",
    "copy",
    "dot",
    "down",
    "elements",
    "end_to_end",
    "evaluator",
    "every",
    "exists",
    "exp",
    "fetch_add",
    "fill",
    "grid",
    "group_maxima",
    "group_sums",
    "halves_at",
    "inline",
    "kernel",
    "lane_numbers",
    "largest",
    "load",
    "look_up",
    "maximum",
    "minimum",
    "multiply_add",
    "nearest_integer",
    "normal_cdf",
    "observe",
    "outline",
    "packer",
    "pause",
    "pointer",
    "prefetch",
    "prefetch_far",
    "rearranged",
    "reinterpret",
    "repeat",
    "round_to",
    "row_of",
    "segment_sums",
    "sigmoid",
    "signed_dot",
    "signed_look_up",
    "specialised",
    "sqrt",
    "stack",
    "store",
    "swap",
    "total",
    "totals",
    "transposed",
    "where",
]
