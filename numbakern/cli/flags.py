"""The flags of sampling and reasoning."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

from ..engine.prompts import EFFORTS
from ..engine.sampling import Sampling

_FLAGS = {
    "temperature": (float, "0 takes the likeliest token"),
    "top_k": (int, "keep this many tokens; 0 keeps all"),
    "top_p": (float, "keep the likeliest tokens that hold this much probability"),
    "min_p": (float, "keep the tokens that have this share of the best one's probability"),
    "repetition_penalty": (float, "above 1, tokens that have occurred become less likely"),
}


def _setting(name: str, kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        try:
            Sampling(**{name: value})
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return value

    return number


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**64 - 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--reasoning-effort", choices=EFFORTS, help="none turns a model's thinking off, if it can"
    )
    group = parser.add_argument_group("sampling", "unset ones follow the model's generation config")
    for name, (kind, text) in _FLAGS.items():
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, type=_setting(name, kind), metavar="N", help=text)
    group.add_argument("--seed", type=_seed, metavar="N", help="draw the same tokens on each run")


def start(arguments: argparse.Namespace) -> dict[str, Any]:
    """Apply the seed, and return the other flags as the engine's options."""
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    return {name: getattr(arguments, name) for name in _FLAGS}
