"""The one place that decides whose threads make a team.

By default they are torch's own, through its stable C function `torch_parallel_for`. So kernels
follow `torch.set_num_threads` and never compete with a second pool, and Numba's threading layers,
which do not survive a fork, are not started unasked.

Both pools spin while they wait, and wait for every thread. On a busy machine a call so loses whole
time slices. When that keeps happening we rest the pool for a while, and use threads that sleep.
"""

import ctypes
import os

import numba
import torch
from numba import types

from ..codegen import (
    INT32,
    INT64,
    Native,
    address_of,
    c_function,
    call_at,
    exists,
    inline,
    linked,
    pointer,
    shared_words,
    stack,
)
from ..codegen.loops import HOLD_TEAM, SHARE_LOOP
from . import numba_pool, sleepers, stalls, team
from .clock import now
from .library import TORCH
from .team import WORDS

BACKENDS = ("torch", "numba")

POOL, SERVE, MAX_THREADS, MIN_WORK = range(4)
settings, _address = shared_words("threads", 4)
# Waking the pool takes a few microseconds: about as long as one core needs for this many bytes.
settings[MIN_WORK] = 1 << 16

_torch_threads = c_function(TORCH, "torch_get_num_threads", 1, types.int32)
_backend, _forked = "torch", False


@inline
def team_size() -> int:
    count = stack(INT32, 1)
    has_failed = _torch_threads(address_of(count))
    return 1 if has_failed else min(count[0], pointer(_address(), INT64)[MAX_THREADS])


@Native
def hold_team(work: int, lead: int, closure: int) -> int:
    """Run `lead(closure)` with a new team. Returns 0, and runs nothing, if there is to be none."""
    own = pointer(_address(), INT64)
    if work < own[MIN_WORK] or exists(team.own_team()):
        return 0
    size, start = team_size(), now()
    if size < 2:
        return 0
    if stalls.is_resting(start):
        return sleepers.run_team(size, lead, closure)
    members = stack(INT64, WORDS)
    for word in range(WORDS):
        members[word] = 0
    team.muster(members, size, lead, closure)
    call_at(own[POOL], (0, size, 1, own[SERVE], address_of(members)))
    if members[team.IS_OVER]:
        stalls.note(start, now(), members[team.BUSY])
    return members[team.IS_OVER]


NATIVES = (team.share_loop, team.serve, sleepers.sleep, hold_team)


def _choose_pool() -> None:
    """A forked child works alone: it lacks its parent's threads, and OpenMP would wait for them."""
    if _forked:
        settings[MAX_THREADS] = 1
    elif _backend == "numba":
        settings[[MAX_THREADS, POOL]] = numba.config.NUMBA_NUM_THREADS, numba_pool.start()
    else:
        pool = ctypes.cast(TORCH.torch_parallel_for, ctypes.c_void_p).value
        settings[[POOL, MAX_THREADS]] = pool, 1 << 30


def _load() -> int:
    settings[SERVE] = sleepers.record[sleepers.SERVE] = team.serve.load()
    sleepers.record[sleepers.SLEEP] = sleepers.sleep.load()
    _choose_pool()
    return hold_team.load()


linked(HOLD_TEAM, _load)
linked(SHARE_LOOP, team.share_loop.load)


def set_backend(name: str) -> None:
    """Choose whose threads run the kernels' loops: "torch" (the default) or "numba".

    The results have the same bits. "numba" starts Numba's threading layer, by the next call of a
    kernel; after that, a forked child cannot run `parallel=True` functions of its own under GNU
    OpenMP.
    """
    global _backend
    if name not in BACKENDS:
        raise ValueError(f"the backend is {name!r}; use one of {BACKENDS}")
    _backend = name
    if settings[SERVE]:
        _choose_pool()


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
    _choose_pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def threads() -> int:
    """How many threads a team would have now, for cutting work into tasks."""
    return 1 if _forked else torch.get_num_threads()
