"""Mapping a GGUF file, or all parts of a split one, and finding its tensors."""

import math
import mmap
import os
import re
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, dequantize
from torch import Tensor

from . import header
from .errors import GGUFError, damaged, unsupported
from .metadata import Metadata

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.IGNORECASE)
_OTHER_TYPE = "Use a file of another type, such as Q4_K_M"


class Stored(NamedTuple):
    type: str
    shape: tuple[int, ...]
    data: Tensor  # uint8 [*shape[:-1], row_bytes]

    def decoded(self) -> Tensor:
        return decode(self.type, self.data)


class Container(NamedTuple):
    path: Path
    metadata: Metadata
    tensors: dict[str, Stored]


def decode(type_name: str, data: Tensor) -> Tensor:
    """uint8 [..., row_bytes] -> fp32 [..., columns], in memory of its own."""
    values = dequantize(data.numpy(), GGMLQuantizationType[type_name])
    return torch.from_numpy(values.copy() if type_name == "F32" else values)


@cache
def can_decode(kind: GGMLQuantizationType) -> bool:
    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _map(path: Path) -> mmap.mmap:
    """A writable map, even a private one, would count against the machine's memory."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file; give the path of a .gguf file")
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise damaged(path, "it is empty")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _type(path: Path, name: str, type_id: int) -> GGMLQuantizationType:
    if type_id not in GGML_QUANT_SIZES:
        cause = f"{name} has type {type_id}, which the gguf package does not know"
        raise unsupported(path, cause, _OTHER_TYPE)
    if not can_decode(kind := GGMLQuantizationType(type_id)):
        cause = f"{name} is {kind.name}, which the gguf package cannot decode"
        raise unsupported(path, cause, _OTHER_TYPE)
    return kind


def _view(path: Path, data: mmap.mmap, start: int, name: str, entry: header.Entry) -> Stored:
    kind = _type(path, name, entry.type_id)
    (*outer, columns), (block, block_bytes) = entry.shape, GGML_QUANT_SIZES[kind]
    if 0 in entry.shape or columns % block:
        raise damaged(path, f"{name} is {list(entry.shape)}, not whole blocks of {kind.name}")
    size = math.prod(entry.shape) // block * block_bytes
    if start + size > len(data):
        raise damaged(path, f"{name} ends at byte {start + size}, but the file has {len(data)}")
    # A storage for each tensor, so that copying or saving one does not take the whole file along.
    view = torch.frombuffer(data, dtype=torch.uint8, count=size, offset=start)
    return Stored(kind.name, entry.shape, view.view(*outer, -1))


def _open_part(path: Path) -> Container:
    data = _map(path)
    values, entries, header_size = header.parse(path, data)
    metadata = Metadata(path, values)
    alignment = metadata.count("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if alignment.bit_count() != 1 or alignment < 8:
        raise metadata.invalid("general.alignment", "a power of two, 8 or more")
    first, offset, tensors = header_size + -header_size % alignment, 0, {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        for name, entry in sorted(entries.items(), key=lambda item: item[1].offset):
            # Tensors lie end to end, so a gap or an overlap betrays a wrong type, shape or offset.
            if entry.offset != offset:
                cause = f"{name} is at offset {entry.offset}, but what precedes it ends at {offset}"
                raise damaged(path, cause)
            tensors[name] = _view(path, data, first + offset, name, entry)
            offset += tensors[name].data.numel()
            offset += -offset % alignment
    return Container(path, metadata, tensors)


def _place(part: Container) -> tuple[int, int, int]:
    """Its number from 1, the number of parts, and the number of tensors in them all."""
    split = part.metadata.under("split")
    return (
        split.count("no", 0, least=0) + 1,
        split.count("count", 1, least=0, most=99999) or 1,
        split.count("tensors.count", len(part.tensors), least=0),
    )


def _part_path(path: Path, number: int, parts: int) -> Path:
    match = _PART.fullmatch(path.name)
    if not match or int(match[2]) != parts:
        raise GGUFError(
            f"{path} is one of {parts} parts, but its name does not say so. "
            f"Name the parts NAME-00001-of-{parts:05}.gguf and so on, and give the first"
        )
    return path.with_name(f"{match[1]}-{number:05}-of-{parts:05}{path.suffix}")


def open_container(path: str | os.PathLike[str]) -> Container:
    whole = _open_part(path := Path(path))
    number, parts, total = _place(whole)
    if number != 1:
        first = _part_path(path, 1, parts)
        raise GGUFError(f"{path} is part {number} of {parts}. Give the first part, {first.name}")
    for number in range(2, parts + 1):
        if not (other := _part_path(path, number, parts)).is_file():
            raise GGUFError(f"{path} lacks its part {other.name}. Put all {parts} in one folder")
        part = _open_part(other)
        if (place := _place(part)) != (number, parts, total):
            raise GGUFError(
                f"{other} says that it is part {place[0]} of {place[1]} with {place[2]} tensors in "
                f"all, not part {number} of {parts} with {total}. Fetch all parts from one place"
            )
        if repeated := whole.tensors.keys() & part.tensors.keys():
            raise damaged(other, f"{min(repeated)} is also in an earlier part")
        whole.tensors.update(part.tensors)
    if len(whole.tensors) != total:
        raise damaged(path, f"its parts hold {len(whole.tensors)} tensors, not {total}")
    return whole
