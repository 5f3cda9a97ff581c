"""A request, and what has come of it so far."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from .choosing import Chooser
from .opening import Model
from .reading import Part, Reader
from .request import Request


class Sequence:
    """The thread that steps calls `on_change` after each token and at the end, and says which."""

    def __init__(self, request: Request, model: Model, on_change: Callable[[bool], None]) -> None:
        prompt = request.prompt
        self.request, self.prompt = request, np.array(prompt.tokens, np.int64)
        self.tokens: list[int] = self.prompt.tolist()
        self.marks = set(prompt.marks or [len(self.tokens) - 1])
        self.chooser, self._ends = Chooser(request, model.defaults), model.defaults.ends
        if request.stop:  # a special token is no text, so the reader would never find it
            self._ends |= {
                t for t, text in model.tokenizer.specials.items() if text in request.stop
            }
        self.reader = Reader(model.tokenizer, self.tokens, prompt.form, request.stop)
        self.parts: deque[Part] = deque()  # that its stream has yet to take
        self.times = [time.perf_counter()]  # of asking, and then of each token
        self.cache: Any = None  # from its first step to its last
        self.cached_tokens, self.is_cancelled = 0, False
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self._on_change = on_change

    @property
    def answered(self) -> int:
        return len(self.tokens) - len(self.prompt)

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - (self.cache.length if self.cache else 0)

    def accept(self, logits: Tensor) -> str | None:
        """Add a token, and say why that was the last, if it was."""
        self.tokens.append(token := self.chooser(logits, self.tokens))
        self.times.append(time.perf_counter())
        if token in self._ends:
            return "stop"
        self.parts += [*self.reader.add(token)]
        self._on_change(False)
        if self.reader.has_ended or self.chooser.is_complete:
            return "stop"
        return "length" if self.answered >= self.request.max_new_tokens else None

    def end(self, reason: str, error: Exception | None = None) -> None:
        try:
            self.parts += self.reader.finish()
        except Exception as own:
            error = error or own
        if self.reader.has_ended:
            reason = "stop"
        if self.reader.has_called and reason == "stop":
            reason = "tool_calls"
        self.error, self.finish_reason = error, "error" if error else reason
        self._on_change(True)
