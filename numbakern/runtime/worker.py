"""What each thread does in a program: claim tasks, phase after phase, until there are none.

No pool promises that its threads run at the same time. So a worker waits for *finished tasks*,
never for threads to arrive: one alone would do them all, and one that has lost its core holds up
only the task in its hands.

A phase's tasks are cut into *shares*. A worker starts on its own and then helps with the others'.
So it reads memory in one long run, and in the next call meets what is still in its own cache.
"""

import ctypes
import os
from typing import Annotated, Any, NamedTuple

from numba import types

from ..codegen import (
    CACHE_LINE,
    INT32,
    INT64,
    Native,
    Pointer,
    address_of,
    c_function,
    call_at,
    fetch_add,
    inline,
    observe,
    pause,
    pointer,
    stack,
)

MAX_JOB_WORDS = 64
MAX_ARGUMENTS = 16
MAX_SHARES = 16  # every worker looks at each, in every phase
SPIN_NANOSECONDS = 200_000  # longer than most tasks. After that, their thread may need this core.
NAP_MICROSECONDS = 30 if os.name == "posix" else 0

if os.name == "posix":
    _read_clock = c_function(ctypes.CDLL(None), "timespec_get", 2, types.int32)
    _nap = c_function(ctypes.CDLL(None), "usleep", 1, types.void)
else:
    _read_clock = c_function(ctypes.CDLL("ucrtbase"), "_timespec64_get", 2, types.int32)
    _nap = c_function(ctypes.CDLL("kernel32"), "Sleep", 1, types.void)

# A frame is all that one run of a program changes: these words, the arguments, how many tasks have
# finished, and how many have been claimed, as [shares, phases]. A late worker touches nothing else.
STARTED, FAILURE, BUSY, PHASES, PHASE_COUNT, SHARES, ARGUMENTS = range(7)
_LINE_WORDS = CACHE_LINE // 8  # between what different workers write
FINISHED = ARGUMENTS + MAX_ARGUMENTS + _LINE_WORDS


def claims_at(share: int, phases: int) -> int:
    return FINISHED + _LINE_WORDS + share * (phases + _LINE_WORDS)


_claims_at = inline(claims_at)


class Word(NamedTuple):
    """A word of a job is an offset plus an argument. Argument 0 is zero."""

    offset: int
    argument: int


class Phase(NamedTuple):
    kernel: int
    job: Annotated[Any, Word]
    job_words: int
    tasks: int
    needs: int  # how many of the program's tasks must have finished before it starts


@inline
def _now() -> int:
    time = stack(INT64, 2)
    _read_clock(address_of(time), 1)
    return time[0] * 1_000_000_000 + pointer(time + 1, INT32)[0]


@inline
def _wait_for(frame: Pointer, tasks: int) -> None:
    since, spins = 0, 0
    while observe(frame + FINISHED) < tasks:
        pause()
        spins += 1
        if spins % 64 == 0:
            since = since or _now()
            if abs(_now() - since) > SPIN_NANOSECONDS:
                _nap(NAP_MICROSECONDS)


@inline
def _do_share(frame: Pointer, index: int, share: int, job: Pointer) -> int:
    """Whatever is left of one share of a phase. Returns how many tasks that was."""
    phase, shares = pointer(frame[PHASES], Phase)[index], frame[SHARES]
    first, stop = -(-phase.tasks * share // shares), -(-phase.tasks * (share + 1) // shares)
    claims, done = frame + (_claims_at(share, frame[PHASE_COUNT]) + index), 0
    while first < stop and first + observe(claims) < stop:
        task = first + fetch_add(claims, 1)
        if task < stop:
            failure = 0 if frame[FAILURE] else call_at(phase.kernel, (address_of(job), task))
            if failure:
                frame[FAILURE] = failure
            done += 1
    return done


@Native
def work(number: int, _: int, address: int) -> int:
    """Worker 0 starts the program, and returns when it is over. The others may come at any time."""
    frame, job, total, busy = pointer(address, INT64), stack(INT64, MAX_JOB_WORDS), 0, 0
    if number == 0:
        fetch_add(frame + STARTED, 1)
    elif number < 0 and not observe(frame + STARTED):  # its caller was interrupted, or soon will be
        return 0
    for index in range(frame[PHASE_COUNT]):
        phase = pointer(frame[PHASES], Phase)[index]
        for i in range(phase.job_words):
            job[i] = phase.job[i].offset + frame[ARGUMENTS + phase.job[i].argument]
        _wait_for(frame, phase.needs)
        began, done = _now() if number == 0 else 0, 0
        for share in range(number, number + frame[SHARES]):
            done += _do_share(frame, index, share % frame[SHARES], job)
        if done:
            fetch_add(frame + FINISHED, done)
        busy += _now() - began if number == 0 else 0
        total += phase.tasks
    if number == 0:
        _wait_for(frame, total)
        frame[BUSY] = busy
    return 0
