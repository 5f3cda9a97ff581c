"""A team: the threads that share the loops of one call.

The first thread to arrive *leads*. It runs the function's serial code, and at each `prange` it
publishes the loop, whose tasks all members then claim. No pool promises that its threads run at the
same time. So the leader waits for finished tasks, never for members: alone it would do them all,
and a member that has lost its core holds up only the task in its hands.

A loop's tasks are cut into *shares*. A member starts on its own, and then helps with the others.
So it reads memory in one long run, and in the next call meets what is still in its own cache.
"""

import ctypes

from numba import types

from ..codegen import (
    CACHE_LINE,
    INT64,
    Native,
    Pointer,
    address_of,
    c_function,
    call_at,
    exists,
    fetch_add,
    inline,
    observe,
    outline,
    pause,
    pointer,
    publish,
    shared_words,
)
from .clock import nap, now

MAX_SHARES = 16  # every member looks at each, in every loop
MAX_TASKS = 1 << 30  # a share's word holds two numbers of tasks
SPIN_NANOSECONDS = 200_000  # longer than most tasks. After that, their thread may need this core.
MAX_TASK_NANOSECONDS = 1_000_000  # one that seems longer has probably lost its core meanwhile

# A team is these words. What different threads write lies in different cache lines.
_LINE = CACHE_LINE // 8
ARRIVED, LEAD, LEAD_CLOSURE, LEADER, AWAITED, BUSY = range(6)
PUBLISHED, IS_OVER, SHARES, BODY, CLOSURE = range(_LINE, _LINE + 5)
FINISHED = 2 * _LINE
CLAIMS = 3 * _LINE  # a line for each share: its stop << 32 | its next task
WORDS = CLAIMS + MAX_SHARES * _LINE

_get_own = c_function(ctypes.pythonapi, "PyThread_tss_get", 1)  # these two need no GIL
_set_own = c_function(ctypes.pythonapi, "PyThread_tss_set", 2, types.int32)
_key, _key_address = shared_words("team_key", _LINE)  # under which a leader finds its team
if ctypes.pythonapi.PyThread_tss_create(ctypes.c_void_p(_key.ctypes.data)):
    raise ImportError("numbakern needs a key of thread-specific storage, and none is left")


@inline
def own_team() -> Pointer:
    """The one that this thread leads, or null."""
    return pointer(_get_own(_key_address()), INT64)


@outline
def _wait_while_below(counter: Pointer, wanted: int, patience: int) -> int:
    """Returns about how many nanoseconds that took, if they were more than a few."""
    since = waited = spins = 0
    while observe(counter) < wanted:
        pause()
        spins += 1
        if spins % 64 == 0:
            since = since or now()
            waited = abs(now() - since)
            if waited > SPIN_NANOSECONDS + patience:
                nap()
    return abs(now() - since) if since else 0


@outline
def _help(team: Pointer, member: int) -> int:
    """Do whatever tasks are left, and return how many that was.

    A member may come late, even for a loop that is over. So it claims a task first, and only then
    reads which loop that belongs to. The leader cannot move on until the task is reported done.
    """
    done, shares = 0, team[SHARES]
    for share in range(member, member + shares):
        claims = team + (CLAIMS + share % shares * _LINE)
        claim = observe(claims)
        while claim & 0xFFFFFFFF < claim >> 32:
            claim = fetch_add(claims, 1)
            if claim & 0xFFFFFFFF < claim >> 32:
                call_at(team[BODY], (team[CLOSURE], claim & 0xFFFFFFFF))
                done, claim = done + 1, claim + 1
    return done


@Native
def share_loop(body: int, closure: int, tasks: int) -> None:
    """What a `prange` calls. Its body must not run a loop of its own."""
    team = own_team()
    if not exists(team) or not 1 < tasks <= MAX_TASKS:
        for task in range(tasks):
            call_at(body, (closure, task))
        return
    team[BODY], team[CLOSURE], shares, first = body, closure, team[SHARES], 0
    for share in range(shares):
        stop = (tasks * (share + 1) + shares - 1) // shares
        publish(team + (CLAIMS + share * _LINE), stop << 32 | first)
        first = stop
    publish(team + PUBLISHED, team[PUBLISHED] + 1)
    team[AWAITED] += tasks - _help(team, team[LEADER])
    team[BUSY] -= _wait_while_below(team + FINISHED, team[AWAITED], 0)


@inline
def muster(team: Pointer, size: int, lead: int, closure: int) -> None:
    """Ready a team whose words are zero, or whose last call is over, to run `lead(closure)`."""
    team[ARRIVED], team[LEAD], team[LEAD_CLOSURE] = 0, lead, closure
    team[SHARES], team[IS_OVER] = min(size, MAX_SHARES), False


@Native
def serve(member: int, may_lead: int, address: int) -> None:
    """What each of a pool's threads calls. It returns when the team's call is over.

    A pool passes a range of members, whose end is never 0.
    """
    team = pointer(address, INT64)
    if may_lead and fetch_add(team + ARRIVED, 1) == 0:
        team[LEADER], team[BUSY] = member, -now()
        _set_own(_key_address(), address_of(team))
        call_at(team[LEAD], (team[LEAD_CLOSURE], 0))
        _set_own(_key_address(), 0)
        team[BUSY] += now()
        publish(team + IS_OVER, 1)
        publish(team + PUBLISHED, team[PUBLISHED] + 1)
        return
    seen = observe(team + PUBLISHED)
    while not observe(team + IS_OVER):
        start, done = now(), _help(team, member)
        if done:
            fetch_add(team + FINISHED, done)
        # Another's last task may take as long as ours did. On a busy machine, a nap before it ends
        # would give up this core for a time slice, and the pool waits for every thread.
        task_time = min((now() - start) // max(done, 1), MAX_TASK_NANOSECONDS)
        _wait_while_below(team + PUBLISHED, seen + 1, 2 * task_time)
        seen = observe(team + PUBLISHED)
