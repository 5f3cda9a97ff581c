"""A GGUF file as a model that runs on its weights where they lie."""

import os
import warnings
from math import prod
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...moe import experts
from ...quantized.formats import WEIGHT_FORMATS
from ...quantized.tensor import QuantizedWeight
from ...quantized.weights import QUANTISE_ELEMENTS
from ..transformers.assembly import assemble
from .checkpoint import read
from .stored import Experts, Matrix, Stack, decode
from .weights import Weight

_FALLBACK = WEIGHT_FORMATS["Q8_0"]  # for the types that have no kernel


def _converted(type_name: str, data: Tensor, channels: int) -> Tensor:
    blocks = data.new_empty(*data.shape[:-1], _FALLBACK.stored(channels))
    step = max(QUANTISE_ELEMENTS // channels, 1)
    parts = (tensor.flatten(end_dim=-2).split(step) for tensor in (data, blocks))
    for source, target in zip(*parts, strict=True):
        values = decode(type_name, source).numpy()
        target.copy_(torch.from_numpy(gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)))
    return blocks


def _quantized(stored: Matrix | Stack, views: tuple[Tensor, ...], **orders: Any) -> QuantizedWeight:
    if format := WEIGHT_FORMATS.get(stored.type):
        return QuantizedWeight(format.name, [view.view(format.dtype) for view in views], **orders)
    parts = [_converted(stored.type, view, stored.shape[-1]) for view in views]
    return QuantizedWeight(_FALLBACK.name, parts, **orders)


def _for_kernels(weight: Weight) -> Tensor | experts.Experts:
    if isinstance(weight, Matrix):
        orders = {"row_order": weight.row_order, "column_order": weight.column_order}
        return _quantized(weight, (weight.data,), **orders)
    if not isinstance(weight, Experts):
        return weight
    gate, up, down = (_quantized(stack, stack.views) for stack in weight[:3])
    biases = weight.gate_bias, weight.down_bias, weight.up_bias
    return experts.Experts(gate, down, up, None, None, None, *biases)


def _warn_of_conversion(path: object, weights: list[Weight]) -> None:
    matrices = [part for w in weights for part in (w[:3] if isinstance(w, Experts) else [w])]
    others = [m for m in matrices if isinstance(m, Matrix | Stack) and m.type not in WEIGHT_FORMATS]
    if others:
        size = sum(_FALLBACK.stored(prod(matrix.shape)) for matrix in others)
        warnings.warn(
            f"{path}: {', '.join(sorted({matrix.type for matrix in others}))} cannot be read in "
            f"place, and is converted to Q8_0, which takes {size / 1e6:,.1f} MB of memory. A file "
            "of another type, such as Q4_K_M, needs none",
            stacklevel=3,
        )


def read_model(
    path: str | os.PathLike[str],
    dtype: torch.dtype = torch.float32,
    activation_dtype: torch.dtype | None = None,
) -> PreTrainedModel:
    """Raises `GGUFError` as `read` does. The file must not change while the model is alive."""
    config, generation_config, stored = read(path)
    _warn_of_conversion(path, list(stored.values()))
    tensors = {name: _for_kernels(weight) for name, weight in stored.items()}
    return assemble(
        config, tensors, generation_config, dtype=dtype, activation_dtype=activation_dtype
    )
