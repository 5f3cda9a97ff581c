"""A folder's tensors as a file's: under its names, and with the converter's changes made."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..models.cuts import rows_in
from ..models.gguf.conversion import Piece, Undo
from ..models.gguf.places import Layout
from ..moe.experts import Experts
from ..quantized.formats import FLOAT_FORMATS
from ..quantized.tensor import QuantizedWeight
from .contents import FileTensor
from .inventory import Inventory
from .types import TYPES, finer_than, fitting, is_type

Named = Iterator[tuple[str, FileTensor]]


def _format(weight: Tensor) -> str:
    is_plain = not isinstance(weight, QuantizedWeight)
    return FLOAT_FORMATS[weight.dtype].name if is_plain else weight.stored.format.name  # type: ignore[attr-defined]


def _type(weight: Tensor, asked: str | None, channels: int) -> str:
    """That to which its values are rounded. By default it holds them, or nearly."""
    own = _format(weight).removesuffix("_apart")
    usual = own if own in (*TYPES, "MXFP4") else finer_than(own) if is_type(own) else "Q8_0"
    return fitting(asked or usual, channels)


def _rows(weight: Tensor, ids: Tensor) -> Tensor:
    """Of a matrix, or of a table that lies in shards of one size."""
    if weight.dim() == 2:
        return weight[ids].float()
    shards, rows = ids // weight.shape[1], ids % weight.shape[1]
    return torch.cat([weight[n][rows[shards == n]].float() for n in shards.unique().tolist()])


def _blocks(weight: Tensor, rows: Tensor | None, undo: Undo) -> Callable[[], Tensor] | None:
    """The bytes of one that came from a GGUF file, and so keeps them."""
    if not isinstance(weight, QuantizedWeight) or not is_type(_format(weight)):
        return None
    own, wanted = (
        order is not None and order.tolist() for order in (weight.column_order, undo.columns)
    )
    if own != wanted:
        return None

    def blocks() -> Tensor:
        parts = weight.stored.codes
        codes = parts[0] if len(parts) == 1 else torch.stack(parts)
        if rows is not None:
            order = rows if weight.row_order is None else weight.row_order[rows]
            codes = codes.flatten(end_dim=-2)[order]
        return codes.contiguous().view(torch.uint8)

    return blocks


def _matrix(weight: Tensor, rows: Tensor, undo: Undo, asked: str | None) -> FileTensor:
    """Of these of its rows, in this order."""
    shape = len(rows), weight.shape[-1]
    columns = slice(None) if undo.columns is None else undo.columns.argsort()
    blocks = None if asked else _blocks(weight, rows, undo)
    type = _format(weight) if blocks else _type(weight, asked, shape[1])
    return FileTensor(type, shape, lambda _, part: _rows(weight, rows[part])[:, columns], blocks)


def _by_head(weight: Tensor, piece: Piece, asked: str | None) -> FileTensor:
    def values(head: int, part: slice) -> Tensor:
        matrix = _rows(weight, rows_in((piece.rows[head],)))
        return (matrix.T if piece.is_transposed else matrix)[part]

    shape = piece.shape(weight.shape[1])
    return FileTensor(_type(weight, asked, shape[-1]), shape, values)


def _stack(weight: Tensor, asked: str | None) -> FileTensor:
    every, blocks = torch.arange(weight.shape[1]), None if asked else _blocks(weight, None, Undo())
    type = _format(weight) if blocks else _type(weight, asked, weight.shape[2])
    shape = tuple(weight.shape)
    return FileTensor(type, shape, lambda e, part: _rows(weight[e], every[part]), blocks)


def _experts(name: str, experts: Experts, asked: str | None) -> Named:
    for part, number in (("gate", 1), ("down", 2), ("up", 3)):
        stem = f"blk.{name.split('.')[2]}.ffn_{part}_exps"
        yield f"{stem}.weight", _stack(getattr(experts, f"w{number}"), asked)
        if (bias := getattr(experts, f"bias{number}")) is not None:
            yield f"{stem}.bias", FileTensor.of_floats(bias)


def _small(values: Tensor, undo: Undo) -> FileTensor:
    values = undo.values.forth(values) if undo.values else values
    values = values if undo.rows is None else values[undo.rows.argsort()]
    return FileTensor.of_floats(values.squeeze(1) if values.dim() == 3 else values)


def file_tensors(inventory: Inventory, layout: Layout, asked: str | None) -> Named:
    """Norms, biases and routers are F32, whatever type is `asked` for."""
    conversion, settings = layout

    def in_file(name: str) -> str:
        if (found := conversion.name_in_file(name)) is None:
            raise ValueError(f"GGUF has no name for {name}; use llama.cpp's convert_hf_to_gguf.py")
        return found

    for name, weight in inventory.matrices.items():
        undo = conversion.undo(name, settings)
        for piece in undo.pieces:
            if piece.is_stack:
                yield piece.name_in_file(name), _by_head(weight, piece, asked)
            else:
                yield piece.name_in_file(name), _matrix(weight, rows_in(piece.rows), undo, asked)
        if not undo.pieces:
            count = weight.shape[:-1].numel()
            rows = torch.arange(count) if undo.rows is None else undo.rows.argsort()
            yield in_file(name), _matrix(weight, rows, undo, asked)
    for name, experts in inventory.stacks.items():
        yield from _experts(name, experts, asked)
    for name, values in inventory.small.items():
        if not name.endswith("inv_freq"):  # which the settings give
            yield in_file(name), _small(values, conversion.undo(name, settings))
