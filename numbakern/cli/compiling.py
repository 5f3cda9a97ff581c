"""Compiling what a first answer needs on all cores, and telling a terminal why it is late."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count

from ..codegen import ahead, cache
from ..decoder import Decoder
from ..engine import Engine
from ..engine.drawing import draw
from ..runtime.threads import threads


@contextmanager
def shown() -> Iterator[Callable[[], None]]:
    """Count kernels as they compile, until the block ends or calls what it is given."""
    numbers = count(1)

    def show(name: str) -> None:
        line = f"compiling kernel {next(numbers)} ({name}); later runs reuse it"
        print(f"\r\033[K{line}", end="", file=sys.stderr, flush=True)

    def stop() -> None:
        if show in ahead.listeners:
            ahead.listeners.remove(show)
            print("\r\033[K", end="", file=sys.stderr, flush=True)

    if sys.stderr.isatty():
        ahead.listeners.append(show)
    try:
        yield stop
    finally:
        stop()


def prepare(engine: Engine) -> None:
    """Other systems' libraries do not survive a fork, and helpers hand over through the cache."""
    decoder = engine.model.runner
    if isinstance(decoder, Decoder) and sys.platform == "linux" and cache.is_writable():

        def rehearse() -> None:
            _ = draw.address
            decoder.rehearse()

        with shown():
            ahead.compile_ahead(rehearse, threads())
