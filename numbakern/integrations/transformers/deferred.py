"""A checkpoint of ours in `from_pretrained`, which must not allocate the float weights."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...models.safetensors import saved
from ...models.safetensors.files import mapped
from ...moe.experts import Experts
from ...quantized.tensor import QuantizedWeight
from . import _compat, checkpoint
from .experts import Recipe
from .placing import Weight, place
from .selection import Layout, Selection


def under_own_names(
    model: Any, weights: Mapping[str, Weight], key_mapping: list[Any]
) -> dict[str, Weight]:
    """Another class than the saved one may name them otherwise, and have no use for some."""
    by_parameter = {
        f"{name}.down_proj" if isinstance(weight, Experts) else name: weight
        for name, weight in weights.items()
    }
    known, is_whole = model.state_dict().keys(), checkpoint.is_saved_class(model)
    return {
        name.removesuffix(".down_proj") if isinstance(weight, Experts) else name: weight
        for name, weight in checkpoint.as_in_model(model, by_parameter, key_mapping)[0].items()
        if name in known or is_whole
    }


class Deferred:
    """Hides the parameters that quantised weights will replace, so that nothing allocates them.

    `names` are those of the weights, or of their module for experts.
    """

    is_writable = False

    def __init__(self, model: Any, names: Iterable[str], floats: Iterable[str] = ()) -> None:
        names = set(names)
        tied = {k for k, v in model.all_tied_weights_keys.items() if {k, v} & names}
        for name in tied.intersection(floats):  # a head that was trained apart from its embedding
            _compat.untie(model, name)
        tied.difference_update(floats)
        self.hidden: dict[str, nn.Parameter] = {
            name: parameter
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if name in tied or {name, name.rpartition(".")[0]} & names
        }
        self.ties = [tie for name in tied for tie in _compat.untie(model, name)]
        for name, parameter in self.hidden.items():
            owner, _, key = name.rpartition(".")
            delattr(module := model.get_submodule(owner), key)
            setattr(module, key, torch.empty_like(parameter))  # on meta, for the initialiser
        checkpoint.expect(model, self.hidden)

    def take(self, model: Any) -> Mapping[str, Weight]:
        raise NotImplementedError

    def finish(self, model: Any, activation_dtype: torch.dtype | None) -> None:
        weights = self.take(model)
        for name, parameter in self.hidden.items():
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, parameter)
        _compat.retie(model, self.ties)
        place(model, weights, activation_dtype, self.is_writable)


def _places(module: Any, layout: Layout) -> dict[str, Tensor]:
    """Its tensors in version 1, on the meta device."""
    places = {}
    for key in layout.keys:
        numbers = ("2" if key == "down_proj" else "13") if isinstance(layout, Recipe) else [""]
        for n, like in zip(numbers, layout.matrices(key, getattr(module, key)), strict=False):
            places[f"w{n}" if n else "codes"] = like.new_empty(like.shape, dtype=torch.int8)
            for name in ("scales", "bias") if n and module.has_bias else ("scales",):
                places[name + n] = like.new_empty(like.shape[:-1], dtype=torch.float32)
    return places


class Version1(Deferred):
    """transformers loads the codes and scales into buffers, from files or from a state dict."""

    is_writable = True

    def __init__(self, model: Any, selection: Selection) -> None:
        self.keys: dict[str, list[str]] = {}  # of the buffers, by their module
        names = []
        for name, layout in selection.items():
            places = _places(module := model.get_submodule(name), layout)
            names.append(name if isinstance(layout, Recipe) else f"{name}.weight")
            if isinstance(layout, Recipe):
                module.add_module("int8", module := nn.Module())
                name = f"{name}.int8"
            for key, tensor in places.items():
                module.register_buffer(key, tensor)
            self.keys[name] = list(places)
        super().__init__(model, names)

    def take(self, model: Any) -> Mapping[str, Weight]:
        tensors = {}
        for name, keys in self.keys.items():
            for key in keys:
                tensors[f"{name}.{key}"] = getattr(module := model.get_submodule(name), key)
                delattr(module, key)
        return saved.gathered(tensors)


class Version2(Deferred):
    """Its quantised weights are read in place, and transformers never sees them."""

    def __init__(self, model: Any, folder: Path, key_mapping: list[Any]) -> None:
        found = under_own_names(model, saved.gathered(mapped(folder)), key_mapping)
        self.weights = {k: v for k, v in found.items() if isinstance(v, Experts | QuantizedWeight)}
        super().__init__(model, self.weights, found.keys() - self.weights.keys())
        _compat.ignore_unexpected(model, saved.PART.pattern + "$")
        _compat.ignore_unexpected(model, saved.OF_EXPERTS.pattern + "$")

    def take(self, model: Any) -> Mapping[str, Weight]:
        return self.weights
