"""Telling a busy machine from a hiccup, by how long a call on a pool was held up.

Stalls run up a debt, and work pays it off at a quarter of its time. Threads may race on these
words, which costs at most one wrong guess.
"""

from ..codegen import INT64, inline, pointer, shared_words

_MS = 1_000_000  # all times are in nanoseconds
STALL = 1 * _MS  # under a time slice, and far over a wake-up
MAX_DEBT = 9 * _MS
MAX_BLAME = 4 * _MS  # for one stall, so that it takes three to rest a pool that was doing well
FIRST_REST = 100 * _MS

REST_UNTIL, DEBT, REST, MAX_REST = range(4)
record, _address = shared_words("stalls", 4)
record[MAX_REST] = 2000 * _MS


@inline
def is_resting(time: int) -> bool:
    own = pointer(_address(), INT64)
    return 0 < own[REST_UNTIL] - time <= own[MAX_REST]  # not for longer if the clock is put back


@inline
def note(start: int, end: int, busy: int) -> None:
    """A call on the pool, in which its leader worked for `busy`."""
    own, idle = pointer(_address(), INT64), end - start - busy
    if idle > STALL and idle > busy // 2:
        own[DEBT] = min(own[DEBT] + min(idle, MAX_BLAME), MAX_DEBT)
        if own[DEBT] == MAX_DEBT:  # and stays so, so that the next trial costs one stall
            own[REST] = min(2 * own[REST] or FIRST_REST, own[MAX_REST])
            own[REST_UNTIL] = end + own[REST]
    elif own[DEBT]:
        own[DEBT] = max(own[DEBT] - busy // 4, 0)
        own[REST] = own[REST] if own[DEBT] else 0
