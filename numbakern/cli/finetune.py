"""Train a LoRA adapter, experts included. The same command goes on with a run that was stopped."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..finetuning.folder import RunFolder
from ..finetuning.recipe import MAX_TOKENS, Recipe
from ..finetuning.rows import read_rows
from ..models.checkpoint import require
from ..models.options import Options
from ..quantized.low_rank import MAX_RANK
from ..runtime.allocator import give_back_freed_memory
from . import loading, notices


def _number(kind: type, may_be_zero: bool = False, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not (math.isfinite(value) and 0 <= value <= most and (value or may_be_zero)):
            least = "0 or more" if may_be_zero else "above 0"
            limit = f", and at most {most}" if most < math.inf else ""
            raise argparse.ArgumentTypeError(f"{text} must be {least}{limit}")
        return value

    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(group: Any, flag: str, kind: Any, text: str, metavar: str = "N") -> None:
        usual = Recipe._field_defaults.get(flag[2:].replace("-", "_"))
        text += f"; default: {usual}" * (usual is not None)
        if isinstance(kind, tuple):
            group.add_argument(flag, choices=kind, type=str.lower, default=usual, help=text)
        else:
            group.add_argument(flag, type=kind, default=usual, metavar=metavar, help=text)

    loading.add_source(parser)
    parser.set_defaults(dtype="float32")  # most CPUs have no faster type, and gradients want it
    parser.add_argument(
        "data",
        metavar="DATA",
        help="JSON Lines or JSON of messages, of prompt and completion, or of text; or a data set "
        "in a folder or on the hub",
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="the adapter's folder")
    whole, count, real = _number(int), _number(int, may_be_zero=True), _number(float)

    data = parser.add_argument_group("data")
    add(data, "--subset", str, "of a data set that has several", "NAME")
    add(data, "--split", str, "of a data set; default: train", "NAME")
    add(data, "--loss", ("answers", "all"), "which tokens are learned")
    data.add_argument("--raw", action="store_true", help="no chat template around a prompt")
    add(data, "--max-tokens", whole, f"of an example; default: {MAX_TOKENS}")
    add(data, "--too-long", ("refuse", "skip", "cut"), "what becomes of a longer one")
    held = data.add_mutually_exclusive_group()
    add(held, "--held-out", count, "rows to measure the loss on; default: a tenth, up to 100")
    add(held, "--held-out-file", str, "measure it on these rows instead", "FILE")

    training = parser.add_argument_group("training")
    add(training, "--rank", _number(int, most=MAX_RANK), "of the adapter")
    add(training, "--alpha", real, "the adapter is scaled by alpha / rank; default: twice the rank")
    add(training, "--learning-rate", real, "at its peak, from which it falls to 0")
    add(training, "--batch-size", whole, "examples in a step")
    length = training.add_mutually_exclusive_group()
    add(length, "--epochs", real, "passes over the data")
    add(length, "--steps", whole, "so many steps instead")
    add(training, "--seed", _number(int, True, 2**32 - 1), "of the adapter and the rows' order")
    training.add_argument(
        "--save-every",
        type=_number(float, may_be_zero=True),
        default=5.0,
        metavar="MINUTES",
        help="0 saves after every step; default: 5",
    )


def run(arguments: argparse.Namespace) -> None:
    require("transformers", "peft", "trl")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # TRL would report each run to the hub
    recipe = Recipe(**{name: getattr(arguments, name) for name in Recipe._fields})
    (folder := RunFolder(arguments.out.expanduser())).check(recipe.as_flags())
    options = Options.of(**loading.options(arguments))
    rows = read_rows(arguments.data, arguments.subset, arguments.split)
    held_out = [] if arguments.held_out_file is None else read_rows(arguments.held_out_file)
    from ..finetuning.run import finetune
    from ..integrations.transformers.pretrained import Pretrained

    found = Pretrained(arguments.model, arguments.file, options)
    if (tokenizer := found.tokenizer()) is None:
        raise FileNotFoundError(f"{arguments.model} has no tokenizer; save one into that folder")
    give_back_freed_memory()
    with notices.plainly():
        finetune(found.model(), tokenizer, rows, held_out, recipe, folder, arguments.save_every)
    print(f"the adapter is in {arguments.out}; pass that as --adapter to chat, serve or export")
