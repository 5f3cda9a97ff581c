"""Which modules of a model are quantised."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...models.options import matches
from . import _compat
from .config import Int8Config
from .experts import Recipe, UnsupportedExpertsError, holds_experts, recognise
from .ties import holders


@dataclass(frozen=True)
class Dense:
    """What a `Recipe` is to experts, for a linear layer."""

    is_transposed: bool
    keys = ("weight",)

    def matrices(self, name: str, weight: Tensor) -> list[Tensor]:
        return [weight.T if self.is_transposed else weight]


DENSE = {nn.Linear: Dense(False), Conv1D: Dense(True)}  # by exact class
Layout = Recipe | Dense
Selection = dict[str, Layout]  # by module name

# A router's rounding changes which experts run, and it is too small to be worth any.
_ROUTER_NAME = re.compile(r"(^|\.)(\w*router|gate|\w+_expert_gate)(\.|$)")
_ROUTER_CLASS = re.compile(r"(Router|Gate|Gating)$")


def _needs_float_parameter(layer: Any) -> bool:
    """PEFT adds to one in each call, unless it is a weight of experts."""
    if not hasattr(layer, "parameter_name"):
        return False
    return not holds_experts(layer.get_base_layer()) or layer.get_param().dim() != 3


def _adapted(modules: dict[str, nn.Module]) -> list[str]:
    """Prefixes of what must stay in float for PEFT's adapters to work and train."""
    prefixes = []
    for name, module in modules.items():
        if not hasattr(module, "adapter_layer_names"):
            continue
        children = dict(module.named_children()).keys()
        if _needs_float_parameter(module):
            prefixes.append(f"{name}.")
        else:
            prefixes += [f"{name}.{key}." for key in children - {"base_layer", "original_module"}]
    return prefixes


def tied_head(model: Any) -> str | None:
    """The name of the output head, if it shares its weight with the embedding."""
    head = model.get_output_embeddings()
    name = next((name for name, module in model.named_modules() if module is head), None)
    tied = getattr(model, "all_tied_weights_keys", {})
    return name if f"{name}.weight" in tied and f"{name}.weight" not in tied.values() else None


def _sharing_the_head(model: Any, head: str) -> list[str]:
    """The names of its weight. The table has them before loading, but lacks PEFT's prefixes."""
    table, weight = model.all_tied_weights_keys, model.get_submodule(head).weight
    source = table[f"{head}.weight"]
    return [source, *(key for key in table if table[key] == source), *holders(model, weight)]


def recipe_for(name: str, module: nn.Module) -> Recipe:
    try:
        return recognise(module)
    except UnsupportedExpertsError as reason:
        skip = re.sub(r"\.\d+(?=\.|$)", ".*", name)
        raise ValueError(
            f"cannot quantise {name}, a {type(module).__name__}: {reason}. To leave it in float, "
            f"give Int8Config or numbakern.load modules_to_not_convert=[{skip!r}]"
        ) from None


def select(model: Any, config: Int8Config) -> Selection:
    """Raises ValueError for experts that we cannot compute, and if there is nothing to quantise."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in config.modules_to_not_convert:
        if not any(matches(pattern, name) for name in modules):
            warnings.warn(
                f"modules_to_not_convert has {pattern!r}, which matches no module", stacklevel=2
            )
    # transformers looks for these anywhere in a parameter's name.
    wide = [re.compile(pattern.replace("*", ".*")) for pattern in _compat.kept_in_float32(model)]
    uses = Counter(id(param) for _, param in model.named_parameters(remove_duplicate=False))
    ties = getattr(model, "all_tied_weights_keys", {})
    tied, head = {*ties, *ties.values()}, tied_head(model)
    adapted = tuple(_adapted(modules))

    def stays_float(key: str) -> bool:
        owner = key.rpartition(".")[0]
        return (
            any(matches(pattern, owner) for pattern in config.modules_to_not_convert)
            or key.startswith(adapted)
            or any(pattern.search(key) for pattern in wide)
            or getattr(modules.get(owner), "max_norm", None) is not None  # which writes to it
        )

    selection: Selection = {}
    for name, module in modules.items():
        weights = {
            f"{name}.{key}": p for key, p in module.named_parameters(recurse=False) if p.dim() > 1
        }
        if name == head:
            is_kept = any(map(stays_float, _sharing_the_head(model, name)))
        else:
            is_kept = any(
                k in tied or uses[id(p)] > 1 or stays_float(k) for k, p in weights.items()
            )
        if is_kept or (not weights and stays_float(f"{name}.")):
            continue
        if holds_experts(module):
            selection[name] = recipe_for(name, module)
        elif config.linears and type(module) in DENSE and any(map(Tensor.numel, weights.values())):
            parent = type(modules[name.removesuffix(".base_layer").rpartition(".")[0]]).__name__
            if not _ROUTER_NAME.search(name) and not _ROUTER_CLASS.search(parent):
                selection[name] = DENSE[type(module)]
    if not selection:
        raise ValueError(
            f"nothing in this {type(model).__name__} can be quantised: it has no fused experts"
            + (" and no plain nn.Linear layers" if config.linears else ", and linears is False")
            + " outside modules_to_not_convert"
        )
    return selection
