"""Giving a model's float modules int8 weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...quantized.tensor import QuantizedWeight
from ...quantized.weights import quantize
from . import _compat, experts, ties
from .experts import Quantised, Recipe
from .linear import make_int8
from .selection import Layout, Selection, tied_head


def weight_names(selection: Selection) -> dict[str, Layout]:
    """The parameters that `selection` replaces by codes, each with its module's layout."""
    return {f"{name}.{key}": layout for name, layout in selection.items() for key in layout.keys}


def quantised(name: str, weight: Tensor, layout: Layout) -> Quantised:
    return [quantize(matrix, name) for matrix in layout.matrices(name.rpartition(".")[2], weight)]


def swap(
    model: Any,
    selection: Selection,
    source: Callable[[str, Tensor, Layout], Quantised],
    activation_dtype: torch.dtype | None,
) -> None:
    """One module at a time, so that each float weight is freed before the next is quantised."""
    head = tied_head(model)
    for name, layout in selection.items():
        module = model.get_submodule(name)
        weights = [
            source(key, model.get_parameter(key), layout) for key in weight_names({name: layout})
        ]
        if isinstance(layout, Recipe):
            experts.install(module, layout, weights, activation_dtype)
            continue
        weight = QuantizedWeight.of_int8(*weights[0][0], module.weight.dtype, activation_dtype)
        weight = weight.replace(is_transposed=layout.is_transposed)
        new = _compat.mark_loaded(nn.Parameter(weight, requires_grad=False))
        old, module.weight = module.weight, new
        make_int8(module)
        if name == head:
            ties.share(model, old, new)
    _compat.save_names_as_they_are(model)
