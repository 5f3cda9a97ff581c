"""Which tokens go into the next step. Requests join and leave between any two."""

from collections import deque

from ..decoder import Feed
from ..decoder.model import CHUNK_ROWS
from ..runtime.interrupts import uninterrupted
from .opening import Runner
from .reuse import Kept, shared
from .sequence import Sequence

SHARED_CHUNK_ROWS = 64  # of prompts in a step, while others wait for their answers' next tokens
MAX_SAVED = 6  # lengths that a cache can go back to
FEW_TOKENS = 16  # which are not worth a snapshot of their own, nor waiting for


class Scheduler:
    """Any thread may add to `waiting`. One at a time calls `step`."""

    def __init__(self, runner: Runner, max_sequences: int, kept: Kept) -> None:
        self._runner, self.max_sequences, self.kept = runner, max_sequences, kept
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._steps = 0

    def _end(self, sequence: Sequence, reason: str, error: Exception | None = None) -> None:
        cache, sequence.cache = sequence.cache, None
        self.running.remove(sequence)
        try:
            if cache is not None and error is None:
                cache.rest()
                self.kept.put(sequence.tokens, cache, max(sequence.marks))
        except Exception as own:
            error = own
        sequence.end(reason, error)

    def _admit(self) -> None:
        for sequence in [s for s in self.running if s.is_cancelled]:
            self._end(sequence, "cancelled")
        for sequence in [s for s in self.waiting.copy() if s.is_cancelled]:
            self.waiting.remove(sequence)
            sequence.end("cancelled")
        while self.waiting and len(self.running) < self.max_sequences:
            new = self.waiting.popleft()
            for other in self.running:  # whichever gets there first saves its state for the other
                common = shared(other.prompt[:-1], new.prompt[:-1])
                other.marks.add(common)
                new.marks.add(common)
            self.running.append(new)

    def _start(self, sequence: Sequence) -> bool:
        """Give it a cache, unless another sequence is about to compute the start of its prompt."""
        wanted, others = sequence.prompt[:-1], [s for s in self.running if s.cache]
        if any(shared(other.prompt, wanted) > other.cache.length + FEW_TOKENS for other in others):
            return False
        with uninterrupted():
            cache, common = self.kept.take(wanted, [(s.prompt, s.cache) for s in others])
            sequence.cache = cache or self._runner.new_cache()
            sequence.cached_tokens = sequence.cache.length
            sequence.marks.add(common)  # where two prompts have parted, a third may
        return True

    def _feed(self, sequence: Sequence, most: int) -> Feed:
        """Its next tokens. A state that cannot be cut is saved at the sequence's marks."""
        cache, tokens, marks = sequence.cache, sequence.tokens, sequence.marks
        if cache.is_torn or cache.length >= len(tokens):  # a step has been cut short
            cache.crop(cache.nearest(len(tokens) - 1))
        stop = min(len(tokens), cache.length + most)
        if cache.needs_saving and cache.length < len(sequence.prompt):
            if cache.length and cache.length in marks:
                cache.save()
                needed = {cache.nearest(min(mark, cache.length)) for mark in marks}
                by_worth = sorted(cache.saved, key=lambda length: (length in needed, length))
                for length in by_worth[:-MAX_SAVED]:
                    cache.drop(length)
            last = max(cache.saved, default=0)
            later = (mark for mark in marks if mark > cache.length and mark >= last + FEW_TOKENS)
            stop = min([stop, *later])
        left = len(tokens) - stop
        return Feed(tokens[cache.length : stop], cache, int(not left), left)

    def _choose(self) -> dict[Sequence, Feed]:
        """The oldest prompt and the shortest take turns to be first, so that neither starves."""
        self._steps += 1
        budget = SHARED_CHUNK_ROWS if any(s.answered for s in self.running) else CHUNK_ROWS
        fed: dict[Sequence, Feed] = {}
        for sequence in sorted(self.running, key=lambda s: s.uncomputed * (self._steps % 2)):
            try:
                if (budget > 0 or sequence.answered) and (sequence.cache or self._start(sequence)):
                    fed[sequence] = feed = self._feed(sequence, max(budget, 1))
                    budget -= len(feed.ids) * (not sequence.answered)
            except Exception as error:
                self._end(sequence, "error", error)
        return fed

    def _run(self, fed: dict[Sequence, Feed]) -> None:
        rows = iter(self._runner.step([*fed.values()]))
        with uninterrupted():
            for sequence in (sequence for sequence, feed in fed.items() if feed.keep):
                try:
                    reason = sequence.accept(next(rows))
                except Exception as error:
                    self._end(sequence, "error", error)
                else:
                    if reason:
                        self._end(sequence, reason)

    def step(self) -> None:
        """One pass over the weights: a token of every answer, and a part of some prompts."""
        if self.waiting or any(sequence.is_cancelled for sequence in self.running):
            with uninterrupted():
                self._admit()
        if not (fed := self._choose()):
            return
        try:
            self._run(fed)
        except Exception:  # find out whose fault it is
            for sequence, feed in fed.items():
                try:
                    self._run({sequence: self._feed(sequence, len(feed.ids))})
                except Exception as error:
                    self._end(sequence, "error", error)
