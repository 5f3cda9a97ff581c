"""What the commands that take a model share."""

import argparse
from pathlib import Path
from typing import Any

import torch


def positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder"
    )
    parser.add_argument("--experts-only", action="store_true", help="leave linear layers in float")
    parser.add_argument(
        "--int8-activations", action="store_true", help="faster prompts, a little less exact"
    )
    parser.add_argument(
        "--skip", action="append", metavar="MODULE", help="leave this module in float; may repeat"
    )


def load(arguments: argparse.Namespace, dtype: str = "auto") -> Any:
    """The model in int8: quantised while loading, unless it was saved so."""
    from ..integrations.transformers import Int8Config  # first, since it checks transformers

    import transformers  # isort: skip

    path = Path(arguments.model)
    if (path.exists() or arguments.model.startswith((".", "/"))) and not (
        path / "config.json"
    ).is_file():
        raise FileNotFoundError(
            f"{path} is not a folder with a config.json; give a model's folder or hub name"
        )
    saved = getattr(
        transformers.AutoConfig.from_pretrained(arguments.model), "quantization_config", None
    )
    if saved and (arguments.experts_only or arguments.skip):
        raise ValueError(
            f"{arguments.model} is quantised already, so --experts-only and --skip cannot apply"
        )
    int8 = arguments.int8_activations or (saved or {}).get("activation_dtype") == "int8"
    config = Int8Config(not arguments.experts_only, torch.int8 if int8 else None, arguments.skip)
    return transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, quantization_config=config, dtype=dtype
    )


def tokenizer(name: str) -> Any:
    """The model's tokenizer, or None. transformers makes an empty one when there are no files."""
    import transformers

    if Path(name).is_dir() and not any(
        any(Path(name).glob(pattern)) for pattern in ("tokenizer*", "vocab*", "*.model")
    ):
        return None
    return transformers.AutoTokenizer.from_pretrained(name)


def weight_bytes(model: Any) -> int:
    return sum(
        {tensor.data_ptr(): tensor.nbytes for tensor in model.state_dict().values()}.values()
    )
