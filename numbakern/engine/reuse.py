"""The caches of sequences that have ended, for prompts that start with the same tokens."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

MAX_KEPT = 64  # each is compared with every new prompt


class _Entry(NamedTuple):
    tokens: np.ndarray  # that the cache has seen
    cache: Any
    own: (
        float  # from here on, they are the answer and what asked for it, which a next turn replaces
    )


def shared(first: Any, second: Any) -> int:
    """How many tokens they have in common at their start."""
    most = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:most], second[:most]))
    return int(differences[0]) if len(differences) else most


class Kept:
    """Those that were used longest ago go first.

    With `keeps_last`, the newest stays whatever its size, since it has just been in memory anyway.
    """

    def __init__(self, budget: int, keeps_last: bool) -> None:
        self._budget, self._keeps_last = budget, keeps_last
        self._entries: list[_Entry] = []

    @property
    def nbytes(self) -> int:
        return sum(entry.cache.nbytes for entry in self._entries)

    def take(self, tokens: np.ndarray, running: Iterable[tuple[Any, Any]]) -> tuple[Any, int]:
        """A cache of as many of them as there is, or None; and how many any sequence has in common.

        `running` are the tokens and caches of sequences that go on, which can only be copied.
        """
        others = (_Entry(seen[: cache.length], cache, np.inf) for seen, cache in running)
        entries = [*self._entries, *others]
        common = [shared(entry.tokens, tokens) for entry in entries]
        lengths = [e.cache.nearest(count) for e, count in zip(entries, common, strict=True)]
        if not (length := max(lengths, default=0)):
            return None, max(common, default=0)
        best = [number for number, own in enumerate(lengths) if own == length]
        for number in best:
            if entries[number].own <= length:
                (cache := self._entries.pop(number).cache).crop(length)
                return cache, max(common)
        # They are other conversations, which may yet go on.
        smallest = min((entries[number].cache for number in best), key=lambda cache: cache.length)
        return smallest.fork(length), max(common)

    def put(self, tokens: Sequence[int], cache: Any, own: int) -> None:
        if not cache.length or (cache.nbytes > self._budget and not self._keeps_last):
            return
        own = min(max(own, 1), cache.length)
        seen = np.array(tokens[: cache.length], np.int64)
        # The new one takes the place of any that only has another answer to the same.
        self._entries = [e for e in self._entries if cache.nearest(shared(e.tokens, seen)) < e.own]
        self._entries.append(_Entry(seen, cache, cache.nearest(own) or own))
        total = self.nbytes
        while len(self._entries) > 1 and (total > self._budget or len(self._entries) > MAX_KEPT):
            total -= self._entries.pop(0).cache.nbytes
