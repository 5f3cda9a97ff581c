"""Stream a model's answer to a prompt, or answer several at once; then report speed and memory."""

import argparse
import sys
from itertools import pairwise
from statistics import median

from ..engine import Engine, Stream
from ..engine.prompts import Prompt
from ..engine.request import Request
from ..runtime.machine import process_bytes
from . import compiling, flags, loading, prompts
from .streaming import show

_ANY_LENGTH = 1 << 30  # the engine keeps to a fixed table of positions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_arguments(parser)
    prompts.add_arguments(parser)
    parser.add_argument(
        "--max-new-tokens", type=loading.positive, default=128, metavar="N", help="default: 128"
    )
    parser.add_argument(
        "--raw", action="store_true", help="continue the text, with no chat template"
    )
    flags.add_arguments(parser)
    parser.set_defaults(usage_error=parser.error)


def _request(
    engine: Engine, prompt: prompts.Prompt, is_raw: bool, arguments: argparse.Namespace
) -> Request:
    chat = [{"role": "user", "content": prompt.text}]
    try:
        encoded = (
            Prompt(engine.tokenizer.encode(prompt.text))
            if is_raw
            else engine.prompt(chat, reasoning_effort=arguments.reasoning_effort)
        )
        request = engine.request(encoded, arguments.max_new_tokens, **flags.start(arguments))
    except ValueError as error:
        raise ValueError(f"{prompt.source}: {error}") from None
    if (length := len(encoded.tokens)) > (positions := engine.model.positions or _ANY_LENGTH):
        print(
            f"numbakern: {prompt.source} has {length} tokens, but the model has {positions} "
            "positions, so its answer may be poor",
            file=sys.stderr,
        )
    return request


def _report(engine: Engine, requests: list[Request], streams: list[Stream]) -> str:
    """The usual time of a step gives the rate, since a first run compiles within some."""
    times = [stream.times for stream in streams]
    seconds = max(own[1] - own[0] for own in times)
    read = sum(len(request.prompt.tokens) for request in requests)
    parts = [f"{read} prompt tokens in {seconds:.2f} s"]
    if len(longest := max(times, key=len)) > 2:
        steps = [later - earlier for earlier, later in pairwise(longest[1:])]
        new = sum(len(own) - 1 for own in times)
        rate = (new - len(times)) / (len(steps) * median(steps))
        parts.append(f"{new} new tokens at {rate:.1f} tokens/s")
    parts.append(f"weights {engine.model.weight_bytes / 1e9:.2f} GB")
    if peak := process_bytes("VmHWM"):
        parts.append(f"peak memory {peak / 1e9:.2f} GB, mapped files included")
    return "; ".join(parts)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.prompts:
        arguments.usage_error("give --prompt or --prompt-file")
    given = prompts.read(arguments.prompts)
    engine = loading.engine(arguments, context=_ANY_LENGTH, max_sequences=len(given))
    is_raw = arguments.raw or not engine.tokenizer.templates
    requests = [_request(engine, prompt, is_raw, arguments) for prompt in given]
    streams = [*map(engine.submit, requests)]
    if len(streams) == 1:
        answers = [show(streams[0], is_raw)]
    else:
        with compiling.shown():
            answers = [stream.result() for stream in streams]
        for number, answer in enumerate(answers, 1):
            print(f"--- answer {number} ---\n{answer if is_raw else answer.removeprefix(' ')}")
    for answer in answers:
        if answer.finish_reason == "length" and len(answer.tokens) < arguments.max_new_tokens:
            raise ValueError(
                f"the answer stops at the model's last position, after {len(answer.tokens)} "
                "tokens; shorten --prompt, or lower --max-new-tokens"
            )
    print(_report(engine, requests, streams), file=sys.stderr)
