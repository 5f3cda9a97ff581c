"""Refusing a checkpoint that lacks weights, which transformers would fill at random."""

import json
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch

from . import _compat
from .checkpoint import Entry, is_in_head, is_saved_class

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+\.weight)")
_LAYER = re.compile(r"(^|\.)\d+\.")
_NEW_PARAMETERS = 1 << 24  # that a new head may add to the smallest of models


def _some(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)


def refuse_missing(keys: Collection[str]) -> None:
    if keys:
        raise ValueError(
            f"the checkpoint is missing {_some(keys)}, which would be random; fetch or save it "
            "again, and check that its config and the model's class go with it"
        )


def _promised(entries: dict[str, Entry], files: list[Path]) -> set[str]:
    """The tensors in the shards' index, and each matrix of an expert for all of its siblings."""
    promised: set[str] = set()
    for index in files[0].parent.glob("*.safetensors.index*.json"):
        places = json.loads(index.read_bytes()).get("weight_map", {})
        if set(places.values()) == {file.name for file in files}:
            promised.update(places)
    numbers, matrices = defaultdict(set), defaultdict(set)
    for match in filter(None, map(_EXPERT.fullmatch, entries)):
        numbers[match[1]].add(match[2])
        matrices[match[1]].add(match[3])
    return promised | {f"{k}.{n}.{m}" for k in numbers for n in numbers[k] for m in matrices[k]}


def check_files(model: Any, entries: dict[str, Entry], names: Iterable[Any]) -> None:
    """What can be told before any memory is taken."""
    _compat.check_loaded_mark()
    if not (files := [Path(name) for name in names]):
        return
    # A tied weight may be in the index although only its twin was written.
    refuse_missing(_promised(entries, files) - entries.keys() - model.all_tied_weights_keys.keys())
    held = sum(math.prod(entry.shape) for entry in entries.values())
    held = held or sum(file.stat().st_size for file in files) // 2
    sizes = {key: param.numel() for key, param in model.named_parameters()}
    if (wanted := sum(sizes.values())) > 3 * held + _NEW_PARAMETERS:
        largest = max(sizes, key=sizes.__getitem__)
        raise ValueError(
            f"the config describes {wanted:,} parameters ({largest} would be "
            f"{list(model.get_parameter(largest).shape)}), but the checkpoint's files hold "
            f"{held:,}; correct the sizes in config.json"
        )


def _is_needed(model: Any, key: str) -> bool:
    """Another class than the saved one may bring a head or a pooler, but no layers."""
    if key in _compat.never_saved(model) or any(
        re.search(pattern, key) for pattern in _compat.may_be_missing(model)
    ):
        return False
    is_trunk = _LAYER.search(key) or "embed" in key
    return is_saved_class(model) or bool(is_trunk and not is_in_head(model, key))


def check_loaded(
    model: Any, shapes: dict[str, torch.Size], resized: set[str], arrived: Collection[str]
) -> set[str]:
    """Of the tensors in `shapes`, those that are rightly new. Any others that are raise."""
    tensors, params = model.state_dict(keep_vars=True), dict(model.named_parameters())
    for key in shapes.keys() & tensors.keys():
        if tensors[key].shape != shapes[key]:
            raise ValueError(
                f"{key} has shape {list(tensors[key].shape)} in the checkpoint, but "
                f"{list(shapes[key])} by the config; correct the config"
            )
    new = {
        key
        for key in shapes.keys() & tensors.keys()
        if key not in arrived and not _compat.is_loaded(tensors[key])
    }
    remade = {key.rpartition(".")[0] for key in resized}
    refuse_missing(
        [
            key
            for key in new
            if key.endswith((".codes", ".scales"))
            or ".int8." in key
            or (key in params and key.rpartition(".")[0] not in remade and _is_needed(model, key))
        ]
    )
    return new


def warn_if_never_loaded(model: Any, names: Iterable[str]) -> None:
    """Only a warning, since a model in memory may have been trained after it was loaded."""
    if not any(map(_compat.is_loaded, model.parameters())):  # it has no checkpoint
        return
    unloaded = [name for name in names if not _compat.is_loaded(model.get_parameter(name))]
    if keys := [key for key in unloaded if _is_needed(model, key)]:
        warnings.warn(
            f"quantising {_some(keys)}, which did not come from the model's checkpoint; unless "
            "you have set or trained them, they are random",
            stacklevel=3,
        )
