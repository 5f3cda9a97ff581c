"""Numba's own `parallel=True` functions, with our cache and without their side effects."""

import multiprocessing
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import torch

from . import cache as disk
from ._compat import compiling, redirect_cache
from .identity import digest
from .native import check_target


@cache
def start_threading_layer() -> str:
    """Start it, undo what that does to torch's thread count and multiprocessing, and name it."""
    threads, method = torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True)
    numba.get_num_threads()
    torch.set_num_threads(threads)
    if method is None:
        multiprocessing.set_start_method(None, force=True)
    return str(numba.threading_layer())


def cached(dispatcher: Any) -> Any:
    """Goes above `@njit(parallel=True)`, for `cache=True`, whose key leaves out other files."""
    if not numba.extending.is_jitted(dispatcher):  # under NUMBA_DISABLE_JIT
        with compiling():
            dispatcher = numba.njit(parallel=True, fastmath=True, nogil=True)(dispatcher)
    compile_for: Callable[..., Any] = dispatcher.compile

    def compile_politely(signature: Any) -> Any:
        check_target()
        with compiling():
            start_threading_layer()
            return compile_for(signature)

    def name(signature: str) -> str:
        return f"parallel_{digest(dispatcher, signature, numba.config.NUMBA_NUM_THREADS)}"

    redirect_cache(
        dispatcher, lambda key: disk.read(name(key)), lambda key, code: disk.write(name(key), code)
    )
    dispatcher.compile = compile_politely
    return dispatcher
