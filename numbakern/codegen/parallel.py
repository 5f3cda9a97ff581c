"""`@njit(parallel=True)` functions, with our cache, and with their loops on our threads."""

import multiprocessing
import pickle
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import torch

from . import cache as disk
from . import compiler, symbols
from ._compat import caching, fallback, hook, lowering
from .ahead import before_compiling, needed
from .captures import Sealed
from .identity import digest
from .loops import lower_loop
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


def _adopt(dispatcher: Any, is_on_team: bool, allocates: bool) -> Any:
    if not numba.extending.is_jitted(dispatcher):  # under NUMBA_DISABLE_JIT
        with lowering.compiling():
            dispatcher = numba.njit(parallel=True, fastmath=True, nogil=True)(dispatcher)
    compile_for: Callable[..., Any] = dispatcher.compile

    def compile_politely(signature: Any) -> Any:
        check_target()
        with lowering.compiling():
            if not is_on_team:
                start_threading_layer()
            return compile_for(signature)

    def name(signature: str) -> str:
        """Numba's own key leaves out helpers in other files."""
        target = None if is_on_team else repr(fallback.numbas_target())
        return f"{dispatcher.__name__}_{digest(dispatcher, signature, target)}"

    def read(signature: str) -> Any:
        if (content := disk.read(name(signature))) is None:
            before_compiling(dispatcher.__name__)
            return None
        addresses, saved = pickle.loads(content)
        for symbol in addresses:
            symbols.resolve(symbol)
        return saved

    def write(signature: str, addresses: list[str], saved: bytes) -> None:
        if all(map(symbols.is_ours, addresses)):
            disk.write(name(signature), pickle.dumps((addresses, saved)))

    caching.redirect_cache(dispatcher, read, write)
    if is_on_team:
        hook.redirect_loops(dispatcher, lower_loop, compiler.object_code_of_loops, allocates)
    else:
        fallback.leave_loops_to_numba(dispatcher, Sealed)
    dispatcher.compile = compile_politely
    return dispatcher


def threaded(dispatcher: Any) -> Any:
    """Goes above `@njit(parallel=True)`, for a function that allocates nothing.

    Its `prange` loops run on the team that it or a caller holds: see `hold_team`. On a Numba whose
    compiler lacks the hook for that, they run on Numba's threads.
    """
    return _adopt(dispatcher, hook.HAS_LOOP_HOOK, allocates=False)


def calls_threaded(dispatcher: Any) -> Any:
    """The same for one that makes arrays, and leaves the loops to its callees."""
    return _adopt(dispatcher, hook.HAS_LOOP_HOOK, allocates=True)


def on_numbas_threads(dispatcher: Any) -> Any:
    """Only our cache. Numba's threading layer starts, but changes no setting of others."""
    return _adopt(dispatcher, is_on_team=False, allocates=True)


def entry_of(function: Any, arguments: int) -> int:
    """The address of any such function of integers, for `call_at`."""
    return int(needed(_entry, function, arguments))


@cache
def _entry(function: Any, arguments: int) -> int:
    signature = (numba.int64,) * arguments
    function.compile(signature)
    return int(numba.types.CompileResultWAP(function.overloads[signature]).address)
