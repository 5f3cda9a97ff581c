"""Working memory for one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numba.extending import register_jitable

from ..codegen import CACHE_LINE

# Fresh pages cost more than a small layer's maths, so one modest buffer is kept between calls.
KEPT_BYTES = 48 << 20
# For one chunk of tokens. Each chunk reads the weights again, so larger ones are faster.
BUDGET_BYTES = 192 << 20
MAX_CHUNK_TOKENS = 4096  # beyond which reading the weights is no share of the time

Arena = Any  # two integers: where the next room starts, and how far any has reached
_kept: list[np.ndarray] = []


def new_arena() -> Arena:
    """For laying out scratch memory. Its first line stays empty, so that 0 is no room's offset."""
    return [CACHE_LINE, CACHE_LINE]


@register_jitable
def aligned(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


@register_jitable
def take(arena: Arena, size: int) -> int:
    """The offset of `size` bytes on a cache line, or 0 for none. Kernels find them by `within`."""
    start = arena[0]
    arena[0] += aligned(size)
    arena[1] = max(arena[0], arena[1])
    return start if size else 0


@register_jitable
def bytes_of(arena: Arena) -> int:
    return arena[1]


@contextmanager
def temporaries(arena: Arena) -> Iterator[None]:
    """Room that is taken inside this block is used again after it."""
    top = arena[0]
    yield
    arena[0] = top


def aligned_bytes(size: int, make: Any = np.empty) -> np.ndarray:
    memory = make(size + CACHE_LINE, np.int8)  # numpy asks for huge pages
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]


def borrow(size: int) -> np.ndarray:
    """At least `size` uninitialised bytes, for one caller at a time."""
    try:
        scratch = _kept.pop()  # atomic, so no two threads get the same one
    except IndexError:
        return aligned_bytes(size)
    if len(scratch) >= size:
        return scratch
    del scratch
    return aligned_bytes(size)


def give_back(scratch: np.ndarray) -> None:
    if len(scratch) <= KEPT_BYTES:
        _kept[:] = [scratch]


def chunks(
    tokens: int, bytes_per_token: int, enough: int = MAX_CHUNK_TOKENS
) -> list[tuple[int, int]]:
    """The first token and the size of each chunk: equal shares, each within the budget.

    More than `enough` tokens at a time save no work, and are not worth fresh pages.
    """
    worthwhile = max(KEPT_BYTES // bytes_per_token, enough)
    most = min(max(BUDGET_BYTES // bytes_per_token, 1), worthwhile, MAX_CHUNK_TOKENS)
    count = -(-tokens // most)
    size = -(-tokens // max(count, 1))
    return [(first, min(size, tokens - first)) for first in range(0, tokens, size or 1)]
