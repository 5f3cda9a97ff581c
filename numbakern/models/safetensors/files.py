"""A folder's safetensors files, as views of memory maps.

A file is [length of the header: 8 bytes][header: JSON][the tensors' bytes]. `safetensors.safe_open`
reserves memory for a copy, which the system refuses for a file larger than memory.
"""

import json
import mmap
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
MAX_JSON_BYTES = 100_000_000  # the format's own limit on a header
MAX_DIMENSIONS = 8
_SETTINGS = ("config", "generation_config", "tokenizer_config", "model.safetensors.index")
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on
_DTYPES = {
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class _Entry(NamedTuple):
    start: int
    stop: int
    name: str
    dtype: torch.dtype
    shape: list[int]


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Put `path` in front of the message of a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError(f"{Counter(name for name, _ in pairs).most_common(1)[0][0]} occurs twice")
    return found


def _parse(text: bytes) -> dict[str, Any]:
    try:
        found = json.loads(text.decode(), object_pairs_hook=_without_duplicates)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its JSON is damaged: {error}") from error
    if not isinstance(found, dict):
        raise ValueError("its JSON is not an object")
    return found


def read_json(path: Path) -> dict[str, Any]:
    with blaming(path):
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            raise ValueError(f"it has {size} bytes, and the limit is {MAX_JSON_BYTES}")
        return _parse(path.read_bytes())


def check_settings(folder: Path) -> None:
    """transformers would pass over an unreadable generation config, and names no cause."""
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(
            f"{folder} is not a folder with a config.json; give a model's folder or hub name"
        )
    for file in filter(Path.is_file, (folder / f"{name}.json" for name in _SETTINGS)):
        try:
            values = json.loads(file.read_text(encoding="utf-8"))
        except ValueError as error:
            raise ValueError(
                f"cannot read {file}: {error}; save it as JSON, in UTF-8 with no byte-order mark"
            ) from None
        if not isinstance(values, dict):
            raise ValueError(f"{file} must hold a JSON object; fetch or save it again")


def _are_sizes(values: list[Any]) -> bool:
    return all(type(value) is int and value >= 0 for value in values)


def _entry(name: str, description: Any) -> _Entry:
    match description:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, stop]} if (
            _are_sizes([*shape, start, stop])
        ):
            if dtype not in _DTYPES:
                raise ValueError(f"{name} has dtype {dtype:.20}; use one of {list(_DTYPES)}")
            if len(shape) > MAX_DIMENSIONS or prod(filter(None, shape)) >= 1 << 60:
                raise ValueError(f"{name} has an absurd shape")
            if prod(shape) * _DTYPES[dtype].itemsize != stop - start:
                raise ValueError(f"{name} is {dtype} {shape}, but has {stop - start} bytes")
            return _Entry(start, stop, name, _DTYPES[dtype], shape)
    raise ValueError(f"{name} lacks a valid dtype, shape or data_offsets")


def _check_places(entries: list[_Entry], size: int) -> None:
    """The format wants every byte to belong to exactly one tensor."""
    end = 0
    for entry in sorted(entries):
        if entry.stop > size:
            raise ValueError(f"{entry.name} ends past the end of the file; download it again")
        if entry.start != end:
            raise ValueError(f"{entry.name} starts at byte {entry.start} of the data, not at {end}")
        end = entry.stop
    if end != size:
        raise ValueError(f"its last {size - end} bytes belong to no tensor")


def _views(memory: mmap.mmap, start: int, entries: list[_Entry]) -> dict[str, Tensor]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        whole = torch.frombuffer(memory, dtype=torch.uint8)

    def view(entry: _Entry) -> Tensor:
        data = whole[start + entry.start : start + entry.stop]
        if data.storage_offset() % entry.dtype.itemsize:  # early writers did not align
            data = data.clone()
        return data.view(entry.dtype).view(entry.shape)

    return {entry.name: view(entry) for entry in entries}


def _map(descriptor: int, is_writable: bool) -> mmap.mmap:
    if is_writable and sys.platform == "linux":
        return mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY if is_writable else mmap.ACCESS_READ)


def mapped_file(path: Path, is_writable: bool = False) -> dict[str, Tensor]:
    with path.open("rb") as file, blaming(path):
        size, prefix = os.fstat(file.fileno()).st_size, file.read(8)
        length = int.from_bytes(prefix, "little")
        if prefix == b"version ":
            raise ValueError("it is a Git LFS pointer; run: git lfs pull")
        if length > MAX_JSON_BYTES:
            raise ValueError(f"its header claims {length} bytes, so it is no safetensors file")
        if (start := 8 + length) > size:
            raise ValueError("it ends inside its header; download it again")
        header = _parse(file.read(length))
        header.pop("__metadata__", None)
        entries = [_entry(*item) for item in header.items()]
        _check_places(entries, size - start)
        return _views(_map(file.fileno(), is_writable), start, entries)


def _mapped_shards(index: Path, is_writable: bool) -> dict[str, Tensor]:
    homes = read_json(index).get("weight_map")
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise ValueError(f"{index}: weight_map must give a file's name for each tensor")
    tensors: dict[str, Tensor] = {}
    for shard in sorted(set(homes.values())):
        if Path(shard).name != shard:
            raise ValueError(f"{index}: {shard} is not the name of a file beside it")
        if not (path := index.with_name(shard)).is_file():
            raise FileNotFoundError(f"{path} is missing, but {INDEX} names it; download it")
        found = mapped_file(path, is_writable)
        if twice := found.keys() & tensors.keys():
            raise ValueError(f"{path}: {min(twice)} is also in another shard")
        tensors |= found
    if absent := homes.keys() - tensors.keys():
        name = min(absent)
        raise ValueError(f"{index.with_name(homes[name])}: {name} is missing, but {INDEX} names it")
    return tensors


def mapped(folder: str | os.PathLike[str], is_writable: bool = False) -> dict[str, Tensor]:
    """Every tensor of a model's folder. Writing to one kills the process, so copy it first.

    With `is_writable`, a write goes to a private copy of its page, and the file stays as it is.
    Raises ValueError for a damaged file, and FileNotFoundError for a missing one.
    """
    # In transformers' order: saving one file over a sharded model leaves its index behind.
    if (single := Path(folder, SINGLE)).is_file():
        return mapped_file(single, is_writable)
    if (index := Path(folder, INDEX)).is_file():
        return _mapped_shards(index, is_writable)
    raise FileNotFoundError(f"{folder} has neither {SINGLE} nor {INDEX}")
