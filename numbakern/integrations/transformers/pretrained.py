"""Models and tokenizers from a folder or a hub name in transformers' layout."""

from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from .. import safetensors
from ..safetensors.schemes import read_scheme
from . import checkpoint, completeness, folders, formats
from .assembly import assemble
from .config import METHOD, Int8Config, already_quantised, method_of


def _weight_files(folder: Path) -> list[Path]:
    return [*folder.glob("model.safetensors")] or [*folder.glob("model*-of-*.safetensors")]


def read_config(name: str, hub: dict[str, Any]) -> Any:
    """The model's config, once it is known to be readable and of a size that can be built."""
    if Path(name).exists():
        folders.check_settings(Path(name))
    values, _ = transformers.PreTrainedConfig.get_config_dict(name, **hub)
    entries = checkpoint.contents(_weight_files(Path(name)))
    folders.check_counts(values, [entry.shape for entry in entries.values()])
    try:
        return transformers.AutoConfig.from_pretrained(name, **hub)
    except Exception as error:  # its validators have classes of their own
        raise ValueError(f"cannot use the config.json of {name}: {error}") from error


def read_tokenizer(name: str, hub: dict[str, Any]) -> Any:
    """The model's tokenizer, or None. transformers makes an empty one when there are no files."""
    if Path(name).is_dir() and not any(
        any(Path(name).glob(pattern)) for pattern in ("tokenizer*", "vocab*", "*.model")
    ):
        return None
    return transformers.AutoTokenizer.from_pretrained(name, **hub)


def _folder(name: str, hub: dict[str, Any]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    patterns = ["*config.json", "model*.safetensors", "model.safetensors.index.json"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns, **hub))


def _through_transformers(name: str, options: Int8Config, dtype: Any, hub: dict[str, Any]) -> Any:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name,
        quantization_config=options,
        dtype=dtype or "auto",
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # its own error speaks only of this argument
        **hub,
    )
    if report["mismatched_keys"]:
        key, found, wanted = min(report["mismatched_keys"])
        raise ValueError(
            f"{key} is {list(found)} in the checkpoint, but {list(wanted)} by config.json; "
            "correct the sizes there"
        )
    completeness.refuse_missing(report["missing_keys"])  # a new head too: nothing will train it
    return model


def read_model(
    name: str, config: Any, options: Int8Config, dtype: torch.dtype | None, hub: dict[str, Any]
) -> Any:
    """`config` is from `read_config`. A float model is quantised as it loads."""
    saved = getattr(config, "quantization_config", None)
    if saved is None:
        return _through_transformers(name, options, dtype, hub)
    activation_dtype, ours = options.activation_dtype, None
    if (method := method_of(saved)) == METHOD:
        ours, folder = Int8Config.from_dict(saved), _folder(name, hub)
        activation_dtype, generation_config = activation_dtype or ours.activation_dtype, None
        tensors = formats.gathered(safetensors.mapped(folder, ours.format_version == 1))
        if (folder / "generation_config.json").is_file():
            generation_config = transformers.GenerationConfig.from_pretrained(folder)
    elif safetensors.recognises(fields := config.to_dict()):
        read_scheme(fields)  # which refuses a method before its weights are fetched
        config, generation_config, tensors = safetensors.read(_folder(name, hub))
    else:
        raise already_quantised(str(method))
    config.name_or_path, dtype = name, dtype or config.dtype or torch.bfloat16
    return assemble(
        config,
        tensors,
        generation_config,
        dtype=dtype,
        activation_dtype=activation_dtype,
        saved=ours,
    )
