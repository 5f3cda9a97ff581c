"""What is to go into a file, under the file's names and in its order of rows and columns."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from gguf import GGUFValue, GGUFValueType, LlamaFileType
from torch import Tensor

from ..models.gguf.container import Stored, decode
from ..models.tensors import Shape
from .types import sizes

Keys = dict[str, GGUFValue]


class FileTensor(NamedTuple):
    """A vector counts as one row, and a matrix as a stack of one."""

    type: str  # that it is written in
    shape: Shape
    values: Callable[[int, slice], Tensor]  # of these rows of that matrix, in fp32
    stored: Callable[[], Tensor] | None = None  # its bytes, if it is in that type already

    @property
    def shape_in_bytes(self) -> Shape:
        block, block_bytes = sizes(self.type)
        return *self.shape[:-1], self.shape[-1] // block * block_bytes

    @classmethod
    def of_stored(cls, stored: Stored) -> "FileTensor":
        stack = stored.data.view(-1, *(1, *stored.data.shape)[-2:])

        def values(matrix: int, rows: slice) -> Tensor:
            return decode(stored.type, stack[matrix, rows])

        return cls(stored.type, stored.shape, values, lambda: stored.data)

    @classmethod
    def of_floats(cls, floats: Tensor, type: str = "F32") -> "FileTensor":
        def values(matrix: int, rows: slice) -> Tensor:
            return floats.reshape(-1, *(1, *floats.shape)[-2:])[matrix, rows].float()

        return cls(type, tuple(floats.shape), values)


class Contents(NamedTuple):
    keys: Keys
    tensors: dict[str, FileTensor]

    def bytes_by_type(self) -> Counter[str]:
        found: Counter[str] = Counter()
        for tensor in self.tensors.values():
            found[tensor.type] += math.prod(tensor.shape_in_bytes)
        return found


def _typed(value: Any) -> GGUFValue:
    if isinstance(value, GGUFValue):
        return value
    kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
    return GGUFValue(value, kind)


def typed(values: dict[str, Any]) -> Keys:
    """With the types that llama.cpp asks for: counts are unsigned, but not those in an array."""
    return {key: _typed(value) for key, value in values.items()}


def with_file_type(contents: Contents) -> Contents:
    """The label that programs show for the file, after the type that fills most of it."""
    [(most, _)] = contents.bytes_by_type().most_common(1)
    if (
        label := LlamaFileType.__members__.get(f"{'ALL' if most == 'F32' else 'MOSTLY'}_{most}")
    ) is None:
        return contents  # a mix such as Q4_K_M, which keeps the label that it has
    return contents._replace(keys=contents.keys | typed({"general.file_type": int(label)}))
