"""Talk to a model, a line for each message. Ctrl-C stops an answer, and end of input the chat."""

import argparse
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from . import compiling, loading, models, prompts, sampling
from .conversation import Continuer, Message, encode
from .streaming import Streamer, answer_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    parser.add_argument("--system", metavar="TEXT", help="the system prompt")
    parser.add_argument(
        "--max-new-tokens",
        type=models.positive,
        default=2048,
        metavar="N",
        help="of each answer; default: 2048",
    )
    sampling.add_arguments(parser)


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
def _stopping_at_ctrl_c() -> Iterator[Any]:
    """A stopping criterion, so that the cache is left whole. A second Ctrl-C does not wait."""
    is_pressed = False

    def press(*_: Any) -> None:
        nonlocal is_pressed
        if is_pressed:
            raise KeyboardInterrupt
        is_pressed = True

    before = signal.signal(signal.SIGINT, press)
    try:
        yield lambda *_, **__: torch.tensor([is_pressed])
    finally:
        signal.signal(signal.SIGINT, before)


def _opening(arguments: argparse.Namespace, tokenizer: Any) -> list[Message]:
    """The messages before the first turn, once the template is known to take them."""
    if not tokenizer.chat_template:
        raise ValueError(
            f"{arguments.model} has no chat template; "
            "choose its instruct version, or use `numbakern generate`"
        )
    if not arguments.system:
        return []
    from jinja2 import TemplateError

    prompts.check_unicode("--system", arguments.system)
    system, user = {"role": "system", "content": arguments.system}, {"role": "user", "content": "."}
    with suppress(TemplateError):
        if encode(tokenizer, [system, user]) != encode(tokenizer, [user]):
            return [system]
    raise ValueError("this model's chat template has no use for --system; leave it out")


def run(arguments: argparse.Namespace) -> None:
    config, tokenizer = loading.config(arguments), loading.tokenizer(arguments)
    messages, positions = _opening(arguments, tokenizer), loading.positions(config) or sys.maxsize
    continued, options = Continuer(loading.model(arguments)), sampling.start(arguments)
    for line in _lines():
        asked = [*messages, {"role": "user", "content": line}]
        try:
            prompts.check_unicode("that message", line)
            tokens = encode(tokenizer, asked)
            loading.check_tokens("that message", tokens, config)
        except ValueError as error:
            _tell(str(error))
            continue
        if (room := min(positions - len(tokens), arguments.max_new_tokens)) < 1:
            _tell(
                f"the context is full: that message makes {len(tokens)} tokens, and the model has "
                f"{positions} positions; send a shorter one, or start a new chat"
            )
            continue
        try:
            with compiling.shown() as stop_showing, _stopping_at_ctrl_c() as is_stopped:
                answer = continued(
                    tokens,
                    max_new_tokens=room,
                    streamer=Streamer(tokenizer, stop_showing),
                    stopping_criteria=[is_stopped],
                    **options,
                )
        except KeyboardInterrupt:
            print()
            _tell("stopped; that message and its answer are left out of the conversation")
            continue
        messages = [*asked, {"role": "assistant", "content": answer_in(answer, tokenizer)}]
        if len(tokens) + len(answer) == positions:
            _tell(f"the context is full at {positions} tokens; start a new chat")
        elif len(answer) == room:
            _tell(f"the answer stops at {room} tokens; raise --max-new-tokens for longer ones")
