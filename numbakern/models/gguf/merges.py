"""Which two neighbouring tokens BPE joins first: by the file's list, or by its scores."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any, Protocol

import numpy as np
from gguf import TokenType

from .errors import damaged
from .metadata import Metadata
from .vocabulary import Vocabulary

_LONGEST_PIECE = 512  # finding a piece's merges is quadratic; real ones have 16 or so characters


class Merges(Protocol):
    def rank(self, left: str, right: str) -> Any:
        """The lowest is joined first. None if these two are never joined."""

    def in_order(self) -> list[tuple[str, str]]: ...


class Listed:
    def __init__(self, keys: Metadata, vocabulary: Vocabulary) -> None:
        self._path, self._ids, self._merges = keys.path, vocabulary.ids, keys.array("merges", str)

    def _pair(self, merge: str) -> tuple[str, str]:
        left, _, right = merge.partition(" ")
        if left not in self._ids or right not in self._ids or left + right not in self._ids:
            raise damaged(self._path, f"the merge {merge!r:.80} is not among its tokens")
        return left, right

    @cached_property
    def _index(self) -> tuple[memoryview, memoryview]:
        """The merges' hashes in order, and the rank of each. A dict takes three times as long."""
        hashes = np.fromiter(map(hash, self._merges), np.int64, len(self._merges))
        ranks = hashes.argsort()
        return hashes[ranks].data, ranks.data

    def rank(self, left: str, right: str) -> int | None:
        (hashes, ranks), merge, found = self._index, f"{left} {right}", []
        at = bisect_left(hashes, wanted := hash(merge))
        while at < len(hashes) and hashes[at] == wanted:
            if self._merges[ranks[at]] == merge:
                self._pair(merge)
                found.append(ranks[at])
            at += 1
        return max(found, default=None)  # as the `tokenizers` package takes one that is repeated

    def in_order(self) -> list[tuple[str, str]]:
        return list(map(self._pair, self._merges))


class ByScore:
    """SentencePiece joins the two neighbours that make the best piece, the leftmost in a tie."""

    def __init__(self, keys: Metadata, vocabulary: Vocabulary) -> None:
        self._ids, self._tokens, types = vocabulary.ids, vocabulary.tokens, vocabulary.types
        self._is_piece = list(map(int(TokenType.NORMAL).__eq__, types))
        self._scores: Sequence[float] = keys.array("scores", float, len(types))
        if max(map(len, compress(self._tokens, self._is_piece)), default=0) > _LONGEST_PIECE:
            raise keys.invalid("tokens", f"pieces of at most {_LONGEST_PIECE} characters")
        scores = list(compress(self._scores, self._is_piece))
        if scores and min(scores) == max(scores):  # converted without them, but in their order
            self._scores = range(0, -len(types), -1)

    def rank(self, left: str, right: str) -> tuple[float, int, int, int] | None:
        if (piece := self._ids.get(left + right)) is None:
            return None
        for number in (piece, self._ids.get(left), self._ids.get(right)):
            if number is None or not self._is_piece[number]:
                return None
        # Runs of spaces tie. Preferring a long left side makes them grow from the left.
        return -self._scores[piece], -len(left), -len(right), piece

    def in_order(self) -> list[tuple[str, str]]:
        ranks = {
            pair: rank
            for piece in compress(self._tokens, self._is_piece)
            for cut in range(1, len(piece))
            if piece[:cut] in self._ids
            and (rank := self.rank(*(pair := (piece[:cut], piece[cut:]))))
        }
        return sorted(ranks, key=ranks.__getitem__)


def joined(symbols: list[str], merges: Merges) -> list[str]:
    """BPE of one word. A token lies in the place of its first symbol, and leaves the rest empty."""
    tokens, count = list(symbols), len(symbols)
    before, after = list(range(-1, count)), list(range(1, count + 1))
    queue: list[tuple[Any, int, str, str]] = []

    def offer(at: int) -> None:
        if at >= 0 and after[at] < count:
            left, right = tokens[at], tokens[after[at]]
            if (rank := merges.rank(left, right)) is not None:
                heapq.heappush(queue, (rank, at, left, right))

    for at in range(count):
        offer(at)
    while queue:
        _, at, left, right = heapq.heappop(queue)
        if tokens[at] == left and tokens[other := after[at]] == right:  # neither has grown or gone
            tokens[at], tokens[other] = left + right, ""
            after[at] = after[other]
            before[after[at]] = at
            offer(before[at])
            offer(at)
    return [token for token in tokens if token]
