"""Swapping a model's float modules for int8 ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...quantized.weights import quantize
from .._compat import move_hooks
from . import _compat, experts
from .experts import Quantised, Recipe
from .linear import Int8Conv1D, Int8Linear
from .selection import Layout, Selection, tied_head


def weight_names(selection: Selection) -> dict[str, Layout]:
    """The parameters that `selection` replaces by codes, each with its module's layout."""
    return {f"{name}.{key}": layout for name, layout in selection.items() for key in layout.keys}


def quantised(name: str, weight: Tensor, layout: Layout) -> Quantised:
    return [quantize(matrix, name) for matrix in layout.matrices(name.rpartition(".")[2], weight)]


def placeholders(name: str, weight: Tensor, layout: Layout) -> Quantised:
    """What `quantised` would give, without memory, for a checkpoint to fill."""
    shapes = [matrix.shape for matrix in layout.matrices(name.rpartition(".")[2], weight)]
    with torch.device("meta"):
        return [
            (torch.empty(s, dtype=torch.int8), torch.empty(s[:-1], dtype=torch.float32))
            for s in shapes
        ]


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
        kind = Int8Conv1D if layout.is_transposed else Int8Linear
        model.set_submodule(name, layer := kind(module, *weights[0][0], activation_dtype))
        move_hooks(module, layer)
        if name == head:
            # The config keeps `tie_word_embeddings`, on which some models' maths depends.
            layer.ties = _compat.untie(model, f"{name}.weight")
    _compat.save_names_as_they_are(model)
