"""Kernels: serial functions `task(job, index)` of a record and a task number.

A kernel owns no thread. A program hands out its task numbers. It may return an integer other
than 0 to stop that program.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec

from .native import Native
from .records import packer

Task = Callable[[Any, int], int | None]
Variant = ParamSpec("Variant")


class Kernel(Native):
    """One variant of a task, compiled on first use."""

    def pack(self, job: tuple[Any, ...]) -> list[Any]:
        if type(job) is not self.parameters[0]:
            raise TypeError(f"{self.function.__name__} cannot take a {type(job).__name__}")
        return packer(type(job))(job)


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
