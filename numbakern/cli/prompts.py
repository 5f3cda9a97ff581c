"""Reading prompts from the command line, standard input and files."""

import argparse
import io
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

MAX_BYTES = 4 << 20  # about a million tokens


class Prompt(NamedTuple):
    source: str  # for messages
    text: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt",
        action="append",
        dest="prompts",
        metavar="TEXT",
        help="- reads standard input; may repeat, for a batch",
    )
    parser.add_argument(
        "--prompt-file",
        action="append",
        dest="prompts",
        type=Path,
        metavar="FILE",
        help="a whole file as one prompt; may repeat",
    )


def _text(source: str, stream: BinaryIO) -> str:
    if len(data := stream.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise ValueError(f"{source} is larger than {MAX_BYTES >> 20} MiB; shorten it")
    if b"\0" not in data:  # which would be UTF-16 or no text at all, though UTF-8 allows it
        with suppress(UnicodeError):
            return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read().removesuffix("\n")
    raise ValueError(f"{source} is not UTF-8 text; save it as UTF-8")


def _read(given: str | Path, source: str) -> Prompt:
    if isinstance(given, Path):
        source = f"--prompt-file {given}"
        try:
            with given.open("rb") as stream:
                return Prompt(source, _text(source, stream))
        except OSError as error:
            raise OSError(f"cannot read {source}: {error.strerror}") from None
    if given == "-":
        return Prompt("--prompt -", _text("--prompt -", sys.stdin.buffer))
    return Prompt(source, given)


def check_unicode(source: str, text: str) -> None:
    """Python keeps bytes that it could not decode as surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeError:
        raise ValueError(f"{source} is not Unicode text; give it in UTF-8") from None


def read(given: list[str | Path]) -> list[Prompt]:
    if given.count("-") > 1:
        raise ValueError("--prompt - can be read only once; use --prompt-file for the others")
    prompts = [
        _read(each, "--prompt" if len(given) == 1 else f"--prompt number {number}")
        for number, each in enumerate(given, 1)
    ]
    for source, text in prompts:
        check_unicode(source, text)
        if not text.strip():
            raise ValueError(f"{source} is empty or blank; give the model some text")
    return prompts
