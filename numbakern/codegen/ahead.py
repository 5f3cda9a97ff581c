"""Compiling on several cores. Numba holds the GIL and a lock of its own, so that takes processes.

A rehearsal asks for the code that will be needed. What the cache lacks is only noted. Forked
helpers then compile it into the cache, where the real call finds it.
"""

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

MAX_HELPERS = 7  # each takes memory, and by then the longest kernel decides

listeners: list[Callable[[str], None]] = []  # told a function's name before it compiles
_noted: ContextVar[dict[Hashable, Callable[[], Any]] | None] = ContextVar("noted", default=None)
_is_trying = ContextVar("is_trying", default=False)


class _Missing(Exception):
    pass


def before_compiling(name: str) -> None:
    if _is_trying.get():
        raise _Missing
    for listener in listeners:
        listener(name)


def needed(load: Callable[..., Any], *arguments: Hashable) -> Any:
    """`load(*arguments)`, or in a rehearsal 0 if that would compile anything."""
    if (noted := _noted.get()) is None or _is_trying.get():
        return load(*arguments)
    if (key := (load, *arguments)) not in noted:
        before = _is_trying.set(True)
        try:
            return load(*arguments)
        except _Missing:
            noted[key] = partial(load, *arguments)
        finally:
            _is_trying.reset(before)
    return 0


def _share(jobs: list[Callable[[], Any]], helpers: int) -> None:
    """A job that a helper fails at is left to the real call, which shows the error."""
    (tickets, writer), children = os.pipe(), list[int]()
    os.write(writer, bytes(range(min(len(jobs), 256))))
    os.close(writer)

    def work() -> None:
        while ticket := os.read(tickets, 1):
            jobs[ticket[0]]()

    try:
        with suppress(OSError):  # then fewer do the work
            for _ in range(helpers):
                if not (child := os.fork()):
                    try:
                        listeners.clear()
                        work()
                    finally:
                        os._exit(0)
                children.append(child)
        work()
    finally:
        os.read(tickets, 256)  # after an interrupt, nobody starts another
        os.close(tickets)
        for child in children:
            os.waitpid(child, 0)


def compile_ahead(rehearse: Callable[[], None], cores: int) -> None:
    """Only for a process of our own, since it forks.

    `rehearse` must keep and call no address. It should ask for slow code first, and quick last.
    """
    noted: dict[Hashable, Callable[[], Any]] = {}
    before = _noted.set(noted)
    try:
        rehearse()
    finally:
        _noted.reset(before)
    if len(jobs := [*noted.values()]) > 2:
        jobs.pop()()  # so that the helpers inherit a compiler that has started up
        _share(jobs, min(cores - 1, len(jobs) - 1, MAX_HELPERS))
