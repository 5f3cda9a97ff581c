"""Telling a terminal why the first token is late."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from ..codegen import native


@contextmanager
def shown() -> Iterator[Callable[[], None]]:
    """Count kernels as they compile, until the block ends or calls what it is given."""
    numbers = count(1)

    def show(name: str) -> None:
        line = f"compiling kernel {next(numbers)} ({name}); later runs reuse it"
        print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)

    def stop() -> None:
        if show in native.listeners:
            native.listeners.remove(show)
            print("\r\033[K", end="", file=sys.stderr, flush=True)

    if sys.stderr.isatty():
        native.listeners.append(show)
    try:
        yield stop
    finally:
        stop()
