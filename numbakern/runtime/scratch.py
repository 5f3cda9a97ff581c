"""Working memory for one call."""

from typing import Any

import numpy as np

from ..codegen import CACHE_LINE

# Fresh pages cost more than a small layer's maths, so one modest buffer is kept between calls.
KEPT_BYTES = 48 << 20
# For one chunk of tokens. Each chunk reads the weights again, so larger ones are faster.
BUDGET_BYTES = 192 << 20
MAX_CHUNK_TOKENS = 4096  # which keeps the tables of a remembered call small


class Scratch:
    """Uninitialised memory at `address`, on a cache line, for one caller at a time."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._memory = aligned_bytes(size)
        self.address = self._memory.ctypes.data


_kept: list[Scratch] = []


def aligned(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def aligned_bytes(size: int, make: Any = np.empty) -> np.ndarray:
    memory = make(size + CACHE_LINE, np.uint8)  # numpy asks for huge pages
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]


def borrow(size: int) -> Scratch:
    try:
        scratch = _kept.pop()  # atomic, so no two threads get the same one
    except IndexError:
        return Scratch(size)
    if scratch.size >= size:
        return scratch
    del scratch
    return Scratch(size)


def give_back(scratch: Scratch) -> None:
    if scratch.size <= KEPT_BYTES:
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
