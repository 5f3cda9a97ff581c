"""Threads that sleep between programs, for a busy machine. Nobody waits for one to wake."""

import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

_calls: SimpleQueue[tuple[Callable[..., None], int, Any]] = SimpleQueue()
_threads: list[threading.Thread] = []


def _serve(number: int) -> None:
    while True:
        work, frame, _held = _calls.get()
        work(number, 0, frame)


def wake(count: int, work: Callable[..., None], frame: int, held: Any) -> None:
    """Ask `count` threads to join a program. `held` is kept alive for those that come too late."""
    with suppress(RuntimeError):  # no more threads are to be had, so fewer will do the work
        while len(_threads) < count:
            number = -1 - len(_threads)
            thread = threading.Thread(target=_serve, args=[number], name="numbakern", daemon=True)
            thread.start()
            _threads.append(thread)
    for _ in range(min(count, len(_threads)) - _calls.qsize()):
        _calls.put((work, frame, held))
