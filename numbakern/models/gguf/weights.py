"""A file's tensors under transformers' names, with the converter's changes undone."""

import warnings
from collections.abc import Sequence

import gguf
import torch
from torch import Tensor

from ...moe.experts import Experts
from ...quantized.formats import WEIGHT_FORMATS
from ...quantized.tensor import QuantizedWeight
from ...quantized.weights import QUANTISE_ELEMENTS
from ..tensors import Shape, Stacks, Tensors, some
from .container import Container, Stored, decode
from .conversion import Conversion
from .errors import damaged, unsupported
from .groups import Fields
from .rotary import DIVISORS

_FALLBACK = WEIGHT_FORMATS["Q8_0"]  # for the types that have no kernel


def _converted(stored: Stored) -> Tensor:
    channels = stored.shape[-1]
    blocks = stored.data.new_empty(*stored.shape[:-1], _FALLBACK.stored(channels))
    step = max(QUANTISE_ELEMENTS // channels, 1)
    parts = (tensor.flatten(end_dim=-2).split(step) for tensor in (stored.data, blocks))
    for source, target in zip(*parts, strict=True):
        values = decode(stored.type, source).numpy()
        target.copy_(torch.from_numpy(gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0)))
    return blocks


class FileTensors(Tensors):
    """Matrices are views of a read-only map, so the file must not change while they are alive."""

    def __init__(self, file: Container, conversion: Conversion, settings: Fields) -> None:
        self._file, self._conversion, self._settings = file, conversion, settings
        self._left = {name: stored for name, stored in file.tensors.items() if name != DIVISORS}
        self._converted: dict[str, int] = {}  # bytes, by the type that they had

    def _take(self, name: str, shape: Shape) -> Stored:
        if name not in self._left:
            raise damaged(self._file.path, f"the model needs {name}, which is missing")
        stored = self._left.pop(name)
        # Writers drop dimensions of one.
        if [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]:
            cause = f"{name} is {list(stored.shape)}, but its settings call for {list(shape)}"
            raise damaged(self._file.path, cause)
        return stored

    def _blocks(self, name: str, shape: Shape) -> Stored:
        stored = self._take(name, shape)
        return Stored(stored.type, shape, stored.data.view(*shape[:-1], -1))

    def _floats(self, name: str, shape: Shape) -> Tensor:
        stored = self._take(name, shape)
        return decode(stored.type, stored.data).view(shape)

    def _weight(self, parts: Sequence[Stored], **orders: Tensor | None) -> QuantizedWeight:
        if format := WEIGHT_FORMATS.get(kind := parts[0].type):
            codes = [part.data.view(format.dtype) for part in parts]
        else:
            format, codes = _FALLBACK, [*map(_converted, parts)]
            self._converted[kind] = self._converted.get(kind, 0) + sum(c.nbytes for c in codes)
        return QuantizedWeight(format.name, codes, **orders)

    def _name(self, parameter: str) -> str:
        if (name := self._conversion.name_in_file(parameter)) is None:
            cause = f"this transformers gives the model a {parameter}, which GGUF has no name for"
            raise unsupported(self._file.path, cause, "Upgrade transformers and numbakern")
        return name

    def has(self, name: str) -> bool:
        return self._conversion.name_in_file(name) in self._left

    def matrix(self, name: str, shape: Shape) -> Tensor:
        stored, undo = self._blocks(self._name(name), shape), self._conversion.undo
        rows, columns, _ = undo(name, self._settings)
        return self._weight([stored], row_order=rows, column_order=columns)

    def floats(self, name: str, shape: Shape) -> Tensor:
        values = self._floats(source := self._name(name), shape)
        rows, _, change = self._conversion.undo(name, self._settings)
        values = values if rows is None else values[rows]
        values = change(values) if change else values
        if not torch.isfinite(values).all():
            raise damaged(self._file.path, f"{source} gives {name} values that are not finite")
        return values

    def _stack(self, stem: str, shape: Shape) -> QuantizedWeight:
        if f"{stem}.0.weight" not in self._left:
            return self._weight([self._blocks(f"{stem}_exps.weight", shape)])
        apart = [self._blocks(f"{stem}.{e}.weight", shape[1:]) for e in range(shape[0])]
        if len(types := {stored.type for stored in apart}) > 1:
            cause = f"the experts in {stem} mix {' and '.join(sorted(types))}"
            raise unsupported(self._file.path, cause, "Convert it again, with a current llama.cpp")
        return self._weight(apart)

    def experts(self, name: str, stacks: Stacks) -> Experts:
        stem, (count, inner, dim) = f"blk.{name.split('.')[2]}.ffn", stacks[:3]
        if (fused := f"{stem}_gate_up_exps.weight") in self._left:
            both = self._weight([self._blocks(fused, (count, 2 * inner, dim))])
            gate, up = both.cut(slice(inner)), both.cut(slice(inner, None))
        else:
            gate, up = (self._stack(f"{stem}_{n}", (count, inner, dim)) for n in ("gate", "up"))
        weights = {"gate": gate, "down": self._stack(f"{stem}_down", (count, dim, inner)), "up": up}
        biases = [
            self._floats(f"{stem}_{part}_exps.bias", weight.shape[:2])
            for part, weight in weights.items()
            if stacks.has_bias
        ]
        return Experts(gate, weights["down"], up, None, None, None, *biases)

    def finish(self) -> None:
        path, keys = self._file.path, self._file.metadata.under(self._conversion.architecture)
        blocks = range(self._settings["num_hidden_layers"], keys.count("block_count"))
        drafting = tuple(f"blk.{block}." for block in blocks)
        if unused := [name for name in self._left if not name.startswith(drafting)]:
            raise unsupported(path, f"the model has no place for {some(unused)}")
        if self._left:
            warnings.warn(
                f"{path}: {', '.join(f'{block}*' for block in drafting)} only drafts tokens ahead "
                "(nextn_predict_layers), and is left out. The model's outputs do not depend on it",
                stacklevel=2,
            )
        if self._converted:
            warnings.warn(
                f"{path}: {', '.join(sorted(self._converted))} cannot be read in place, and is "
                f"converted to Q8_0, which takes {sum(self._converted.values()) / 1e6:,.1f} MB of "
                "memory. A file of another type, such as Q4_K_M, needs none",
                stacklevel=2,
            )
