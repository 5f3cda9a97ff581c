"""A transformers model and its tokenizer, from a GGUF file, a folder or a name on the hub."""

import os
import textwrap
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import GenerationConfig

from ...models.checkpoint import GGUFFile
from ...models.gguf.errors import damaged
from ...models.locating import folder_of, locate
from ...models.options import Options
from ...models.safetensors import files, saved, schemes, towers
from . import checkpoint, completeness, folders, reading, tokenizers
from .assembly import assemble, empty_model
from .config import Int8Config


def _through_transformers(name: str, options: Options, **text: Any) -> Any:
    quantization = Int8Config(
        options.linears, options.activation_dtype, options.modules_to_not_convert
    )
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name,
        quantization_config=quantization,
        dtype=options.dtype or "auto",
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # its own error speaks only of this argument
        **options.hub,
        **text,
    )
    if report["mismatched_keys"]:
        key, found, wanted = min(report["mismatched_keys"])
        raise ValueError(
            f"{key} is {list(found)} in the checkpoint, but {list(wanted)} by config.json; "
            "correct the sizes there"
        )
    completeness.refuse_missing(report["missing_keys"])  # a new head too: nothing will train it
    return model


class Pretrained:
    """A model that has been found, and whose parts can be read one by one."""

    def __init__(self, source: str | os.PathLike[str], file: str | None, options: Options) -> None:
        self.name, self.options = locate(source, file, options.hub), options
        self._file = GGUFFile(self.name) if os.path.isfile(self.name) else None

    @cached_property
    def config(self) -> Any:
        """Once it is known to be readable, and of a size that can be built."""
        if self._file:
            try:
                return transformers.AutoConfig.for_model(dtype=torch.float32, **self._file.config)
            except Exception as error:  # its validators share no narrower class
                cause = f"transformers rejects its settings ({error})"
                raise damaged(self._file.path, cause) from error
        if (folder := Path(self.name)).exists():
            files.check_settings(folder)
        values, _ = transformers.PreTrainedConfig.get_config_dict(self.name, **self.options.hub)
        weights = [*folder.glob(files.SINGLE)] or [*folder.glob("model*-of-*.safetensors")]
        folders.check_counts(values, [e.shape for e in checkpoint.contents(weights).values()])
        try:
            return transformers.AutoConfig.from_pretrained(self.name, **self.options.hub)
        except Exception as error:
            raise ValueError(f"cannot use the config.json of {self.name}: {error}") from error

    def tokenizer(self) -> Any:
        """None for a folder that has none."""
        config = self.config  # whose errors are clearer than the tokenizer's
        if self._file:
            context = self._file.config["max_position_embeddings"]
            return tokenizers.for_transformers(self._file.tokenizer(), context)
        is_ours = schemes.is_ours(config.to_dict())
        return tokenizers.from_pretrained(self.name, self.options.hub, is_ours)

    def model(self) -> Any:
        """A float one is quantised as it loads."""
        options, config, fields = self.options, self.config, self.config.to_dict()
        text = None if schemes.is_ours(fields) else towers.text_config(fields)
        config = transformers.AutoConfig.for_model(**text) if text else config
        if not (self._file or schemes.is_ours(fields) or schemes.recognises(fields)):
            own = {"config": config, "key_mapping": towers.PREFIXES} if text else {}
            return _through_transformers(self.name, options, **own)
        options.check_for_quantised(self.name)
        if self._file:
            model = empty_model(config, options.dtype or torch.float32)
            tensors = reading.taken(model, self._file.tensors())
            model.config.architectures = [type(model).__name__]
            generation = GenerationConfig(**self._file.generation)
            return assemble(model, tensors, generation, options.activation_dtype)
        ours = Int8Config.from_dict(config.quantization_config) if schemes.is_ours(fields) else None
        with files.blaming(Path(self.name, "config.json")):  # before its weights are fetched
            scheme = schemes.Scheme() if ours else schemes.read_scheme(fields)
        folder, generation = folder_of(self.name, options.hub), None
        config.name_or_path = self.name
        model = empty_model(config, options.dtype or config.dtype or torch.bfloat16)
        if (folder / "generation_config.json").is_file():
            generation = GenerationConfig.from_pretrained(folder)
        if ours is None:
            tensors = reading.from_folder(model, folder, scheme)
            return assemble(model, tensors, generation, options.activation_dtype)
        tensors = saved.gathered(files.mapped(folder, is_writable=ours.format_version == 1))
        activation_dtype = options.activation_dtype or ours.activation_dtype
        return assemble(model, tensors, generation, activation_dtype, ours)

    def adapted(self, adapter: str) -> Any:
        """With a PEFT adapter that has neither too few tensors for it nor too many."""
        try:
            from peft import PeftModel
        except ModuleNotFoundError as error:
            raise ImportError("this adapter needs PEFT; run: pip install peft") from error
        model = self.model()
        try:
            return PeftModel.from_pretrained(model, adapter, strict_adapter_check="error")
        except (ValueError, RuntimeError, SafetensorError) as error:
            reason = textwrap.shorten(str(error), 300)  # torch and PEFT list every tensor
            raise ValueError(f"cannot use the adapter {adapter} on this model: {reason}") from error
