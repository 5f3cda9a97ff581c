"""Showing an answer as it comes. Reasoning goes to standard error, where a terminal dims it."""

import sys

from ..engine import Answer, Stream
from ..engine.markup import ANSWER
from . import compiling


def show(stream: Stream, is_continuation: bool = False) -> Answer:
    """A reply's first space only parts it from the template, and is left out."""
    channel = None
    try:
        with compiling.shown() as stop_showing:
            for part in stream.parts():
                stop_showing()
                if channel not in (None, ANSWER, part.channel):
                    print(file=sys.stderr)
                is_first, channel = channel != part.channel and not is_continuation, part.channel
                text = part.text.removeprefix(" ") if is_first else part.text
                if channel == ANSWER:
                    print(text, end="", flush=True)
                else:
                    dimmed = f"\033[2m{text}\033[0m" if sys.stderr.isatty() else text
                    print(dimmed, end="", file=sys.stderr, flush=True)
    finally:
        stream.close()
        print(file=sys.stdout if channel in (None, ANSWER) else sys.stderr, flush=True)
    return stream.result()
