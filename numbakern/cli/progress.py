"""A progress bar on standard error."""

import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
_WIDTH = 30


def progress(items: Sequence[Item], label: str) -> Iterator[Item]:
    """Yield the items. A terminal sees a bar; a log sees nothing."""
    shown = sys.stderr.isatty()
    for done, item in enumerate(items):
        if shown:
            bar = "#" * (_WIDTH * done // len(items))
            print(
                f"\r{label} [{bar:<{_WIDTH}}] {done}/{len(items)}",
                end="",
                file=sys.stderr,
                flush=True,
            )
        yield item
    if shown:
        print("\r\033[K", end="", file=sys.stderr, flush=True)
