"""Taking from a checkpoint's `Tensors` what a model on the meta device has a place for."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from ...models.families import unused
from ...models.safetensors import files, names, towers
from ...models.safetensors.matrices import Source
from ...models.safetensors.schemes import REMEDY, Scheme
from ...models.safetensors.weights import FolderTensors
from ...models.tensors import TABLES, Stacks, Tensors
from .checkpoint import renamings
from .config import Int8Config
from .experts import Recipe
from .placing import Weight
from .selection import select, tied_head

_OF_A_STACK = re.compile(r"\.(experts\.|shard_)\d+\.")


def _stacks(module: Any, recipe: Recipe) -> Stacks:
    count, dim, inner = recipe.matrices("down_proj", module.down_proj)[0].shape
    layout = module.has_bias, module.has_gate, recipe.is_transposed, recipe.halves[0].step == 2
    return Stacks(count, inner, dim, *layout)


def taken(model: Any, tensors: Tensors) -> dict[str, Weight]:
    """For each parameter and persistent buffer that is not tied. It takes all, or raises."""
    modules, selection = (
        dict(model.named_modules(remove_duplicate=False)),
        select(model, Int8Config()),
    )
    found: dict[str, Weight] = {}
    for key, like in model.state_dict().items():
        owner, _, attribute = key.rpartition(".")
        module, layout = modules[owner], selection.get(owner)
        is_linear = layout is not None and type(module) is nn.Linear
        if key in model.all_tied_weights_keys and not tensors.has(key):
            continue
        if isinstance(layout, Recipe):
            found[owner] = found.get(owner) or tensors.experts(owner, _stacks(module, layout))
        elif attribute == "weight" and (is_linear or module is model.get_input_embeddings()):
            found[key] = tensors.matrix(key, tuple(like.shape))
        elif key.endswith(TABLES):
            table = tensors.matrix(key, tuple(like.shape))
            found[key] = (
                table
                if table.dim() == 2
                else torch.cat([shard.to(like.dtype) * 1 for shard in table])
            )
        elif like.dtype is torch.int64:
            found[key] = tensors.integers(key, tuple(like.shape))
        else:
            found[key] = tensors.floats(key, tuple(like.shape))
    tensors.finish()
    return found


def _drop_copied_head(source: Source, model: Any) -> None:
    """A head that the config ties to the embedding stays tied, unless it has other values."""
    if (head := tied_head(model)) is None or not source.has(key := f"{head}.weight"):
        return
    own, other = source.tensors.get(key), source.tensors.get(model.all_tied_weights_keys[key])
    is_alike = own is not None and other is not None and own.dtype == other.dtype
    if is_alike and not source.is_quantised(key) and torch.equal(own, other):  # type: ignore[arg-type]
        del source.tensors[key]
    else:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = (
            False
        )


def from_folder(model: Any, folder: Path, scheme: Scheme) -> dict[str, Weight]:
    """Experts that lie apart stay so. transformers' other conversions would need a copy."""
    conversions, known = get_model_conversion_mapping(model), model.state_dict().keys()
    converters = [rule for rule in conversions if isinstance(rule, WeightConverter)]

    whole = files.read_json(folder / "config.json")
    config = towers.text_config(whole) or whole
    idle = unused(config)

    def rename(stored: str) -> str | None:
        name = key = towers.text_name(stored, has_towers=True) if config is not whole else stored
        if name is None or key is None or name.startswith(idle):
            return None
        for rule in renamings(conversions):
            name = rule.rename_source_key(name)[0]
        name = key if key in known and name not in known else name
        if not _OF_A_STACK.search(name) and any(c.rename_source_key(name)[1] for c in converters):
            raise ValueError(f"{key} must be rearranged, so it cannot be read in place; {REMEDY}")
        return name

    mapped = files.mapped(folder)
    drafts = names.draft_layers(config)
    with files.blaming(folder):
        _drop_copied_head(source := Source(names.renamed(mapped, rename, drafts), scheme), model)
        return taken(model, FolderTensors(source))
