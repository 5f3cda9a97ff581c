"""A folder's model as a file's contents, which are checked to load as the same model."""

import re
from typing import Any

import gguf
import torch
from gguf import GGUFValue, GGUFValueType
from torch import Tensor

from ..models import families
from ..models.checkpoint import Folder
from ..models.gguf.container import Container, Stored
from ..models.gguf.keys import usual_keys
from ..models.gguf.metadata import Metadata
from ..models.gguf.places import Layout
from ..models.gguf.settings import read_settings
from ..models.gguf.vocabulary import read_vocabulary
from ..models.tensors import Unsupported
from .contents import Contents, FileTensor, typed
from .differences import differences
from .inventory import Inventory
from .portability import warn_of_unread
from .tokenizer import ends_of, tokenizer_keys
from .weights import file_tensors

_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p"}


def _generation(config: dict[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {"penalty_repeat": config.get("repetition_penalty")}
    if config.get("do_sample"):
        keys |= {key: config.get(name) for key, name in _SAMPLING.items()}
    found: dict[str, Any] = {key: float(value) for key, value in keys.items() if value is not None}
    if config.get("do_sample") and config.get("top_k") is not None:
        found["top_k"] = GGUFValue(config["top_k"], GGUFValueType.INT32)
    banned = config.get("suppress_tokens")
    keys = {f"general.sampling.{key}": value for key, value in found.items()}
    return keys | ({"tokenizer.ggml.suppress_tokens": banned} if banned else {})


def _name(folder: Folder) -> str:
    """llama.cpp goes by it for a few models' tokenizers."""
    path = folder.path.resolve()
    in_cache = re.search(r"models--.*--(.*)/snapshots/[^/]*$", path.as_posix())
    return in_cache[1] if in_cache else path.name


def _check(
    folder: Folder, contents: Contents, inventory: Inventory, rotary: dict[str, Tensor]
) -> None:
    """Read the keys as loading would, and describe the folder's own tensors by them."""
    family = families.in_gguf(families.family_of(folder.config)[0])
    assert family.gguf
    metadata = Metadata(folder.path, {key: entry.value for key, entry in contents.keys.items()})
    tensors = {
        name: Stored("F32", tensor.shape, rotary.get(name, torch.empty(0)).view(torch.uint8))
        for name, tensor in contents.tensors.items()
    }
    try:
        file = Container(folder.path, metadata, tensors)
        fields = read_settings(file, family.gguf, read_vocabulary(metadata))
        again = Inventory({"model_type": family.model_type, **fields}, folder.tensors())
    except (ValueError, Unsupported) as error:
        # Without the file and the remedy, which are those for someone who loads it.
        cause = re.split(r"; |\. ", str(error).rpartition(": ")[2])[0]
    else:
        if not (path := next(differences(inventory.description, again.description), None)):
            return
        cause = f"it has another {path}"
    raise ValueError(
        f"GGUF cannot hold the settings of {folder.path}: read back, {cause}; run it from "
        "its folder instead"
    )


def of_folder(folder: Folder, inventory: Inventory, layout: Layout, type: str | None) -> Contents:
    conversion, s = layout.conversion, families.family_of(folder.config)[1]
    tensors = dict(file_tensors(inventory, layout, type))
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    own = usual_keys(s, shapes)
    for part in conversion.keys:
        own |= part(s, shapes)
    for name, values in inventory.constants.items():
        entry = GGUFValue(values.tolist(), GGUFValueType.ARRAY, GGUFValueType.UINT64)
        own[conversion.constants[name.rpartition(".")[2]]] = entry
    rotary = {name: value for name, value in own.items() if isinstance(value, Tensor)}
    tensors |= {name: FileTensor.of_floats(values) for name, values in rotary.items()}
    architecture, ends = conversion.architecture, ends_of(folder.generation)
    keys = {
        "general.architecture": architecture,
        "general.type": "model",
        "general.name": _name(folder),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **{f"{architecture}.{key}": value for key, value in own.items() if key not in rotary},
        **_generation(folder.generation),
        **tokenizer_keys(folder.tokenizer(), s.vocab_size, ends, architecture, folder.path),
    }
    _check(folder, contents := Contents(typed(keys), tensors), inventory, rotary)
    warn_of_unread(architecture, own)
    return contents
