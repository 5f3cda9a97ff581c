"""Swapping a model's float modules for int8 ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...quantized.weights import quantize
from . import experts
from .experts import Quantised, Recipe
from .linear import Int8Linear
from .selection import Selection, tied_head


def weight_names(selection: Selection) -> dict[str, Recipe | None]:
    """The parameters that `selection` replaces by codes, each with its module's recipe."""
    return {
        f"{name}.{key}": recipe
        for name, recipe in selection.items()
        for key in ((recipe.first, "down_proj") if recipe else ("weight",))
    }


def _matrices(name: str, weight: Tensor, recipe: Recipe | None) -> list[Tensor]:
    return recipe.matrices(name.rpartition(".")[2], weight) if recipe else [weight]


def quantised(name: str, weight: Tensor, recipe: Recipe | None) -> Quantised:
    return [quantize(matrix, name) for matrix in _matrices(name, weight, recipe)]


def placeholders(name: str, weight: Tensor, recipe: Recipe | None) -> Quantised:
    """What `quantised` would give, without memory, for a checkpoint to fill."""
    shapes = [matrix.shape for matrix in _matrices(name, weight, recipe)]
    with torch.device("meta"):
        return [
            (torch.empty(s, dtype=torch.int8), torch.empty(s[:-1], dtype=torch.float32))
            for s in shapes
        ]


def _untie(model: Any, key: str) -> None:
    """The config keeps `tie_word_embeddings`, on which some models' maths depends."""
    for prefix, module in model.named_modules():
        local = key.removeprefix(f"{prefix}.") if prefix else key
        for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
            if isinstance(ties := getattr(module, attribute, None), dict) and local in ties:
                setattr(module, attribute, {k: v for k, v in ties.items() if k != local})


def swap(
    model: Any,
    selection: Selection,
    source: Callable[[str, Tensor, Recipe | None], Quantised],
    activation_dtype: torch.dtype | None,
) -> None:
    """One module at a time, so that each float weight is freed before the next is quantised."""
    head = tied_head(model)
    for name, recipe in selection.items():
        module = model.get_submodule(name)
        weights = {
            key: source(key, model.get_parameter(key), recipe)
            for key in weight_names({name: recipe})
        }
        if recipe:
            experts.install(module, recipe, list(weights.values()), activation_dtype)
        else:
            model.set_submodule(
                name, Int8Linear(module, *weights[f"{name}.weight"][0], activation_dtype)
            )
        if name == head:
            _untie(model, f"{name}.weight")
    # transformers would undo its renaming and merging when saving, which only fits float weights.
    model._weight_conversions = []
