"""The time, and a short sleep, for generated code."""

import ctypes
import os

from numba import types

from ..codegen import INT32, INT64, address_of, c_function, inline, pointer, stack

if os.name == "posix":
    _read = c_function(ctypes.CDLL(None), "timespec_get", 2, types.int32)
    _sleep, _NAP = c_function(ctypes.CDLL(None), "usleep", 1, types.void), 30  # microseconds
else:
    _read = c_function(ctypes.CDLL("ucrtbase"), "_timespec64_get", 2, types.int32)
    _sleep, _NAP = c_function(ctypes.CDLL("kernel32"), "Sleep", 1, types.void), 0


@inline
def now() -> int:
    """In nanoseconds. It jumps when the system's clock is set."""
    time = stack(INT64, 2)
    _read(address_of(time), 1)
    return time[0] * 1_000_000_000 + pointer(time + 1, INT32)[0]


@inline
def nap() -> None:
    _sleep(_NAP)
