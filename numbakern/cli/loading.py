"""What the commands that generate text read: a model with its adapter, and a tokenizer."""

import argparse
import textwrap
from pathlib import Path
from typing import Any

from . import models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    parser.add_argument(
        "--dtype",
        choices=("auto", "bfloat16", "float16", "float32"),
        default="auto",
        help="of everything around the quantised layers; default: the checkpoint's",
    )
    parser.add_argument("--adapter", help="a PEFT adapter: a folder, or a name on the hub")


def config(arguments: argparse.Namespace) -> Any:
    """The settings of the part of the model that writes text."""
    return models.config(arguments).get_text_config(decoder=True)


def positions(config: Any) -> int | None:
    """The length of the model's context, if it has one."""
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    return next((count for name in names if (count := getattr(config, name, 0) or 0) > 0), None)


def check_tokens(source: str, tokens: list[int], config: Any) -> None:
    if not tokens:
        raise ValueError(f"{source} has no tokens for this tokenizer; give the model some text")
    if hasattr(config, "vocab_size") and max(tokens) >= config.vocab_size:
        raise ValueError(
            f"{source} has token {max(tokens)}, but the model knows {config.vocab_size}; "
            "save the model's own tokenizer with it"
        )


def tokenizer(arguments: argparse.Namespace) -> Any:
    if (found := models.tokenizer(arguments)) is None:
        raise FileNotFoundError(f"{arguments.model} has no tokenizer; save one into that folder")
    return found


def model(arguments: argparse.Namespace) -> Any:
    if (adapter := arguments.adapter) is not None:
        is_local = Path(adapter).exists() or adapter.startswith((".", "/"))
        for name in ("adapter_config.json", "adapter_model.*"):
            if is_local and not any(Path(adapter).glob(name)):
                raise FileNotFoundError(
                    f"--adapter {adapter} has no {name}; give the folder that PEFT saved"
                )
        try:
            from peft import PeftModel
        except ModuleNotFoundError as error:
            raise ImportError("--adapter needs PEFT; run: pip install peft") from error
    base = models.load(arguments, arguments.dtype)
    if adapter is None:
        return base
    from safetensors import SafetensorError

    try:
        return PeftModel.from_pretrained(base, adapter, strict_adapter_check="error")
    except (ValueError, RuntimeError, SafetensorError) as error:
        reason = textwrap.shorten(str(error), 300)  # torch and PEFT list every tensor
        raise ValueError(f"cannot use --adapter {adapter} on this model: {reason}") from error
