"""Parsing what precedes the tensors in one file. Everything is little-endian.

    "GGUF"  version  tensor count  key count
    key, type, value                            for each key
    name, rank, sizes, type, offset             for each tensor

`gguf.GGUFReader` takes seconds over a large vocabulary, and transformers' parser believes any
count or length. This one checks each against the file and a budget before it allocates.
"""

import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFValueType

from .errors import damaged, unsupported

# The largest vocabularies take about 1M array items and 20 MB, and models a few thousand tensors.
MAX_BYTES, MAX_ITEMS, MAX_ENTRIES, MAX_RANK = 2**27, 2**21, 2**16, 4
_VERSIONS = (2, 3)
# A vocabulary is read so many bytes at once, and then so many strings singly to pass an odd one.
_WINDOW, _SINGLY = 2**18, 256
_LENGTH = struct.Struct("<Q")
_NUMBERS: dict[int, str] = {
    GGUFValueType.BOOL: "?",
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
}


class Entry(NamedTuple):
    shape: tuple[int, ...]  # in torch's order, the reverse of the file's
    type_id: int
    offset: int  # from the first tensor


class Header(NamedTuple):
    metadata: dict[str, Any]
    entries: dict[str, Entry]
    size: int


class _Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data = path, data
        self.position, self.end = 0, min(len(data), MAX_BYTES)
        self.items_left = MAX_ITEMS

    def overrun(self) -> Exception:
        limit = "the file's end" if self.end == len(self.data) else f"{MAX_BYTES} bytes"
        return damaged(self.path, f"the header's field at byte {self.position} runs past {limit}")

    def numbers(self, layout: str) -> tuple[Any, ...]:
        size = struct.calcsize(f"<{layout}")
        if self.position + size > self.end:
            raise self.overrun()
        self.position += size
        return struct.unpack_from(f"<{layout}", self.data, self.position - size)

    def _short_strings(self, most: int) -> list[str]:
        """The next strings at once, as long as each has 1 to 255 bytes, of which none is zero.

        Each then starts at a byte that is not zero before one that is. What only looks like a
        start is not where the last string ends, and so ends the run.
        """
        stop = min(self.position + _WINDOW, self.end)
        raw = np.frombuffer(self.data[self.position : stop], np.uint8).copy()
        starts = np.flatnonzero((raw[:-9] != 0) & (raw[1:-8] == 0))[: most + 1]
        if len(starts) < 2 or starts[0]:
            return []
        lengths = np.ndarray(len(raw) - 7, "<u8", raw, strides=(1,))[starts[:-1]]
        is_sound = (lengths < 256) & (lengths == np.diff(starts) - 8) & (raw[starts[:-1] + 8] != 0)
        count = int(np.append(is_sound, False).argmin())
        raw[starts] = 0
        try:
            strings = raw[: starts[count]].tobytes().decode().split("\0" * 8)[1:]
        except UnicodeDecodeError:
            return []
        self.position += int(starts[count])
        return strings

    def many_strings(self, count: int) -> list[str]:
        strings = self.strings(min(count, _SINGLY))
        while len(strings) < count:
            strings += self._short_strings(count - len(strings))
            strings += self.strings(min(count - len(strings), _SINGLY))
        return strings

    def strings(self, count: int) -> list[str]:
        strings = []
        for _ in range(count):
            start = self.position + _LENGTH.size
            if start > self.end:
                raise self.overrun()
            stop = start + _LENGTH.unpack_from(self.data, self.position)[0]
            if stop > self.end:
                raise self.overrun()
            try:
                strings.append(self.data[start:stop].decode())
            except UnicodeDecodeError:
                raise damaged(self.path, f"the text at byte {start} is not UTF-8") from None
            self.position = stop
        return strings

    def new_name(self, seen: dict[str, Any]) -> str:
        (name,) = self.strings(1)
        if len(name) > 1024:
            raise damaged(self.path, f"a name has {len(name)} characters")
        if name in seen:
            raise damaged(self.path, f"{name} appears twice")
        return name

    def items(self, key: str, kind: int, count: int) -> list[Any]:
        if count > self.items_left:
            raise damaged(self.path, f"{key} claims {count} items, more than any model has")
        self.items_left -= count
        if kind == GGUFValueType.STRING:
            return self.many_strings(count)
        if kind not in _NUMBERS:
            raise damaged(self.path, f"{key} has values of type {kind}, neither text nor numbers")
        return list(self.numbers(f"{count}{_NUMBERS[kind]}"))

    def value(self, key: str) -> Any:
        (kind,) = self.numbers("I")
        if kind == GGUFValueType.ARRAY:
            return self.items(key, *self.numbers("IQ"))
        (value,) = self.items(key, kind, 1)
        # The shortest decimal that rounds to these 32 bits is what the original config said.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def entry(self, name: str) -> Entry:
        (rank,) = self.numbers("I")
        if not 1 <= rank <= MAX_RANK:
            raise damaged(self.path, f"{name} claims {rank} dimensions")
        return Entry(self.numbers(f"{rank}Q")[::-1], *self.numbers("IQ"))


def _check_version(path: Path, version: int) -> None:
    remedy = "Convert the model again, with a current llama.cpp"
    if int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS:
        raise unsupported(path, "it is big-endian", "Use the model's little-endian file")
    if version not in _VERSIONS:
        raise unsupported(path, f"its GGUF version is {version}, not 2 or 3", remedy)


def parse(path: Path, data: mmap.mmap) -> Header:
    cursor = _Cursor(path, data)
    magic, version, tensor_count, key_count = cursor.numbers("4sIQQ")
    if magic != b"GGUF":
        raise damaged(path, f"it starts with {magic!r}, so it is no GGUF file")
    _check_version(path, version)
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise damaged(path, f"it claims {tensor_count} tensors and {key_count} keys")
    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        key = cursor.new_name(metadata)
        metadata[key] = cursor.value(key)
    entries: dict[str, Entry] = {}
    for _ in range(tensor_count):
        name = cursor.new_name(entries)
        entries[name] = cursor.entry(name)
    return Header(metadata, entries, cursor.position)
