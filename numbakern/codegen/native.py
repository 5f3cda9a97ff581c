"""Machine code for one function: from the disk cache or the compiler, loaded on first use."""

import os
import threading
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from . import cache as disk
from . import compiler
from .target import HOST, TARGET, runs_here

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # or a child could inherit a compiler that is half way through
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@cache
def _engine() -> llvm.ExecutionEngine:
    if not runs_here(TARGET):
        raise RuntimeError(
            f"kernels are set to use {TARGET}, but this CPU has {HOST}; "
            "unset NUMBAKERN_CPU and NUMBA_CPU_FEATURES"
        )
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), compiler.new_machine())


class Native:
    """`variant` tells apart the closures of one function."""

    def __init__(self, function: Callable[..., Any], variant: str = "") -> None:
        self.function, self._variant = function, variant

    @cached_property
    def symbol(self) -> str:
        function = self.function
        origin = f"{function.__module__}.{function.__qualname__}{self._variant}"
        if not function.__module__.startswith("numbakern."):  # the cache knows only our sources
            origin += Path(function.__code__.co_filename).read_text(encoding="utf-8")
        return f"{function.__name__}_{disk.key(origin)}"

    def object_code(self) -> bytes:
        with _lock:
            code = disk.read(self.symbol)
            if code is None:
                code = compiler.object_code(self.function, self.symbol)
                disk.write(self.symbol, code)
            return code

    def assembly(self) -> str:
        with _lock:
            return compiler.assembly(self.function, self.symbol)

    @cached_property
    def address(self) -> int:
        with _lock:
            engine = _engine()
            if not engine.get_function_address(self.symbol):
                engine.add_object_file(llvm.ObjectFileRef.from_data(self.object_code()))
                engine.finalize_object()
            return int(engine.get_function_address(self.symbol))
