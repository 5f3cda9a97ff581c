"""Talk to a model, a line for each message. Ctrl-C stops an answer, and end of input the chat."""

import argparse
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..engine import Engine, Stream
from ..models.tokenizer import Message
from . import flags, loading, prompts
from .streaming import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument(
        "--max-new-tokens",
        type=loading.positive,
        default=2048,
        metavar="N",
        help="of each answer; default: 2048",
    )
    flags.add_arguments(parser)


def _tell(text: str) -> None:
    print(f"numbakern: {text}", file=sys.stderr)


def _lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing, and lines of any length)
    with suppress(EOFError):
        while True:
            lines = input("> " if is_terminal else "").removeprefix("\ufeff").split("\r")
            yield from filter(str.strip, lines)
    if is_terminal:
        print()


@contextmanager
def _closed_at_ctrl_c(stream: Stream) -> Iterator[None]:
    """The answer ends with the step that is under way. A second Ctrl-C does not wait."""
    is_pressed = False

    def press(*_: Any) -> None:
        nonlocal is_pressed
        if is_pressed:
            raise KeyboardInterrupt
        is_pressed = True
        stream.close()

    before = signal.signal(signal.SIGINT, press)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _opening(arguments: argparse.Namespace, engine: Engine) -> list[Message]:
    """The messages before the first turn, once the template is known to take them."""
    if not engine.tokenizer.templates:
        raise ValueError(
            f"{arguments.model} has no chat template; "
            "choose its instruct version, or use `numbakern generate`"
        )
    if not arguments.system:
        return []
    prompts.check_unicode("--system", arguments.system)
    system, user = {"role": "system", "content": arguments.system}, {"role": "user", "content": "."}
    with suppress(ValueError):
        if engine.tokenizer.render([system, user]) != engine.tokenizer.render([user]):
            return [system]
    raise ValueError("this model's chat template has no use for --system; leave it out")


def _ask(
    engine: Engine, messages: list[Message], arguments: argparse.Namespace, options: dict[str, Any]
) -> Stream:
    prompts.check_unicode("that message", messages[-1]["content"])
    prompt = engine.prompt(messages, reasoning_effort=arguments.reasoning_effort)
    if len(tokens := prompt.tokens) >= engine.context:
        raise ValueError(
            f"the context is full: that message makes {len(tokens)} tokens, and the model has "
            f"{engine.context} positions; send a shorter one, or start a new chat"
        )
    room = min(arguments.max_new_tokens, engine.context - len(tokens))
    return engine.submit(engine.request(prompt, room, **options))


def run(arguments: argparse.Namespace) -> None:
    engine = loading.engine(arguments)
    messages, options = _opening(arguments, engine), flags.start(arguments)
    for line in _lines():
        asked: list[Message] = [*messages, {"role": "user", "content": line}]
        try:
            stream = _ask(engine, asked, arguments, options)
        except ValueError as error:
            _tell(str(error))
            continue
        try:
            with _closed_at_ctrl_c(stream):
                answer = show(stream)
        except KeyboardInterrupt:
            _tell("stopped; that message and its answer are left out of the conversation")
            continue
        messages = [*asked, answer.message | {"content": answer.removeprefix(" ")}]
        if answer.prompt_tokens + len(answer.tokens) == engine.context:
            _tell(f"the context is full at {engine.context} tokens; start a new chat")
        elif answer.finish_reason == "length":
            _tell(
                f"the answer stops at {len(answer.tokens)} tokens; raise --max-new-tokens for "
                "longer ones"
            )
