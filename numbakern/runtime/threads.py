"""The one place that decides which threads run a program.

By default they are torch's own, through its stable C function `torch_parallel_for`. So kernels
follow `torch.set_num_threads` and never compete with a second pool, and Numba's threading layers,
which do not survive a fork, are not started unasked.

Both pools spin while they wait, and wait for every thread. On a busy machine a call so loses whole
time slices. When that keeps happening we rest the pool for a while, and use threads that sleep.
"""

import ctypes
import os
from array import array
from time import monotonic_ns
from typing import Any, cast

import torch

from . import numba_pool, sleepers
from .library import TORCH
from .stalls import STALL, Stalls
from .worker import BUSY, work

BACKENDS = ("torch", "numba")
# Waking the pool takes a few microseconds: about as long as one core needs for this many bytes.
MIN_PARALLEL_BYTES = 1 << 16

_WORDS = [ctypes.c_int64] * 5
_torch_pool = ctypes.CFUNCTYPE(ctypes.c_int32, *_WORDS)(("torch_parallel_for", TORCH))
_backend, _forked, _stalls = "torch", False, Stalls()
_entry, _alone = 0, cast(Any, None)  # the worker's address, and a function that calls it here


def set_backend(name: str) -> None:
    """Choose whose threads run the kernels: "torch" (the default), or "numba" for `prange`.

    The results have the same bits. "numba" starts Numba's threading layer at the next large call;
    after that, a forked child cannot run `parallel=True` functions of its own under GNU OpenMP.
    """
    global _backend
    if name not in BACKENDS:
        raise ValueError(f"the backend is {name!r}; use one of {BACKENDS}")
    _backend = name


def get_backend() -> str:
    """What `set_backend` or NUMBAKERN_BACKEND chose: "torch" or "numba"."""
    return _backend


try:
    set_backend(os.environ.get("NUMBAKERN_BACKEND", "").strip().lower() or "torch")
except ValueError as error:
    raise ValueError(f"NUMBAKERN_BACKEND is wrong: {error}") from None


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def threads() -> int:
    """How many threads a program can use now.

    A forked child works alone: it lacks its parent's threads, and OpenMP would wait for them.
    """
    return 1 if _forked else torch.get_num_threads()


def prepare(is_shared: bool) -> None:
    """Compile what `launch` will need, before anything is changed."""
    global _entry, _alone
    if not _entry:
        _alone, _entry = ctypes.CFUNCTYPE(None, *_WORDS[:3])(work.address), work.address
    if is_shared and _backend == "numba" and threads() > 1:
        numba_pool.prepare()


def launch(frame: "array[int]", is_shared: bool, held: Any) -> None:
    """Run a program without the GIL. `held` is what its frame points to."""
    address, workers = frame.buffer_info()[0], threads() if is_shared else 1
    if workers == 1:
        return _alone(0, 1, address)
    if _backend == "numba":
        numba_pool.prepare()
    if (start := monotonic_ns()) < _stalls.rest_until:
        sleepers.wake(workers - 1, _alone, address, (frame, held))
        return _alone(0, 1, address)
    if _backend == "numba":
        numba_pool.run(frame, workers)
    elif _torch_pool(0, workers, 1, _entry, address):
        raise RuntimeError("torch's thread pool could not run a kernel")
    end, busy = monotonic_ns(), frame[BUSY]
    if _stalls.debt or end - start - busy > STALL:
        _stalls.note(start, end, busy)
