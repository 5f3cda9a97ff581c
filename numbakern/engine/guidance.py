"""Which tokens a grammar allows next, by llguidance."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.tokenizer import Tokenizer

try:
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
except ImportError:
    raise ImportError(
        'enforcing JSON or a call needs llguidance; pip install "numbakern[serve]"'
    ) from None


class Guide:
    """One answer's way through a grammar."""

    def __init__(self, matcher: Any, ends: list[int]) -> None:
        self._matcher, self._ends = matcher, ends

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._ends)

    def check(self, subject: str = "the schema") -> None:
        if error := self._matcher.get_error():
            reason = error.strip().splitlines()[0]
            raise ValueError(f"{subject} cannot be enforced: {reason}; simplify the schema")

    def forbidden(self) -> Tensor:
        """A mask of the vocabulary."""
        may_end = self._matcher.is_accepting()
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[:-1] == 0
        self.check()
        mask[self._ends] = not may_end
        return torch.from_numpy(mask)

    def advance(self, token: int) -> bool:
        """Returns whether the grammar is complete, and allows nothing further."""
        self._matcher.consume_token(token)
        self.check()
        return self._matcher.is_stopped()


class Vocabulary:
    """Each token's bytes, for llguidance. Its own end token comes after all of the model's."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Collection[int]) -> None:
        self._ends = [token for token in ends if 0 <= token < size]
        spelled = [*map(tokenizer.spell, range(size)), b""]
        no_text = {*tokenizer.specials, *ends, *(t for t, data in enumerate(spelled) if not data)}
        self.tokens = [b"<[%d]>" % t if t in no_text else data for t, data in enumerate(spelled)]
        self.special_token_ids = [token for token in no_text if 0 <= token <= size]
        self.eos_token_id = size
        self._single = {data[0]: t for t, data in enumerate(self.tokens) if len(data) == 1}
        self._theirs = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, data: bytes) -> list[int]:
        """llguidance wants a way to encode, though it has no use for one where it forces none."""
        return [self._single[byte] for byte in data if byte in self._single]

    def guide(self, grammar: str, subject: str) -> Guide:
        """Raises ValueError, which names `subject`, for a schema that llguidance cannot enforce."""
        limits = LLParserLimits(verbose_errors=False)
        guide = Guide(LLMatcher(self._theirs, grammar, log_level=0, limits=limits), self._ends)
        guide.check(subject)
        return guide
