"""One weight's codes and scales, as each publisher names and shapes them.

For a weight NAME of shape [N, K]:

    method              codes                        scales
    mxfp4               NAME_blocks [N, K / 32, 16]  NAME_scales [N, K / 32]
    fp8                 NAME [N, K]                  NAME_scale_inv, which multiplies all the same
    compressed-tensors  NAME [N, K]                  NAME_scale
                        NAME_packed [N, K * B / 32]  NAME_scale, for codes of B bits
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...quantized.formats import FLOAT_FORMATS, INT8, WEIGHT_FORMATS, WeightFormat
from ...quantized.formats.mxfp4 import MXFP4_APART
from ...quantized.formats.w4a16 import W4A16
from ...quantized.stored import Stored, check_stored
from ...quantized.tensor import QuantizedWeight
from ..tensors import Shape
from .schemes import REMEDY, Scheme


@dataclass
class Source:
    """The tensors that have found no place in the model yet."""

    tensors: dict[str, Tensor]
    scheme: Scheme

    def take(self, name: str, shape: Shape | None = None) -> Tensor:
        if name not in self.tensors:
            raise ValueError(f"{name} is missing")
        tensor = self.tensors.pop(name)
        if shape is not None and tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have {list(shape)}")
        return tensor

    def floats(self, name: str, shape: Shape) -> Tensor:
        if (tensor := self.take(name, shape)).dtype not in (*FLOAT_FORMATS, torch.float64):
            raise ValueError(f"{name} is {tensor.dtype}, but must be a float of 16 bits or more")
        return tensor

    def has(self, name: str) -> bool:
        return name in self.tensors or self.is_quantised(name)

    def is_quantised(self, name: str) -> bool:
        endings = ("_packed", "_blocks", "_scale", "_scale_inv")
        return any(name + ending in self.tensors for ending in endings)

    def matrix(self, name: str, shape: Shape) -> Stored:
        """A weight [N, K], or a stack [E, N, K] that is stored as one."""
        if f"{name}_g_idx" in self.tensors:
            raise ValueError(f"{name}_g_idx means activation reordering; {REMEDY}")
        if f"{name}_zero_point" in self.tensors and self.take(f"{name}_zero_point").float().any():
            raise ValueError(f"{name}_zero_point holds asymmetric zero points; {REMEDY}")
        if not self.is_quantised(name):
            codes = self.floats(name, shape)
            codes = codes if codes.dtype in FLOAT_FORMATS else codes.float()
            stored = Stored(FLOAT_FORMATS[codes.dtype], (codes,))
        elif f"{name}_blocks" in self.tensors and MXFP4_APART.name in self.scheme.formats:
            codes = self.take(f"{name}_blocks", (*shape[:-1], shape[-1] // 32, 16))
            stored = Stored(MXFP4_APART, (codes.flatten(-2),), (self.take(f"{name}_scales"),))
        else:
            stored = self._scaled(name, shape)
        check_stored((name, f"the scale of {name}", ""), stored, shape)
        return stored

    def _packed(self, name: str, shape: Shape) -> Tensor:
        if f"{name}_shape" in self.tensors:
            said = self.take(f"{name}_shape", (len(shape),)).tolist()
            if said != list(shape):
                raise ValueError(f"{name}_shape is {said}, but must be {list(shape)}")
        *rows, channels = shape
        words = {bits: -(-channels * bits // 32) for bits in sorted(self.scheme.packed_bits or [4])}
        found = self.tensors[f"{name}_packed"].shape
        bits, *others = [bits for bits in words if found == (*rows, words[bits])] or [min(words)]
        if others:
            raise ValueError(f"{name}_packed may have {bits} or {others[0]} bits a code; {REMEDY}")
        codes = self.take(f"{name}_packed", (*rows, words[bits]))
        if codes.dtype is not torch.int32:
            raise ValueError(f"{name}_packed is {codes.dtype}, but must be torch.int32")
        data = codes.view(torch.uint8)
        return data if bits == 4 else _widened(data, bits)[..., :channels].contiguous()

    def _scaled(self, name: str, shape: Shape) -> Stored:
        is_packed = f"{name}_packed" in self.tensors
        codes = self._packed(name, shape) if is_packed else self.take(name, shape)
        key = f"{name}_scale_inv" if f"{name}_scale_inv" in self.tensors else f"{name}_scale"
        scales = self.take(key)
        if scales.dtype is torch.float8_e8m0fnu:
            scales = scales.float()
        for format in (WEIGHT_FORMATS[known] for known in sorted(self.scheme.formats)):
            is_alike = format.dtype is codes.dtype and (is_packed or format not in W4A16)
            if is_alike and (fitted := _fitted(scales, format, shape)) is not None:
                return Stored(format, (codes,), (fitted,))
        raise ValueError(
            f"{name} is {codes.dtype} {list(shape)} with scales {list(scales.shape)}, which is "
            f"none of the formats in config.json, {sorted(self.scheme.formats)}"
        )

    def weight(self, stored: Stored) -> QuantizedWeight:
        format, codes, scales, _ = stored
        activation_dtype = self.scheme.int8_activations if format is INT8 else None
        given = [part for part in scales if part is not None] or None
        return QuantizedWeight(format.name, codes, given, activation_dtype=activation_dtype)


def _widened(data: Tensor, bits: int) -> Tensor:
    """An int8 copy of codes that lie end to end, lowest bits first, each plus 2 ** (bits - 1).

    Even codes of eight bits need it, since the kernels read those as signed.
    """
    count = 8 // math.gcd(bits, 8)  # the fewest codes that fill whole bytes
    size = count * bits // 8
    runs = functional.pad(data, (0, -data.shape[-1] % size)).unflatten(-1, (-1, size))
    codes = runs.new_empty(*runs.shape[:-1], count)
    for i in range(count):
        byte, shift = divmod(i * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << 8 - shift
        codes[..., i] = (code & (1 << bits) - 1) - (1 << bits - 1)
    return codes.flatten(-2).view(torch.int8)


def _fitted(scales: Tensor, format: WeightFormat, shape: Shape) -> Tensor | None:
    """`scales` in the shape that `format` wants, if they suit it."""
    *experts, rows, channels = shape
    own = format.scales_shape(rows, channels)
    if scales.shape == (wanted := (*experts, *own)):
        return scales
    if len(own) == 1 and scales.shape == (*wanted, 1):
        return scales[..., 0]
    if len(own) == 1 and scales.shape in [(*experts, *ones) for ones in ((), (1,), (1, 1))]:
        return scales.reshape(*experts, 1).repeat_interleave(rows, -1)
    return None


def _as_one(parts: Sequence[Tensor]) -> Tensor | None:
    """A view of them all, if they lie at a regular stride in one file."""
    first, starts = parts[0], [int(part.storage_offset()) for part in parts]
    step = starts[1] - starts[0] if len(parts) > 1 else first.numel()
    kinds = {(part.untyped_storage().data_ptr(), part.dtype) for part in parts}
    if len(kinds) > 1 or step <= 0 or starts != [*range(starts[0], starts[-1] + 1, step)]:
        return None
    return first.as_strided((len(parts), *first.shape), (step, *first.stride()))


def stacked(name: str, experts: Sequence[Stored]) -> Stored:
    """One tensor is quicker to check in each call than many, so it is used where it can be."""
    if len(formats := {expert.format for expert in experts}) > 1:
        raise ValueError(f"{name} mixes the formats {sorted(map(str, formats))}; {REMEDY}")
    format = formats.pop()
    codes = tuple(expert.codes[0] for expert in experts)
    scales = tuple(expert.scales[0] for expert in experts)
    given = [part for part in scales if part is not None]
    all_codes, all_scales = _as_one(codes), _as_one(given) if given else None
    if all_codes is None or (given and all_scales is None):
        return Stored(format, codes, scales)
    return Stored(format, (all_codes,), (all_scales,))
