"""What the commands that take a model share."""

import argparse
import sys
from typing import Any

import torch

from ..integrations.loading import Source
from ..quantized.tensor import QuantizedWeight


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a GGUF file, a folder, or a name on the Hugging Face hub"
    )
    parser.add_argument("--file", metavar="NAME", help="which GGUF file, if MODEL has several")
    parser.add_argument("--experts-only", action="store_true", help="leave linear layers in float")
    parser.add_argument(
        "--int8-activations", action="store_true", help="faster prompts, a little less exact"
    )
    parser.add_argument(
        "--skip", action="append", metavar="MODULE", help="leave this module in float; may repeat"
    )


def config(arguments: argparse.Namespace) -> Any:
    return Source(arguments.model, arguments.file).config()


def tokenizer(arguments: argparse.Namespace) -> Any:
    """None for a folder that has none."""
    return Source(arguments.model, arguments.file).tokenizer()


def load(arguments: argparse.Namespace, dtype: str = "auto") -> Any:
    """A float model is quantised while it loads."""
    source = Source(arguments.model, arguments.file)  # first, since it checks transformers

    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return source.model(
        dtype,
        linears=not arguments.experts_only,
        activation_dtype=torch.int8 if arguments.int8_activations else None,
        modules_to_not_convert=arguments.skip,
    )


def weight_bytes(model: Any) -> int:
    parts = (
        part
        for tensor in model.state_dict().values()
        for part in (tensor.parts().values() if isinstance(tensor, QuantizedWeight) else [tensor])
    )
    return sum({part.data_ptr(): part.nbytes for part in parts}.values())
