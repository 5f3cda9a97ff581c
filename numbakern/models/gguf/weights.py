"""A file's tensors under transformers' names, with the converter's changes undone."""

import warnings
from collections import Counter
from collections.abc import Sequence

import gguf
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from ...moe.experts import Experts
from ...quantized.formats import WEIGHT_FORMATS
from ...quantized.tensor import QuantizedWeight
from ...quantized.weights import QUANTISE_ELEMENTS
from ..cuts import rows_in
from ..tensors import Shape, Stacks, Tensors, some
from . import merged
from .container import Container, Stored, decode
from .conversion import Conversion, Piece
from .errors import damaged, unsupported
from .groups import Fields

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


def _joined(pieces: dict[Piece, Stored], order: Tensor) -> Stored:
    """A copy, for a module that takes one matrix. If they cannot keep their type, it is finer."""
    first, *_ = parts = [*pieces.values()]
    if len({part.type for part in parts}) == 1 and not any(p.is_stack for p in pieces):
        data = torch.cat([part.data for part in parts])[order]
        return Stored(first.type, (len(data), first.shape[1]), data)
    matrices = (s.decoded().mT if p.is_transposed else s.decoded() for p, s in pieces.items())
    values = torch.cat([matrix.flatten(end_dim=-2) for matrix in matrices])[order]
    is_float = any(GGML_QUANT_SIZES[GGMLQuantizationType[part.type]][0] == 1 for part in parts)
    kind = "F32" if is_float else "F16" if any(p.is_stack for p in pieces) else "Q8_0"
    data = torch.from_numpy(gguf.quantize(values.numpy(), GGMLQuantizationType[kind]))
    return Stored(kind, tuple(values.shape), data.view(torch.uint8))


class FileTensors(Tensors):
    """Matrices are views of a read-only map, so the file must not change while they are alive."""

    def __init__(
        self, file: Container, conversion: Conversion, settings: Fields, unused: Sequence[str] = ()
    ) -> None:
        self._file, self._conversion, self._settings = file, conversion, settings
        idle = {
            *conversion.rotary_tensors,
            *(conversion.name_in_file(f"{n}weight") for n in unused),
        }
        self._left = {name: stored for name, stored in file.tensors.items() if name not in idle}
        self._rows_taken: Counter[str] = Counter()  # of merged tensors
        self._converted: dict[str, int] = {}  # bytes, by the type that they had

    def _take(self, name: str, shape: Shape) -> Stored:
        if not (found := merged.find(name, shape[0], self._left)):
            raise damaged(self._file.path, f"the model needs {name}, which is missing")
        stored = self._left[holder := found[0]]
        if holder != name:
            data, (rows, *rest) = stored.data.view(stored.shape[0], -1)[found[1]], stored.shape
            stored = Stored(stored.type, (len(data), *rest), data)
            self._rows_taken[holder] += len(data)
        if holder == name or self._rows_taken[holder] == rows:
            del self._left[holder]
        # Writers drop dimensions of one.
        if [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]:
            cause = f"{name} is {list(stored.shape)}, but its settings call for {list(shape)}"
            raise damaged(self._file.path, cause)
        return stored

    def _blocks(self, name: str, shape: Shape) -> Stored:
        stored = self._take(name, shape)
        return Stored(stored.type, shape, stored.data.view(*shape[:-1], -1))

    def _floats(self, name: str, shape: Shape) -> Tensor:
        return self._take(name, shape).decoded().view(shape)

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
        if pieces := self._pieces(name, shape):
            order = rows_in(sum((piece.rows for piece in pieces), ())).argsort()
            return self._weight([_joined(pieces, order)])
        stored, undo = (
            self._blocks(self._name(name), shape),
            self._conversion.undo(name, self._settings),
        )
        return self._weight([stored], row_order=undo.rows, column_order=undo.columns)

    def _pieces(self, name: str, shape: Shape) -> dict[Piece, Stored]:
        pieces = () if self.has(name) else self._conversion.undo(name, self._settings).pieces
        return {p: self._blocks(p.name_in_file(name), p.shape(shape[1])) for p in pieces}

    def pieces(self, name: str, shape: Shape) -> list[Tensor]:
        return [self._weight([stored]) for stored in self._pieces(name, shape).values()]

    def integers(self, name: str, shape: Shape) -> Tensor:
        keys = self._file.metadata.under(self._conversion.architecture)
        values = keys.array(key := self._conversion.constants[name.split(".")[-1]], int, *shape)
        if not all(0 <= value < 2**63 for value in values):
            raise keys.invalid(key, "numbers of 63 bits")
        return torch.tensor(values, device="cpu")

    def floats(self, name: str, shape: Shape) -> Tensor:
        values = self._floats(source := self._name(name), shape)
        rows, _, change, _ = self._conversion.undo(name, self._settings)
        values = values if rows is None else values[rows]
        values = change.back(values) if change else values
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
