"""A codec says in which tensors a slot is stored. `step/runs.py` has each one's loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import shards
from . import blocks
from .keys import CODES, SCALES


class Part(NamedTuple):
    """One of a slot's tensors."""

    suffix: str  # of its key
    shape: Callable[[torch.Size], torch.Size]  # from the parameter's
    dtype: torch.dtype | None = None  # unless the options choose


@dataclass(frozen=True, eq=False)
class Codec:
    name: str
    parts: tuple[Part, ...] = field(repr=False)
    has_rows: bool = True  # if so, its loop needs the parameter in row-major order


FLOATS = Codec("floats", (Part("", lambda shape: shape),), has_rows=False)
ROWS = Codec("a float for each row", (Part("", lambda shape: shape[:1]),))
BLOCKS = Codec(
    "8-bit blocks",
    (
        Part(CODES, lambda shape: shape, torch.int8),
        Part(SCALES, blocks.scales_shape, blocks.SCALE_DTYPE),
    ),
)


def has_codes(state: Mapping[str, Any], slot: str) -> bool:
    return state.get(slot + CODES) is not None


def as_floats(state: Mapping[str, Any], slot: str) -> Tensor | None:
    """A checked slot's numbers, however it is stored, or None if it has not been made."""
    if has_codes(state, slot):
        codes, scales = state[slot + CODES], state[slot + SCALES]
        values = blocks.decode(shards.local(codes).to(torch.int8), shards.local(scales))
        return shards.like(codes, values, codes.shape)
    value = state.get(slot)
    return value.to_dense() if value is not None and value.is_sparse else value


def as_codes(slot: str, values: Tensor) -> dict[str, Tensor]:
    codes, scales = blocks.encode(shards.local(values).detach())
    return {
        slot + CODES: shards.like(values, codes, values.shape),
        slot + SCALES: shards.like(values, scales, blocks.scales_shape(values.shape)),
    }
