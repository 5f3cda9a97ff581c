"""The caches of sequences that have ended, for prompts that start with the same tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

MAX_KEPT = 64  # each is compared with every new prompt


class _Entry(NamedTuple):
    tokens: np.ndarray  # that the cache has seen
    cache: Any
    own: int  # from here on, they are the answer and what asked for it, which a next turn replaces


def shared(first: Any, second: Any) -> int:
    """How many tokens they have in common at their start."""
    most = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:most], second[:most]))
    return int(differences[0]) if len(differences) else most


class Kept:
    """Those that were used longest ago go first. The last one stays, whatever its size."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._entries: list[_Entry] = []

    def take(self, prompt: Sequence[int]) -> Any | None:
        """A cache of as much of it as there is, but for the last token, which gives the logits."""
        tokens = np.array(prompt[:-1], np.int64)
        lengths = [e.cache.nearest(shared(e.tokens, tokens)) for e in self._entries]
        if not (length := max(lengths, default=0)):
            return None
        entry = self._entries[number := lengths.index(length)]
        if length < entry.own:  # another conversation, which may yet go on
            return entry.cache.fork(length)
        del self._entries[number]
        entry.cache.crop(length)
        return entry.cache

    def put(self, tokens: Sequence[int], cache: Any, own: int) -> None:
        self._entries.append(_Entry(np.array(tokens[: cache.length], np.int64), cache, own))
        total = sum(entry.cache.nbytes for entry in self._entries)
        while len(self._entries) > 1 and (total > self._budget or len(self._entries) > MAX_KEPT):
            total -= self._entries.pop(0).cache.nbytes
