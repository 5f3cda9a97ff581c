"""The one place that knows about threads.

Kernels run on torch's own pool, through its stable C function `torch_parallel_for`. So they follow
`torch.set_num_threads` and never compete with a second pool, and Numba's threading layers, which
change global settings and do not survive a fork, are never started.
"""

import ctypes
import os

import torch

from .library import TORCH

# Waking the pool takes a few microseconds: about as long as one core needs for this many bytes.
MIN_PARALLEL_BYTES = 1 << 16


_POOL = ctypes.cast(TORCH.torch_parallel_for, ctypes.c_void_p).value or 0
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def threads() -> int:
    """How many threads a launch can use now.

    A forked child works alone: it lacks its parent's threads, and OpenMP would wait for them.
    """
    return 1 if _forked else torch.get_num_threads()


def pool(work_bytes: int = MIN_PARALLEL_BYTES) -> int:
    """The pool to launch on, or 0 for the calling thread alone."""
    return _POOL if work_bytes >= MIN_PARALLEL_BYTES and threads() > 1 else 0
