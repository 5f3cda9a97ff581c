"""Showing an answer as it comes, apart from any reasoning that a model marks as such."""

import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

from torch import Tensor

DECODING = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
ANSWER = "final"


class _Channels:
    """gpt-oss writes `<|channel|>NAME<|message|>TEXT<|end|>`, and other models only an answer."""

    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.get_added_vocab()
        self._opening, self._message, self._end = (
            added.get(f"<|{name}|>") for name in ("channel", "message", "end")
        )
        self._tokenizer, self._name = tokenizer, ANSWER
        self._header: list[int] | None = None

    def of(self, token: int) -> str | None:
        """The channel of the next token, or None if it is part of a header."""
        if self._opening is None or self._message is None:
            return ANSWER
        if token in (self._opening, self._end):
            self._header = []
        elif self._header is None:
            return self._name
        elif token == self._message:
            self._name, self._header = self._tokenizer.decode(self._header).strip(), None
        else:
            self._header.append(token)
        return None


def answer_in(tokens: list[int], tokenizer: Any) -> str:
    channels = _Channels(tokenizer)
    return tokenizer.decode([token for token in tokens if channels.of(token) == ANSWER], **DECODING)


class Streamer:
    """A streamer for `generate()` that notes times, and prints the answer if it has a tokenizer.

    Reasoning goes to standard error.
    """

    def __init__(self, tokenizer: Any | None, before_first_token: Callable[[], None]) -> None:
        from transformers import TextStreamer

        self.times: list[float] = []  # of the prompt going in, and then of each token coming out
        self._before_first_token, self._channel = before_first_token, ANSWER
        self._printer = None if tokenizer is None else TextStreamer(tokenizer, **DECODING)
        self._channels = None if tokenizer is None else _Channels(tokenizer)

    def _shown(self) -> Any:
        return redirect_stdout(sys.stdout if self._channel == ANSWER else sys.stderr)

    def put(self, tokens: Tensor) -> None:
        if len(self.times) == 1:
            self._before_first_token()
        self.times.append(time.perf_counter())
        if not (self._printer and self._channels) or len(self.times) == 1:
            return
        for token in tokens.flatten():
            if channel := self._channels.of(int(token)):
                if channel != self._channel != ANSWER:
                    self.end()
                self._channel = channel
                with self._shown():
                    self._printer.put(token[None])

    def end(self) -> None:
        if self._printer:
            with self._shown():
                self._printer.end()
