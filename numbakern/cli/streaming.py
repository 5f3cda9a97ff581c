"""Showing an answer as it comes."""

import time
from collections.abc import Callable
from typing import Any

from torch import Tensor

DECODING = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


class Streamer:
    """A streamer for `generate()` that notes times, and prints the answer if it has a tokenizer."""

    def __init__(self, tokenizer: Any | None, before_first_token: Callable[[], None]) -> None:
        from transformers import TextStreamer

        self.times: list[float] = []  # of the prompt going in, and then of each token coming out
        self._before_first_token, self._printer = before_first_token, None
        if tokenizer is not None:
            self._printer = TextStreamer(tokenizer, skip_prompt=True, **DECODING)

    def put(self, tokens: Tensor) -> None:
        if len(self.times) == 1:
            self._before_first_token()
        self.times.append(time.perf_counter())
        if self._printer:
            self._printer.put(tokens)

    def end(self) -> None:
        if self._printer:
            self._printer.end()
