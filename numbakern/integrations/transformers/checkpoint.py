"""The saved format: reading its table of contents, and checking that against a model."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ...models.safetensors.saved import count_orders
from ...moe.layer import Int8Experts
from ...quantized.linear import Dense
from ...quantized.tensor import QuantizedWeight
from . import _compat
from .config import already_quantised
from .experts import holds_experts
from .selection import DENSE, Selection, recipe_for

_OURS = re.compile(r"(.*)\.(codes|int8\.w\d)$")
_OWNER = re.compile(r"(.*)\.(codes|scales|int8\.\w+)$")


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
            with safe_open(file, framework="numpy") as opened:  # "pt" needs the memory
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


def is_saved_class(model: Any) -> bool:
    """With another head than the saved one, that head's tensors are rightly missing or left."""
    return type(model).__name__ in (model.config.architectures or ())


def is_in_head(model: Any, key: str) -> bool:
    return model.base_model is not model and not key.startswith(f"{model.base_model_prefix}.")


def renamings(conversions: Iterable[Any]) -> list[Any]:
    return [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]


def asked_for(model: Any, conversions: list[Any]) -> list[Any]:
    """Those that come from `key_mapping`. transformers puts them before the class's own."""
    return conversions[: len(conversions) - len(get_model_conversion_mapping(model))]


def as_in_model(
    model: Any, entries: dict[str, Any], key_mapping: list[Any]
) -> tuple[dict[str, Any], bool]:
    """The entries under the model's names, and whether that takes its class's renamings.

    We save the names that a model has in memory, so its own class needs none. Another class may
    have a head more or less, or be the text part of a model that also sees.
    """
    prefix = f"{model.base_model_prefix}."
    keys, modules = model.state_dict().keys(), dict(model.named_modules())

    def fits(key: str) -> bool:
        return key in keys or bool((match := _OWNER.match(key)) and match[1] in modules)

    def place(key: str, rules: list[Any]) -> str:
        for rule in (*key_mapping, *rules):
            key = rule.rename_source_key(key)[0]
        return next(filter(fits, (key, key.removeprefix(prefix), prefix + key)), key)

    plain, renamed = (
        {place(key, rules): entry for key, entry in entries.items()}
        for rules in ([], renamings(get_model_conversion_mapping(model)))
    )
    needs_renaming = sum(map(fits, renamed)) > sum(map(fits, plain))
    return renamed if needs_renaming else plain, needs_renaming


def saved_selection(model: Any, entries: dict[str, Entry]) -> Selection:
    saved = {match[1]: entry for key, entry in entries.items() if (match := _OURS.match(key))}
    selection: Selection = {}
    for name, module in model.named_modules():
        if name in saved and holds_experts(module):
            selection[name] = recipe_for(name, module)
        elif name in saved and (layout := DENSE.get(type(module))):
            # A head of another size meets its tripwire, and `ignore_mismatched_sizes` decides.
            shape = list(layout.matrices("weight", module.weight)[0].shape)
            if shape == saved[name].shape or not is_in_head(model, name):
                selection[name] = layout
    return selection


def tripwires(model: nn.Module) -> dict[str, Tensor]:
    """One number under the name of each float weight that is gone.

    Without numbakern, transformers would only warn of missing weights, and fill them at random.
    A weight of the wrong shape makes it raise.
    """
    values, seen = {}, set()
    for name, module in model.named_modules():
        if isinstance(module, Int8Experts):
            if module.shard:
                raise RuntimeError(
                    "this rank holds only a slice of the experts; save before sharding"
                )
            values[f"{name.removesuffix('.int8')}.down_proj"] = 0
            continue
        for key, weight in module.named_parameters(name, recurse=False, remove_duplicate=False):
            if not isinstance(weight, QuantizedWeight):
                continue
            # Version 1 stores an embedding in float, and version 2 nothing for a tied head.
            if isinstance(module, Dense) if weight.is_writable else weight not in seen:
                values[key] = count_orders(weight)  # so that the loss of one is noticed
            seen.add(weight)
    return {key: torch.tensor([n], dtype=torch.int8, device="cpu") for key, n in values.items()}


def expect(model: Any, keys: Iterable[str]) -> None:
    """Keep tripwires out of the load report, in which they have the checkpoint's prefix."""
    prefix = f"{model.base_model_prefix}."
    names = "|".join(re.escape(key.removeprefix(prefix)) for key in keys)
    _compat.ignore_unexpected(model, f"^(?:{re.escape(prefix)})?(?:{names})$")


def check(model: Any, entries: dict[str, Entry]) -> None:
    """Compare a checkpoint with the model whose int8 modules are waiting for it."""
    expected, is_whole = model.state_dict(), is_saved_class(model)
    optional = {
        *model.all_tied_weights_keys,
        *model.all_tied_weights_keys.values(),
        *_compat.never_saved(model),
    }
    problems = [
        f"{key} in {entries[key].file} has no place in the model"
        for key in sorted(entries.keys() - expected.keys())
        if is_whole and (match := _OURS.match(key)) and f"{match[1]}.weight" not in expected
    ]
    for key, tensor in expected.items():
        entry, wants_codes = entries.get(key), tensor.dtype is torch.int8
        if entry is None:
            if key not in optional and (is_whole or _OWNER.match(key)):
                problems.append(f"{key} is missing")
        elif entry.shape != list(tensor.shape) and is_in_head(model, key) and not _OWNER.match(key):
            continue  # transformers raises, unless it was told to make that head anew
        elif entry.shape != list(tensor.shape) or wants_codes != (entry.dtype == "I8"):
            wanted = f"{tensor.dtype} {list(tensor.shape)}"
            problems.append(f"{key} in {entry.file} is {entry.dtype} {entry.shape}, not {wanted}")
    if problems:
        raise ValueError(
            f"the checkpoint does not match its config: {'; '.join(problems[:3])}"
            f"{f' (and {len(problems) - 3} more)' * (len(problems) > 3)}. "
            "Quantise the float model again"
        )
