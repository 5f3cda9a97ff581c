"""What the commands that take a model share."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch

from . import folders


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


def config(name: str) -> Any:
    """The model's config, once it is known to be readable and of a size that can be built."""
    from ..integrations.transformers import checkpoint  # first, since it checks transformers

    import transformers  # isort: skip

    if Path(name).exists() or name.startswith((".", "/")):
        folders.check_settings(Path(name))
    values, _ = transformers.PreTrainedConfig.get_config_dict(name)
    files = [*Path(name).glob("model.safetensors")] or Path(name).glob("model*-of-*.safetensors")
    entries = checkpoint.contents(files)
    folders.check_counts(values, [entry.shape for entry in entries.values()])
    try:
        return transformers.AutoConfig.from_pretrained(name)
    except Exception as error:  # its validators have classes of their own
        raise ValueError(f"cannot use the config.json of {name}: {error}") from error


def load(arguments: argparse.Namespace, config: Any, dtype: str = "auto") -> Any:
    """The model in int8: quantised while loading, unless it was saved so."""
    import transformers

    from ..integrations.transformers import Int8Config, completeness

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    saved = getattr(config, "quantization_config", None)
    if saved and (arguments.experts_only or arguments.skip):
        raise ValueError(
            f"{arguments.model} is quantised already, so --experts-only and --skip cannot apply"
        )
    int8 = arguments.int8_activations or (saved or {}).get("activation_dtype") == "int8"
    options = Int8Config(not arguments.experts_only, torch.int8 if int8 else None, arguments.skip)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model,
        quantization_config=options,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # its own error speaks only of this argument
    )
    if report["mismatched_keys"]:
        key, found, wanted = min(report["mismatched_keys"])
        raise ValueError(
            f"{key} is {list(found)} in the checkpoint, but {list(wanted)} by config.json; "
            "correct the sizes there"
        )
    completeness.refuse_missing(report["missing_keys"])  # a new head too: nothing will train it
    return model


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
