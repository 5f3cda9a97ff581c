"""Threads that sleep between calls, for a busy machine. Nobody waits for one to wake.

So one may wake after its call has returned, and their team's words are kept for good. It then finds
nothing to do, or helps with the next call.
"""

import ctypes

from numba import types

from ..codegen import (
    INT64,
    Native,
    address_of,
    c_function,
    call_at,
    fetch_add,
    inline,
    observe,
    pointer,
    publish,
    shared_words,
)
from . import team

MAX_SLEEPERS = 255

# Python's portable threads and locks, none of which needs the GIL.
_start_thread = c_function(ctypes.pythonapi, "PyThread_start_new_thread", 2)
_new_lock = c_function(ctypes.pythonapi, "PyThread_allocate_lock", 0)
_acquire = c_function(ctypes.pythonapi, "PyThread_acquire_lock", 2, types.int32)
_release = c_function(ctypes.pythonapi, "PyThread_release_lock", 1, types.void)

# After the team's words come these, and then two for each thread.
SERVE, SLEEP, CALLERS, STARTED, _BEDS = range(team.WORDS, team.WORDS + 5)
_LOCK, _IS_ASLEEP = range(2)
record, _address = shared_words("sleepers", _BEDS + 2 * MAX_SLEEPERS)


@Native
def sleep(number: int) -> None:
    own = pointer(_address(), INT64)
    bed = own + (_BEDS + 2 * number)
    while bed[_LOCK]:
        _acquire(bed[_LOCK], 1)  # at once the first time, and then when `run_team` releases it
        call_at(own[SERVE], (1 + number, 0, address_of(own)))
        publish(bed + _IS_ASLEEP, 1)


@inline
def run_team(size: int, lead: int, closure: int) -> bool:
    """Lead them in one call. Returns False, and does nothing, if another thread has them."""
    own = pointer(_address(), INT64)
    is_free = fetch_add(own + CALLERS, 1) == 0
    if is_free:
        team.muster(own, size, lead, closure)
        for number in range(min(size - 1, MAX_SLEEPERS)):
            bed = own + (_BEDS + 2 * number)
            if number == own[STARTED]:  # if it cannot start, fewer do the work
                bed[_LOCK], own[STARTED] = _new_lock(), number + 1
                _start_thread(own[SLEEP], number)
            elif observe(bed + _IS_ASLEEP):
                bed[_IS_ASLEEP] = 0
                _release(bed[_LOCK])
        call_at(own[SERVE], (0, 1, address_of(own)))
    fetch_add(own + CALLERS, -1)
    return is_free
