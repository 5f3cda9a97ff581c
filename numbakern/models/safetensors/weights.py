"""A folder's tensors as weights. It holds experts fused, or one by one."""

from itertools import count, takewhile

import torch
from torch import Tensor

from ...moe.experts import Experts
from ...quantized.formats import FLOAT_FORMATS
from ...quantized.stored import Stored
from ..tensors import Shape, Stacks, Tensors, some
from .matrices import Source, stacked

_Projection = tuple[Tensor, Tensor | None]  # a weight [E, N, K] and its bias


class FolderTensors(Tensors):
    """Matrices are views of read-only maps, so the files must not change while they are alive."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def has(self, name: str) -> bool:
        return self.source.has(name)

    def _shards(self, stem: str, shape: Shape) -> Tensor:
        """A table that is too large for one file. Shards of one size stay apart, as a stack."""
        names = takewhile(self.has, (f"{stem}.shard_{number}.weight" for number in count()))
        sizes = {name: len(self.source.tensors.get(name, ())) for name in names}
        if sum(sizes.values()) != shape[0]:
            raise ValueError(f"the shards of {stem} must have {shape[0]} rows in all")
        parts = [self.source.matrix(name, (rows, shape[1])) for name, rows in sizes.items()]
        if len(set(sizes.values())) == 1:
            return self.source.weight(stacked(stem, parts))
        return torch.cat([self.source.weight(part).dequantize() for part in parts])

    def integers(self, name: str, shape: Shape) -> Tensor:
        return self.source.take(name, shape).to(torch.int64, copy=True)

    def matrix(self, name: str, shape: Shape) -> Tensor:
        if self.has(f"{(stem := name.removesuffix('.weight'))}.shard_0.weight"):
            return self._shards(stem, shape)
        return self.source.weight(self.source.matrix(name, shape))

    def floats(self, name: str, shape: Shape) -> Tensor:
        if len(shape) == 2 and self.source.is_quantised(name):
            return self.source.weight(self.source.matrix(name, shape)).dequantize()
        return self.source.floats(name, shape).clone()

    def _apart(self, pattern: str, shape: Shape, has_bias: bool) -> _Projection:
        """`pattern` has a star for the expert's number."""
        source, names = self.source, (pattern.replace("*", str(n)) for n in range(shape[0]))
        found = {name: source.matrix(f"{name}.weight", shape[1:]) for name in names}
        weight = source.weight(stacked(pattern, [*found.values()]))
        if not has_bias:
            return weight, None
        return weight, torch.stack([source.floats(f"{n}.bias", shape[1:2]).float() for n in found])

    def _fused(
        self, name: str, shape: Shape, stacks: Stacks, parts: tuple[slice, ...]
    ) -> list[_Projection]:
        source = self.source
        if stacks.is_transposed and f"{name}_blocks" not in source.tensors:
            # The kernels need contiguous rows, so only these are copied.
            codes = source.floats(name, (shape[0], shape[2], shape[1])).mT.contiguous()
            codes = codes if codes.dtype in FLOAT_FORMATS else codes.float()
            whole = source.weight(Stored(FLOAT_FORMATS[codes.dtype], (codes,)))
        else:
            whole = source.weight(source.matrix(name, shape))
        if not stacks.has_bias:
            return [(whole.cut(rows), None) for rows in parts]
        bias = source.floats(f"{name}_bias", shape[:2]).float()
        return [
            (whole.cut(rows), bias[:, rows].clone(memory_format=torch.contiguous_format))
            for rows in parts
        ]

    def experts(self, name: str, stacks: Stacks) -> Experts:
        (experts, inner, dim), halves = stacks[:3], stacks.halves
        if self.has(f"{name}.down_proj"):
            key = "gate_up_proj" if stacks.is_gated else "up_proj"
            first = self._fused(
                f"{name}.{key}", (experts, inner * len(halves), dim), stacks, halves
            )
            [last] = self._fused(f"{name}.down_proj", (experts, dim, inner), stacks, (slice(None),))
        else:
            is_numbered = self.has(f"{name}.0.w2.weight")
            gate, down, up = (
                ("w1", "w2", "w3") if is_numbered else ("gate_proj", "down_proj", "up_proj")
            )
            first = [
                self._apart(f"{name}.*.{key}", (experts, inner, dim), stacks.has_bias)
                for key in ((gate, up) if stacks.is_gated else (up,))
            ]
            last = self._apart(f"{name}.*.{down}", (experts, dim, inner), stacks.has_bias)
        (w1, bias1), (w2, bias2) = first[0], last
        w3, bias3 = first[1] if stacks.is_gated else (None, None)
        return Experts(w1, w2, w3, None, None, None, bias1=bias1, bias2=bias2, bias3=bias3)

    def finish(self) -> None:
        if left := sorted(self.source.tensors):
            raise ValueError(f"{some(left)} has no place in the model")
