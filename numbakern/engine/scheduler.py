"""Which tokens go into the next step. Requests join and leave between any two."""

import time
from collections import deque
from typing import Any

from torch import Tensor

from ..decoder import Feed
from ..decoder.model import CHUNK_ROWS
from ..runtime.interrupts import uninterrupted
from .opening import Model
from .reading import Part, Reader
from .request import Chooser, Request
from .reuse import Kept

SHARED_CHUNK_ROWS = 64  # of prompts in a step, while others wait for their answers' next tokens
MAX_SAVED = 4  # lengths that a cache can go back to, beside its first


class Sequence:
    """A request, and what has come of it so far."""

    def __init__(self, request: Request, model: Model) -> None:
        self.request, self.tokens = request, [*map(int, request.prompt)]
        self.choose = Chooser(request, model.defaults)
        self.reader, self.ends = Reader(model.tokenizer, request.stop), model.defaults.ends
        self.parts: deque[Part] = deque()  # that its stream has yet to take
        self.times = [time.perf_counter()]  # of asking, and then of each token
        self.cache: Any = None
        self.cached_tokens, self.is_cancelled = 0, False
        self.finish_reason: str | None = None
        self.error: Exception | None = None

    @property
    def answered(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def accept(self, logits: Tensor) -> str | None:
        """Add a token, and say why that was the last, if it was."""
        self.tokens.append(token := self.choose(logits, self.tokens))
        self.times.append(time.perf_counter())
        if token in self.ends:
            return "stop"
        self.parts += self.reader.add(token)
        if self.reader.has_stopped:
            return "stop"
        return "length" if self.answered >= self.request.max_new_tokens else None


class Scheduler:
    """Any thread may add to `waiting`. One at a time calls `step`."""

    def __init__(self, model: Model, max_sequences: int, kept_bytes: int) -> None:
        self._runner, self._max_sequences, self._kept = (
            model.runner,
            max_sequences,
            Kept(kept_bytes),
        )
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def _end(self, sequence: Sequence, reason: str, error: Exception | None = None) -> None:
        cache, request, sequence.cache = sequence.cache, sequence.request, None
        self.running.remove(sequence)
        try:
            sequence.parts += sequence.reader.finish()
            if cache is not None and error is None:
                cache.rest()
                own = max(request.marks, default=len(request.prompt) - 1)
                self._kept.put(sequence.tokens, cache, min(own, cache.nearest(own) or own))
        finally:
            sequence.error = error
            sequence.finish_reason = "stop" if sequence.reader.has_stopped else reason

    def _admit(self) -> None:
        for sequence in [s for s in self.running if s.is_cancelled]:
            self._end(sequence, "cancelled")
        for sequence in [s for s in self.waiting.copy() if s.is_cancelled]:
            self.waiting.remove(sequence)
            sequence.finish_reason = "cancelled"
        while self.waiting and len(self.running) < self._max_sequences:
            sequence = self.waiting.popleft()
            sequence.cache = self._kept.take(sequence.tokens) or self._runner.new_cache()
            sequence.cached_tokens = sequence.cache.length
            self.running.append(sequence)

    def _feed(self, sequence: Sequence, most: int) -> Feed:
        """Its next tokens. A state that cannot be cut is saved at each of the request's marks."""
        cache, tokens = sequence.cache, sequence.tokens
        if cache.is_torn or cache.length >= len(tokens):  # Ctrl-C has cut a step short
            cache.crop(cache.nearest(len(tokens) - 1))
        stop = min(len(tokens), cache.length + most)
        if cache.needs_saving and cache.length < len(sequence.request.prompt):
            if cache.length in sequence.request.marks:
                cache.save()
                for length in cache.saved[1:-MAX_SAVED]:
                    cache.drop(length)
            stop = min([stop, *(mark for mark in sequence.request.marks if mark > cache.length)])
        return Feed(
            tokens[cache.length : stop], cache, int(stop == len(tokens)), len(tokens) - stop
        )

    def step(self) -> None:
        """One pass over the weights: a token of every answer, and some of the oldest prompts."""
        if self.waiting or any(sequence.is_cancelled for sequence in self.running):
            with uninterrupted():
                self._admit()
        budget = SHARED_CHUNK_ROWS if any(s.answered for s in self.running) else CHUNK_ROWS
        fed: dict[Sequence, Feed] = {}
        for sequence in self.running:
            if budget > 0 or sequence.answered:
                fed[sequence] = feed = self._feed(sequence, max(budget, 1))
                budget -= len(feed.ids) * (not sequence.answered)
        try:
            rows = iter(self._runner.step([*fed.values()])) if fed else iter(())
        except Exception as error:
            for sequence in fed:
                self._end(sequence, "error", error)
            return
        with uninterrupted():
            for sequence in (sequence for sequence, feed in fed.items() if feed.keep):
                try:
                    reason = sequence.accept(next(rows))
                except Exception as error:
                    self._end(sequence, "error", error)
                else:
                    if reason:
                        self._end(sequence, reason)
