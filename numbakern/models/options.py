"""The options of loading a model, and a checkpoint's tensors as they then are."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..moe.experts import Experts
from ..quantized.low_rank import LowRank
from ..quantized.tensor import QuantizedWeight
from ..quantized.weights import is_int8, quantize
from ..runtime.tensors import FLOAT_DTYPES
from .adapter import Terms
from .checkpoint import Folder, GGUFFile
from .parts import EMBEDDING, HEAD
from .tensors import TABLES, Shape, Stacks, Tensors

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_WIDE = ("e_score_correction_bias", "expert_bias")  # in 16 bits, they would choose other experts


def matches(pattern: str, name: str) -> bool:
    """Whether it names this module or one around it. `*` stands for any one part of a path."""
    parts = re.escape(pattern.removesuffix(".weight")).replace(r"\*", r"[^.]*")
    return bool(re.search(rf"(^|\.){parts}(\.|$)", name))


@dataclass(frozen=True)
class Options:
    dtype: torch.dtype | None = None
    activation_dtype: torch.dtype | None = None
    linears: bool = True
    modules_to_not_convert: tuple[str, ...] = ()
    hub: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        dtype: torch.dtype | str | None = "auto",
        activation_dtype: torch.dtype | None = None,
        linears: bool = True,
        modules_to_not_convert: Iterable[str] | None = None,
        **hub: Any,
    ) -> "Options":
        """From the arguments of `numbakern.load`, before anything is fetched."""
        if unknown := sorted(hub.keys() - HUB_OPTIONS):
            raise TypeError(
                f"there is no option {unknown[0]!r}; a model loads with dtype, activation_dtype, "
                f"linears, modules_to_not_convert, {', '.join(HUB_OPTIONS)}"
            )
        found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
        if dtype not in (None, "auto") and found not in FLOAT_DTYPES:
            raise ValueError(f"dtype is {dtype!r}; use 'auto', float32, bfloat16 or float16")
        if isinstance(modules_to_not_convert, str):
            raise TypeError(f"modules_to_not_convert must be a list: [{modules_to_not_convert!r}]")
        is_int8(activation_dtype)
        return cls(found, activation_dtype, linears, tuple(modules_to_not_convert or ()), hub)

    def check_for_quantised(self, name: object) -> None:
        if not self.linears or self.modules_to_not_convert:
            raise ValueError(
                f"{name} is quantised already, so linears and modules_to_not_convert "
                "(--experts-only and --skip) cannot apply"
            )


class Loaded(Tensors):
    """What `numbakern.load` would make of them: a float model's matrices become int8."""

    def __init__(
        self, checkpoint: GGUFFile | Folder, options: Options, adapter: Terms | None = None
    ) -> None:
        if not checkpoint.is_float:
            options.check_for_quantised(checkpoint.path)
        self.dtype = options.dtype or checkpoint.dtype
        self._checkpoint, self._options, self._adapter = checkpoint, options, adapter
        self._activations = options.activation_dtype or checkpoint.activation_dtype
        self._tensors = checkpoint.tensors()
        self._names: list[str] = []

    def _is_rounded(self, *names: str) -> bool:
        self._names += names
        patterns = self._options.modules_to_not_convert
        return self._checkpoint.is_float and not any(matches(p, n) for p in patterns for n in names)

    def _weight(self, name: str, weight: Any, is_rounded: bool) -> Any:
        if is_rounded:
            weight = _int8(name, weight, self.dtype)
        if not isinstance(weight, QuantizedWeight):
            return weight if weight.dtype in FLOAT_DTYPES else weight.to(self.dtype)
        if self._checkpoint.is_float and not is_rounded:
            return weight.replace(activation_dtype=torch.int16)  # a float layer rounds nothing
        return weight.replace(activation_dtype=self._activations or weight.activation_dtype)

    def has(self, name: str) -> bool:
        return self._tensors.has(name)

    def floats(self, name: str, shape: Shape) -> Tensor:
        self._names.append(name)
        return self._tensors.floats(name, shape).to(
            torch.float32 if name.endswith(_WIDE) else self.dtype
        )

    def integers(self, name: str, shape: Shape) -> Tensor:
        return self._tensors.integers(name, shape)

    def pieces(self, name: str, shape: Shape) -> list[Tensor]:
        return [self._weight(name, piece, False) for piece in self._tensors.pieces(name, shape)]

    def matrix(self, name: str, shape: Shape) -> Tensor:
        ends, is_tied = (
            (EMBEDDING, f"{HEAD}.weight"),
            self._checkpoint.config.get("tie_word_embeddings"),
        )
        if is_tied and name in ends:
            is_rounded = self._is_rounded(*ends)
        else:
            is_rounded = self._is_rounded(name) and not name.endswith((EMBEDDING, *TABLES))
        return self._weight(
            name, self._tensors.matrix(name, shape), is_rounded and self._options.linears
        )

    def experts(self, name: str, stacks: Stacks) -> Experts:
        found, is_rounded = self._tensors.experts(name, stacks), self._is_rounded(name)
        w1, w2, w3 = (self._weight(name, weight, is_rounded) for weight in found[:3])
        return found._replace(w1=w1, w2=w2, w3=w3)

    def term(self, module: str, shape: Shape) -> LowRank | None:
        return self._adapter.term(module, shape) if self._adapter else None

    def finish(self) -> None:
        self._tensors.finish()
        if self._adapter:
            self._adapter.finish()
        for pattern in self._options.modules_to_not_convert:
            if not any(matches(pattern, name) for name in self._names):
                warnings.warn(
                    f"modules_to_not_convert has {pattern!r}, which matches no module", stacklevel=2
                )


def _int8(name: str, weight: QuantizedWeight, dtype: torch.dtype) -> QuantizedWeight:
    """Of a float matrix or stack that lies in a file, as it would be in `dtype`."""
    is_stack, parts = weight.dim() == 3, weight.stored.codes
    matrices = parts[0].unbind() if is_stack and len(parts) == 1 else parts
    codes = torch.empty(len(matrices), *weight.shape[-2:], dtype=torch.int8, device="cpu")
    scales = torch.empty(codes.shape[:2], dtype=torch.float32, device="cpu")
    for number, matrix in enumerate(matrices):
        narrowed = matrix if dtype is torch.float32 else matrix.to(dtype)
        codes[number], scales[number] = quantize(narrowed, name)
    return QuantizedWeight("int8", *((codes, scales) if is_stack else (codes[0], scales[0])))
