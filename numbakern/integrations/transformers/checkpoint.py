"""The saved format: reading its table of contents, and checking that against a model."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ...moe.layer import Int8Experts
from .config import already_quantised
from .experts import holds_experts
from .linear import Int8Linear
from .selection import Selection, recipe_for

_OURS = re.compile(r"(.*)\.(codes|int8\.w\d)$")


class Entry(NamedTuple):
    file: str
    dtype: str  # as safetensors spells it
    shape: list[int]


def contents(files: Iterable[Any] | None) -> dict[str, Entry]:
    entries = {}
    for file in map(str, files or ()):
        if not file.endswith(".safetensors"):
            continue
        try:
            with safe_open(file, framework="pt") as opened:
                for key in opened.keys():  # noqa: SIM118 (not a dict)
                    part = opened.get_slice(key)
                    entries[key] = Entry(file, part.get_dtype(), part.get_shape())
        except (SafetensorError, OSError) as error:
            raise OSError(
                f"{file} is truncated or damaged ({error}); fetch or save it again"
            ) from None
    return entries


def refuse_quantised(entries: dict[str, Entry]) -> None:
    """transformers ignores a method that it does not know, and would cast its codes to floats."""
    for key, entry in entries.items():
        is_narrow = entry.dtype.startswith(("F8", "F4", "I8", "U8")) and key.endswith(
            ("weight", "proj", "blocks")
        )
        if len(entry.shape) > 1 and (
            is_narrow or key.endswith((".qweight", ".weight_packed", ".codes"))
        ):
            raise already_quantised(f"{key} is {entry.dtype}")


def _as_in_model(model: Any, entries: dict[str, Entry]) -> dict[str, Entry]:
    """A checkpoint with a head may be loaded without it, and the other way round."""
    prefix, roots = f"{model.base_model_prefix}.", {name for name, _ in model.named_children()}
    if model.base_model is model:
        return {
            k if k.partition(".")[0] in roots else k.removeprefix(prefix): v
            for k, v in entries.items()
        }
    return (
        entries
        if any(k.startswith(prefix) for k in entries)
        else {prefix + k: v for k, v in entries.items()}
    )


def saved_selection(model: Any, entries: dict[str, Entry]) -> Selection:
    names = {match[1] for key in _as_in_model(model, entries) if (match := _OURS.match(key))}
    return {
        name: recipe_for(name, module) if holds_experts(module) else None
        for name, module in model.named_modules()
        if name in names and (holds_experts(module) or type(module) is nn.Linear)
    }


def tripwires(model: nn.Module) -> dict[str, Tensor]:
    """One number under the name of each float weight that is gone.

    Without numbakern, transformers would only warn of missing weights, and fill them at random.
    A weight of the wrong shape makes it raise.
    """
    keys = []
    for name, module in model.named_modules():
        if isinstance(module, Int8Linear):
            keys.append(f"{name}.weight")
        elif isinstance(module, Int8Experts):
            if module.shard:
                raise RuntimeError(
                    "this rank holds only a slice of the experts; save before sharding"
                )
            keys.append(f"{name.removesuffix('.int8')}.down_proj")
    return {key: torch.zeros(1, dtype=torch.int8, device="cpu") for key in keys}


def check(model: Any, entries: dict[str, Entry]) -> None:
    """Compare a checkpoint with the model whose int8 modules are waiting for it."""
    entries, expected = _as_in_model(model, entries), model.state_dict()
    # With another head than the saved one, that head's tensors are rightly missing or left over.
    is_whole = type(model).__name__ in (model.config.architectures or ())
    optional = {
        *model.all_tied_weights_keys,
        *model.all_tied_weights_keys.values(),
        *(model._keys_to_ignore_on_save or ()),
    }
    problems = [
        f"{key} in {entries[key].file} has no place in the model"
        for key in entries.keys() - expected.keys()
        if is_whole and _OURS.match(key)
    ]
    for key, tensor in expected.items():
        entry, wants_codes = entries.get(key), tensor.dtype is torch.int8
        if entry is None:
            if key not in optional and (is_whole or key.endswith(".scales") or ".int8." in key):
                problems.append(f"{key} is missing")
        elif entry.shape != list(tensor.shape) or wants_codes != (entry.dtype == "I8"):
            wanted = f"{tensor.dtype} {list(tensor.shape)}"
            problems.append(f"{key} in {entry.file} is {entry.dtype} {entry.shape}, not {wanted}")
    if problems:
        raise ValueError(
            f"the checkpoint does not match its config: {'; '.join(problems[:3])}"
            f"{f' (and {len(problems) - 3} more)' * (len(problems) > 3)}. "
            "Quantise the float model again"
        )
