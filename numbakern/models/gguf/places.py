"""Where a module's weight lies in a file, so that a low-rank term can follow it there and back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...quantized.low_rank import LowRank
from ..cuts import rows_in
from . import merged
from .conversion import Conversion, Piece
from .groups import Fields


class Place(NamedTuple):
    """weight[..., outputs, :] is tensor[..., rows, :][..., columns]"""

    name: str  # of the tensor
    outputs: Tensor
    rows: Tensor
    columns: Tensor | None = None
    by_head: Piece | None = None  # if the tensor has those rows as a stack of matrices

    def in_file(self, term: LowRank, height: int) -> LowRank:
        """For the whole tensor, which has so many rows."""
        if piece := self.by_head:
            b = term.b[:, self.outputs].unflatten(1, (len(piece.rows), -1)).transpose(0, 1)
            a = term.a.expand(len(b), -1, -1)
            return LowRank(b, a) if piece.is_transposed else LowRank(a, b)
        b = term.b.new_zeros(*term.b.shape[:-1], height)
        b[..., self.rows] = term.b[..., self.outputs]
        return LowRank(term.a if self.columns is None else term.a[..., self.columns.argsort()], b)

    def in_module(self, term: LowRank, height: int) -> LowRank:
        """The way back, for the whole module, which has so many outputs. Not for one by head."""
        b = term.b.new_zeros(*term.b.shape[:-1], height)
        b[..., self.outputs] = term.b[..., self.rows]
        return LowRank(term.a if self.columns is None else term.a[..., self.columns], b)


def summed(terms: list[LowRank]) -> LowRank:
    """Those that share their first factor need no more rank than one."""
    if all(torch.equal(term.a, terms[0].a) for term in terms[1:]):
        return LowRank(terms[0].a, sum((term.b for term in terms[1:]), terms[0].b))
    return LowRank(*(torch.cat(factors, -2) for factors in zip(*terms, strict=True)))


def _count(size: int) -> Tensor:
    return torch.arange(size, device="cpu")


def _of_experts(module: str, rows: Tensor, tensors: Mapping[str, Any]) -> list[Place]:
    """`rows` are those of one tensor for both gate and up, which most files have in halves."""
    stem, outputs = f"blk.{module.split('.')[2]}.ffn", _count(len(rows))
    whole = f"{stem}_{module.rpartition('.')[2].removesuffix('_proj')}_exps.weight"
    if module.endswith("down_proj") or whole in tensors:
        return [Place(whole, outputs, rows)]
    halves = zip(("gate", "up"), rows.argsort().chunk(2), strict=True)
    return [Place(f"{stem}_{part}_exps.weight", own, _count(len(own))) for part, own in halves]


class Layout(NamedTuple):
    conversion: Conversion
    settings: Fields

    def places(self, module: str, height: int, tensors: Mapping[str, Any]) -> list[Place]:
        """`tensors` are the file's, each with a `shape`. They tell what it has merged or cut."""

        def place(name: str, outputs: Tensor, rows: Tensor, **more: Any) -> Place:
            holder, part = merged.find(name, len(rows), tensors) or (name, slice(None))
            return Place(holder, outputs, rows + (part.start or 0), **more)

        is_stack = module.endswith((".experts.gate_up_proj", ".experts.down_proj"))
        undo = self.conversion.undo(module if is_stack else f"{module}.weight", self.settings)
        rows = _count(height) if undo.rows is None else undo.rows
        if is_stack:
            return _of_experts(module, rows, tensors)
        name = self.conversion.name_in_file(f"{module}.weight")
        if name in tensors or not undo.pieces:
            return [place(name, _count(height), rows, columns=undo.columns)] if name else []
        return [
            place(
                piece.name_in_file(module),
                outputs := rows_in(piece.rows),
                _count(len(outputs)),
                by_head=piece if piece.is_stack else None,
            )
            for piece in undo.pieces
        ]
