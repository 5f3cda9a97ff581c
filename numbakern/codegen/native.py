"""Machine code for one function: from the disk cache or the compiler, loaded on first use."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any, get_type_hints

import llvmlite.binding as llvm

from . import cache as disk
from . import compiler
from ._compat.lowering import compiling
from ._compat.names import global_compiler_lock as _lock
from .ahead import before_compiling, needed
from .identity import digest
from .target import HOST, TARGET, runs_here

if hasattr(os, "register_at_fork"):  # or a child could inherit a compiler that is half way through
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def check_target() -> None:
    if not runs_here(TARGET):
        raise RuntimeError(
            f"kernels are set to use {TARGET}, but this CPU has {HOST}; "
            "unset NUMBAKERN_CPU and NUMBA_CPU_FEATURES"
        )


@cache
def _engine() -> llvm.ExecutionEngine:
    check_target()
    # llvmlite's own memory manager gives each object's sections one block.
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), compiler.new_machine(), use_lmm=True)


@cache
def _prototype(arguments: int) -> Any:
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + arguments))


class Native:
    """A C function of integers, of which the first may be a record's address instead."""

    def __init__(self, function: Callable[..., Any]) -> None:
        hints = get_type_hints(function, include_extras=True)
        # A digest looks into `__wrapped__`. It meets a kernel if a job has a field of that name.
        self.function = self.__wrapped__ = function
        self.parameters = tuple(hint for name, hint in hints.items() if name != "return")
        # Not a cached_property: in Python 3.11 they share a lock, which a fork can leave held.
        self._address = 0

    @property
    def symbol(self) -> str:
        return f"{self.function.__name__}_{digest(self.function, self.parameters)}"

    def _object_code(self, symbol: str) -> bytes:
        code = disk.read(symbol)
        if code is None:
            before_compiling(self.function.__name__)
            code = compiler.object_code(self.function, self.parameters, symbol)
            disk.write(symbol, code)
        return code

    def store(self) -> bool:
        """Compile into the cache, without loading. Returns whether it is there."""
        with compiling():
            return self._object_code(symbol := self.symbol) == disk.read(symbol)

    def assembly(self) -> str:
        with compiling():
            return compiler.assembly(self.function, self.parameters, self.symbol)

    def __call__(self, *integers: int) -> int:
        """From Python, without the GIL."""
        return _prototype(len(integers))(self._address or self.load())(*integers)

    @property
    def address(self) -> int:
        return self._address or needed(self.load)

    def load(self) -> int:
        """Its address, even in a rehearsal: for whoever keeps or calls that."""
        with compiling():
            engine, symbol = _engine(), self.symbol
            if not engine.get_function_address(symbol):
                engine.add_object_file(llvm.ObjectFileRef.from_data(self._object_code(symbol)))
                engine.finalize_object()
            self._address = engine.get_function_address(symbol)
        return self._address
