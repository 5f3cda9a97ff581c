"""What one answer is asked to be, and choosing each of its tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real

import torch
from torch import Tensor

from .defaults import Defaults
from .sampling import Sampling, probabilities, sample


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    sampling: Sampling
    seed: int | None = None  # None draws from torch's own generator
    stop: tuple[str, ...] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    marks: tuple[int, ...] = ()  # lengths within the prompt at which a later one is likely to part

    def check(self, vocabulary: int) -> None:
        if not self.prompt:
            raise ValueError("the prompt has no tokens; give the model some text")
        for name, tokens in (("the prompt", self.prompt), ("logit_bias", self.logit_bias)):
            for token in tokens:
                if not (isinstance(token, int | Integral) and 0 <= token < vocabulary):
                    raise ValueError(
                        f"{name} has token {token!r}, but the model knows {vocabulary}; use the "
                        "model's own tokenizer"
                    )
        if not all(isinstance(b, Real) and b < torch.inf for b in self.logit_bias.values()):
            raise ValueError("logit_bias must give each token a number below infinity")
        if not (
            self.seed is None or (isinstance(self.seed, int) and -(2**63) <= self.seed < 2**64)
        ):
            raise ValueError(f"seed is {self.seed!r}; give a whole number of 64 bits, or None")
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError("stop must be a text or a list of texts, none of them empty")


class Chooser:
    def __init__(self, request: Request, defaults: Defaults) -> None:
        self._sampling, self._last_cuts = request.sampling, defaults.last_cuts
        self._random = None if request.seed is None else torch.Generator().manual_seed(request.seed)
        bias = {**request.logit_bias, **dict.fromkeys(defaults.banned, -torch.inf)}
        self._biased, self._bias = torch.tensor([*bias]), torch.tensor([*map(float, bias.values())])

    def __call__(self, logits: Tensor, tokens: list[int]) -> int:
        """`tokens` are those of the prompt and of the answer so far."""
        sampling = self._sampling
        if len(self._biased):
            logits = logits.float().index_add(0, self._biased, self._bias.float())
        seen = None if sampling.repetition_penalty == 1 else torch.tensor(tokens)
        if self._last_cuts and sampling.temperature:
            logits, sampling = probabilities(logits, sampling, seen).log().float(), Sampling()
            for cut in self._last_cuts:
                logits = cut(None, logits[None])[0]
        return sample(logits, sampling, seen, self._random)
