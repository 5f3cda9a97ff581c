"""The weights of a module of experts, which files hold fused or expert by expert."""

from typing import Any

import torch
from torch import Tensor

from ...moe.experts import Experts
from ...quantized.formats import FLOAT_FORMATS
from ...quantized.stored import Stored
from ..transformers.experts import Recipe
from .matrices import Shape, Source, stacked

_Projection = tuple[Tensor, Tensor | None]  # a weight [E, N, K] and its bias


def _apart(source: Source, pattern: str, shape: Shape, has_bias: bool) -> _Projection:
    """`pattern` has a star for the expert's number."""
    names = [pattern.replace("*", str(number)) for number in range(shape[0])]
    matrices = [source.matrix(f"{name}.weight", shape[1:]) for name in names]
    weight = source.weight(stacked(pattern, matrices))
    if not has_bias:
        return weight, None
    return weight, torch.stack([source.floats(f"{n}.bias", shape[1:2]).float() for n in names])


def _fused(
    source: Source, name: str, shape: Shape, module: Any, parts: tuple[slice, ...]
) -> list[_Projection]:
    if module.is_transposed and f"{name}_blocks" not in source.tensors:
        # The kernels need contiguous rows, so only these are copied.
        codes = source.floats(name, (shape[0], shape[2], shape[1])).mT.contiguous()
        codes = codes if codes.dtype in FLOAT_FORMATS else codes.float()
        whole = source.weight(Stored(FLOAT_FORMATS[codes.dtype], (codes,)))
    else:
        whole = source.weight(source.matrix(name, shape))
    if not module.has_bias:
        return [(whole.cut(rows), None) for rows in parts]
    bias = source.floats(f"{name}_bias", shape[:2]).float()
    return [
        (whole.cut(rows), bias[:, rows].clone(memory_format=torch.contiguous_format))
        for rows in parts
    ]


def read_experts(source: Source, name: str, module: Any, recipe: Recipe) -> Experts:
    count, dim, inner = recipe.matrices("down_proj", module.down_proj)[0].shape
    if source.has(f"{name}.down_proj"):
        shape = count, inner * len(recipe.halves), dim
        first = _fused(source, f"{name}.{recipe.first}", shape, module, recipe.halves)
        [second] = _fused(source, f"{name}.down_proj", (count, dim, inner), module, (slice(None),))
    else:
        is_numbered = source.has(f"{name}.0.w2.weight")
        gate, down, up = (
            ("w1", "w2", "w3") if is_numbered else ("gate_proj", "down_proj", "up_proj")
        )
        first = [
            _apart(source, f"{name}.*.{key}", (count, inner, dim), module.has_bias)
            for key in ((gate, up) if module.has_gate else (up,))
        ]
        second = _apart(source, f"{name}.*.{down}", (count, dim, inner), module.has_bias)
    (w1, bias1), (w2, bias2) = first[0], second
    w3, bias3 = first[1] if module.has_gate else (None, None)
    return Experts(w1, w2, w3, None, None, None, bias1=bias1, bias2=bias2, bias3=bias3)
