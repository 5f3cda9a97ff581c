"""A conversation's messages as tokens, and the cache that its turns share."""

import re
import uuid
from typing import Any

import torch

from . import sampling

Message = dict[str, str]


def encode(tokenizer: Any, messages: list[Message]) -> list[int]:
    """The tokens that ask for an answer. A special token that a message spells out stays text."""
    specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    pattern = "|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)"
    fence = uuid.uuid4().hex
    fenced = [
        message | {"content": re.sub(pattern, rf"{fence}\g<0>{fence}", message["content"])}
        for message in messages
    ]
    text = tokenizer.apply_chat_template(fenced, add_generation_prompt=True, tokenize=False)
    return [
        token
        for i, piece in enumerate(text.split(fence))
        for token in tokenizer.encode(
            piece, add_special_tokens=False, split_special_tokens=i % 2 == 1
        )
    ]


def _cropped(cache: Any, length: int) -> Any:
    """The cache of the first `length` tokens, or None if this one cannot go back that far."""
    if (excess := cache.get_seq_length() - length) > 0:
        if not getattr(cache, "is_croppable", False):
            return None
        try:
            cache.crop(-excess)
        except (RuntimeError, ValueError):  # as from a sliding window that has moved on
            return None
    return cache if cache.get_seq_length() == length else None


class Continuer:
    """Continues one sequence after another, reusing what each shares with the one before.

    A template may rewrite earlier turns, and an answer's text may come back as other tokens, so
    only the tokens themselves tell how much of the cache still holds.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = None
        self._cached: list[int] = []
        self._keyword = "cache"

    def __call__(self, tokens: list[int], **options: Any) -> list[int]:
        cache, self._cache = self._cache, None  # a call that fails leaves it half written
        shared, most = 0, min(len(self._cached), len(tokens) - 1)  # the last one gives the logits
        while shared < most and tokens[shared] == self._cached[shared]:
            shared += 1
        with torch.inference_mode():
            cache = _cropped(cache, shared) if cache is not None and shared else None
        if cache is not None:
            options[self._keyword] = cache
        output = sampling.generate(
            self._model,
            torch.tensor([tokens]),
            use_cache=True,
            cache_implementation=None,  # a static one would be too short for the next turn
            return_dict_in_generate=True,
            **options,
        )
        self._keyword = "cache" if "cache" in output else "past_key_values"  # its older name
        sequence, cache = output.sequences[0].tolist(), output.get(self._keyword)
        try:
            self._cache, self._cached = cache, sequence[: cache.get_seq_length()]
        except (AttributeError, ValueError):  # a recurrent model's state has no length
            self._cached = []
        return sequence[len(tokens) :]
