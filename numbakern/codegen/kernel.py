"""Kernels: serial functions `task(job, index)` of a record and a task number.

A kernel owns no thread. A `prange` hands out its task numbers, and calls it by its address with
`run`. So the loops compile once, however many formats and rules they serve. A task may return an
integer other than 0 to report bad input.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec

from .compiler import inline
from .hints import Pointer
from .native import Native

Task = Callable[[Any, int], int | None]
Variant = ParamSpec("Variant")


class Kernel(Native):
    """One variant of a task, compiled on first use."""


def kernel(task: Task) -> Kernel:
    """Declare a kernel that has one variant."""
    return Kernel(task)


def specialised(build: Callable[Variant, Task]) -> Callable[Variant, Kernel]:
    """Declare a family of kernels: `build` closes a task over hashable options."""

    @cache
    @wraps(build)
    def variant(*options: Any) -> Kernel:
        return Kernel(build(*options))  # type: ignore[call-arg]

    return variant  # type: ignore[return-value]


@inline
def put(where: Pointer, record: Any) -> None:
    """`where[0] = record`, for an `@njit` function, from which Numba may drop that as dead code."""
    where[0] = record


@inline
def keep_failure(failure: Pointer, result: int) -> None:
    """For the body of a `prange`: what a task returned, unless that is 0."""
    if result:
        failure[0] = result
