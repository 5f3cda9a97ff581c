"""Warnings as a command's user should see them: a line each, with no source code."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def _show(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"numbakern: warning: {message}", file=sys.stderr)


@contextmanager
def plainly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = _show
        yield
