"""The "numba" backend: a program's workers are the iterations of a `prange`."""

import threading
from array import array
from contextlib import nullcontext
from functools import cache
from typing import Any

import numba
import numpy as np
from numba import njit, prange

from ..codegen import address_of, cached, call_at, elements
from ..codegen.parallel import start_threading_layer
from .worker import work


@cached
@njit(parallel=True, fastmath=True, nogil=True)
def run_workers(worker: int, frame: np.ndarray, workers: int) -> None:
    for number in prange(workers):
        call_at(worker, (np.int64(number), 0, address_of(elements(frame))))


@cache
def prepare() -> Any:
    """Compile, and return what a launch must hold: two at once abort the `workqueue` layer."""
    run_workers.compile((numba.int64, numba.int64[::1], numba.int64))
    return threading.Lock() if start_threading_layer() == "workqueue" else nullcontext()


def run(frame: "array[int]", workers: int) -> None:
    # The setting is this thread's own. Inside the kernel, changing it would prevent caching.
    before, workers = numba.get_num_threads(), min(workers, numba.config.NUMBA_NUM_THREADS)
    try:
        if workers != before:
            numba.set_num_threads(workers)
        with prepare():
            run_workers(work.address, np.frombuffer(frame, np.int64), workers)
    finally:
        if workers != before:
            numba.set_num_threads(before)
