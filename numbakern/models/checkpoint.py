"""A GGUF file or a folder, as settings, named tensors and a tokenizer."""

from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..runtime.tensors import FLOAT_DTYPES
from .families import FAMILIES, family_of, unused
from .family import Family
from .gguf.metadata import Metadata
from .safetensors import files, names, saved, schemes, towers
from .safetensors.matrices import Source
from .safetensors.weights import FolderTensors
from .tensors import Named, Tensors, Unsupported

if TYPE_CHECKING:
    from .tokenizer import Tokenizer


def require(*packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise ImportError(f"this needs {missing[0]}; run: pip install {' '.join(missing)}")


def _family_in(metadata: Metadata) -> Family:
    if metadata.text("general.type", "model") != "model":
        raise metadata.refusal("general.type", "so it is no whole model")
    if (key := "prism.hadamard.version") in metadata:
        raise metadata.refusal(key, "so its weights expect rotated inputs")
    keys = metadata.under(architecture := metadata.text("general.architecture"))
    known = [(family.gguf, family) for family in FAMILIES.values() if family.gguf]
    fitting = {
        len(gguf.told_by): family
        for gguf, family in known
        if gguf.architecture == architecture and all(keys.get(key, 0) for key in gguf.told_by)
    }
    if not fitting:
        architectures = ", ".join(sorted({gguf.architecture for gguf, _ in known}))
        raise metadata.refusal("general.architecture", f"not one of {architectures}")
    return fitting[max(fitting)]


class GGUFFile:
    """Or a split one, given its first part. What is damaged or unknown in it raises GGUFError."""

    is_float, activation_dtype, dtype = False, None, torch.float32

    def __init__(self, path: str | Path) -> None:
        require("gguf", "tokenizers")
        from .gguf import container, generation, settings, vocabulary

        self._file = container.open_container(path)
        family = _family_in(metadata := self._file.metadata)
        assert family.gguf
        self._conversion, self._vocabulary = family.gguf, vocabulary.read_vocabulary(metadata)
        found = settings.read_settings(self._file, family.gguf, self._vocabulary)
        self.path, self.config = Path(path), {"model_type": family.model_type, **found}
        self.generation = generation.read_generation(metadata, self._vocabulary)

    def tensors(self) -> Tensors:
        from .gguf.weights import FileTensors

        return FileTensors(self._file, self._conversion, self.config, unused(self.config))

    def tokenizer(self) -> "Tokenizer":
        from .gguf.tokenizer import read_tokenizer

        return read_tokenizer(self._file.metadata, self._vocabulary)


class Folder:
    """With a config.json. Raises Unsupported for what only transformers can read."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        files.check_settings(self.path)
        self._whole = files.read_json(self.path / "config.json")
        self.config = towers.text_config(self._whole) or self._whole
        self.is_ours = schemes.is_ours(self.config)
        self.is_float = not self.is_ours and not schemes.recognises(self.config)
        self.activation_dtype = saved.read_options(self.config) if self.is_ours else None

    @property
    def generation(self) -> dict[str, Any]:
        if (path := self.path / "generation_config.json").is_file():
            return files.read_json(path)
        return {"eos_token_id": self._whole.get("eos_token_id") or self.config.get("eos_token_id")}

    @cached_property
    def _mapped(self) -> dict[str, torch.Tensor]:
        if not any((self.path / name).is_file() for name in (files.SINGLE, files.INDEX)):
            raise Unsupported("the weights are not in safetensors files")
        return files.mapped(self.path)

    @property
    def dtype(self) -> torch.dtype:
        name = self.config.get("dtype") or self.config.get("torch_dtype")
        usual = next(iter(self._mapped.values())).dtype if self.is_float else torch.bfloat16
        if (dtype := getattr(torch, str(name), None) if name else usual) not in FLOAT_DTYPES:
            raise Unsupported(f"the model is in {name or usual}")
        return dtype

    def tensors(self) -> Tensors:
        family, _ = family_of(self.config)
        idle = unused(self.config)

        def rename(key: str) -> str | None:
            name = towers.text_name(key, has_towers=self.config is not self._whole)
            for old, new in () if self.is_ours else family.renames.items():
                name = name and name.replace(old, new)
            return None if name and name.startswith(idle) else name

        found = names.renamed(self._mapped, rename, names.draft_layers(self.config))
        if self.is_ours:
            return Named(saved.gathered(found))
        return FolderTensors(Source(found, schemes.read_scheme(self.config)))

    def tokenizer(self) -> "Tokenizer":
        require("tokenizers")
        from .safetensors.tokenizer import read_tokenizer

        return read_tokenizer(self.path)
