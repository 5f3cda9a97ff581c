"""What one answer is asked to be."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from .prompts import Prompt
from .sampling import Sampling

MAX_LOGPROBS = 20
_LARGEST = 1e30  # of a bias or a penalty, so that float32 holds the logit that results


class ContextError(ValueError):
    """A prompt is longer than the context allows."""


def check_count(name: str, value: Any, least: int) -> None:
    if not _is_within(value, Integral, least, math.inf):
        raise ValueError(f"{name} is {value!r}; give a whole number from {least} up")


def _is_within(value: Any, kind: type, low: float, high: float) -> bool:
    return isinstance(value, kind) and low <= value <= high  # type: ignore[operator]


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    max_new_tokens: int
    sampling: Sampling
    seed: int | None = None  # None draws from torch's own generator
    stop: tuple[str, ...] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each one

    def check(self, vocabulary: int) -> None:
        if not self.prompt.tokens:
            raise ValueError("the prompt has no tokens; give the model some text")
        biases = self.logit_bias.values() if isinstance(self.logit_bias, Mapping) else [None]
        if not all(_is_within(bias, Real, -math.inf, _LARGEST) for bias in biases):
            raise ValueError(f"logit_bias must give each token a number up to {_LARGEST}")
        for name, tokens in (("the prompt", self.prompt.tokens), ("logit_bias", self.logit_bias)):
            for token in tokens:
                if not (isinstance(token, int | Integral) and 0 <= token < vocabulary):
                    raise ValueError(
                        f"{name} has token {token!r}, but the model knows {vocabulary}; use the "
                        "model's own tokenizer"
                    )
        for name in ("presence_penalty", "frequency_penalty"):
            if not _is_within(value := getattr(self, name), Real, -_LARGEST, _LARGEST):
                raise ValueError(f"{name} is {value!r}; give a number, usually from -2 to 2")
        if not (self.seed is None or _is_within(self.seed, Integral, -(2**63), 2**64 - 1)):
            raise ValueError(f"seed is {self.seed!r}; give a whole number of 64 bits, or None")
        if not (self.logprobs is None or _is_within(self.logprobs, Integral, 0, MAX_LOGPROBS)):
            raise ValueError(f"logprobs is {self.logprobs!r}; give 0 to {MAX_LOGPROBS}, or None")
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError("stop must be a text or a list of texts, none of them empty")
