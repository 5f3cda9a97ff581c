"""Finding a kernel from compiled code, which has no Python to plan its call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba.extending import overload

from ..codegen import FLOAT32, FLOAT64, Format, Kernel, linked


def by_dtype(name: str, kernel_for: Callable[[Format], Kernel]) -> Callable[[np.ndarray], int]:
    """For compiled code, a function of a float array that gives the address of its kernel."""

    def find(format: Format) -> int:
        return kernel_for(format).address

    found = {f.stored: linked(f"{name}_{f.stored}", partial(find, f)) for f in (FLOAT32, FLOAT64)}

    def address_for(array: np.ndarray) -> Any:
        return name  # which tells these functions apart in the cache's keys

    @overload(address_for, strict=False)
    def choose(array):  # type: ignore[no-untyped-def]
        address = found[array.dtype]
        return lambda array: address()

    return address_for
