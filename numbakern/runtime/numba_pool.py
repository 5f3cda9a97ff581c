"""The "numba" backend: Numba's threads as a pool, which is called as torch's is."""

from functools import cache

import numba
from numba import njit, prange

from ..codegen import INT64, call_at, entry_of, fetch_add, pointer, shared_words
from ..codegen._compat.facts import numbas_thread_count
from ..codegen.parallel import on_numbas_threads, start_threading_layer

CALLERS, MAX_CALLERS, GET_THREADS, SET_THREADS = range(4)
_record, _address = shared_words("numba_pool", 4)


@on_numbas_threads
@njit(parallel=True, fastmath=True, nogil=True)
def lend_threads(_first: int, size: int, _grain: int, serve: int, team: int) -> int:
    own, before = pointer(_address(), INT64), 0
    if fetch_add(own + CALLERS, 1) < own[MAX_CALLERS]:
        if own[SET_THREADS]:
            before = call_at(own[GET_THREADS], (0,))  # this thread's own setting
            call_at(own[SET_THREADS], (size,))
        for member in prange(size):
            call_at(serve, (numba.int64(member), 1, team))
        if own[SET_THREADS]:
            call_at(own[SET_THREADS], (before,))
    fetch_add(own + CALLERS, -1)
    return 0


@cache
def start() -> int:
    """Start Numba's threading layer, and return the pool's address."""
    # Two launches at once abort that layer, so a second caller works alone.
    _record[MAX_CALLERS] = 1 if start_threading_layer() == "workqueue" else 1 << 30
    _record[[GET_THREADS, SET_THREADS]] = numbas_thread_count()
    return entry_of(lend_threads, 5)
