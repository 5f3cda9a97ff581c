"""Cleaning up after a signal that would otherwise end the process on the spot."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def exit_on(number: int, code: int) -> Iterator[None]:
    """Within it, the signal raises SystemExit. One that is ignored, as under nohup, stays so."""
    with ExitStack() as stack:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda *_: sys.exit(code))
            stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
