"""Kernels: tasks that are compiled on first use, and run from Python or from another kernel.

A kernel is a serial function `task(job, index)` of a record and a task number. It owns no thread:
a launch hands the numbers out, one at a time, to the threads of a pool or to the caller alone.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, cached_property, wraps
from typing import Any, ParamSpec

from llvmlite import ir
from numba import types
from numba.core import cgutils

from . import compiler
from .datatypes import ADDRESS, I32, I64, Definition
from .native import Native
from .records import as_declared, flatten, layout
from .vectors import operation

Task = Callable[[Any, int], None]
Variant = ParamSpec("Variant")

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p)
_Pool = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p)
_POOL = ir.FunctionType(I32, [I64, I64, I64, compiler.ENTRY.as_pointer(), ADDRESS])


class Kernel(Native):
    """One variant of a task."""

    @cached_property
    def _layout(self) -> struct.Struct:
        return layout(self.function.__annotations__["job"], header="qq")

    @cached_property
    def _entry(self) -> Callable[..., None]:
        return _Entry(self.address)

    def bind(
        self, job: tuple[Any, ...], open_fields: int, tasks: int = 1, pool: int = 0
    ) -> Callable[..., None]:
        """A function that launches `job`, given new integers for its first `open_fields`."""
        head = struct.Struct("q" * (2 + open_fields))
        pack, tail = head.pack, self._layout.pack(0, 0, *flatten(job))[head.size :]
        entry, address = self._entry, self.address
        run_on_pool = _Pool(pool) if pool else None

        def run(*fields: int) -> None:
            # The threads count in the first word of these bytes, which nothing else refers to.
            packed = pack(0, tasks, *fields) + tail
            if run_on_pool is None:
                entry(0, 1, packed)
            elif run_on_pool(0, tasks, 1, address, packed):
                raise RuntimeError("torch's thread pool could not run a kernel")

        return run

    def __call__(self, job: tuple[Any, ...], tasks: int = 1, pool: int = 0) -> None:
        """Run tasks 0 to `tasks` - 1 without the GIL, on the threads of `pool` if it is not 0."""
        self.bind(job, 0, tasks, pool)()


def kernel(task: Task) -> Kernel:
    """Declare a kernel that has one variant."""
    return Kernel(task)


def specialised(build: Callable[Variant, Task]) -> Callable[Variant, Kernel]:
    """Declare a family of kernels: `build` closes a task over options that have a stable repr."""

    @cache
    @wraps(build)
    def variant(*options: Any) -> Kernel:
        return Kernel(build(*options), repr(options))  # type: ignore[call-arg]

    return variant  # type: ignore[return-value]


@operation
def launch(_: Any, address: Any, job: Any, tasks: Any, pool: Any) -> Definition:
    """Inside a kernel, call the kernel at `address` as `Kernel.__call__` would."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        entry, count = builder.inttoptr(args[0], compiler.ENTRY.as_pointer()), args[2]
        record = as_declared(context, builder, args[1], job)
        packed = cgutils.make_anonymous_struct(builder, [I64(0), count, record])
        shared = builder.bitcast(cgutils.alloca_once_value(builder, packed), ADDRESS)
        with builder.if_else(builder.icmp_signed("==", args[3], I64(0))) as (alone, together):
            with alone:
                builder.call(entry, [I64(0), I64(1), shared])
            with together:
                run = builder.inttoptr(args[3], _POOL.as_pointer())
                builder.call(run, [I64(0), count, I64(1), entry, shared])
        return context.get_dummy_value()

    return types.void(types.int64, job, types.int64, types.int64), codegen
