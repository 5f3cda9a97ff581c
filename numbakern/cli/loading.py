"""The arguments that name a model, and the engine that they ask for."""

import argparse
import os
import sys
from typing import Any

import torch

from ..engine import Engine
from . import compiling


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_source(parser: argparse.ArgumentParser, is_optional: bool = False) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs="?" if is_optional else None,
        help="a GGUF file, a folder, or a name on the Hugging Face hub",
    )
    parser.add_argument("--file", metavar="NAME", help="which GGUF file, if MODEL has several")
    parser.add_argument("--experts-only", action="store_true", help="leave linear layers in float")
    parser.add_argument(
        "--int8-activations", action="store_true", help="faster prompts, a little less exact"
    )
    parser.add_argument(
        "--skip", action="append", metavar="MODULE", help="leave this module in float; may repeat"
    )


def add_arguments(parser: argparse.ArgumentParser, is_optional: bool = False) -> None:
    add_source(parser, is_optional)
    parser.add_argument(
        "--dtype",
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="of everything around the quantised layers; default: the checkpoint's",
    )
    parser.add_argument("--adapter", help="PEFT's folder or hub name, or llama.cpp's file")


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """As `numbakern.load` takes them. Only a terminal sees the progress of loading."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        if transformers := sys.modules.get("transformers"):
            transformers.logging.disable_progress_bar()
    return {
        "dtype": getattr(arguments, "dtype", "auto"),
        "linears": not arguments.experts_only,
        "activation_dtype": torch.int8 if arguments.int8_activations else None,
        "modules_to_not_convert": arguments.skip,
    }


def engine(arguments: argparse.Namespace, **more: Any) -> Engine:
    given = options(arguments) | more
    loaded = Engine(arguments.model, arguments.file, adapter=arguments.adapter, **given)
    compiling.prepare(loaded)
    return loaded
