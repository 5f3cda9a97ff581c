"""Choosing each token of one answer."""

from typing import NamedTuple

import torch
from torch import Tensor

from .defaults import Defaults
from .request import Request
from .sampling import Sampling, probabilities, sample


class Logprob(NamedTuple):
    """By the model's own distribution, before any bias, penalty, grammar or temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, in order


class Chooser:
    """`is_complete` once a grammar allows nothing further."""

    def __init__(self, request: Request, defaults: Defaults) -> None:
        self._request, self._defaults = request, defaults
        seed, guide = request.seed, request.prompt.guide
        self._random = None if seed is None else torch.Generator().manual_seed(int(seed))
        self._guide = guide.copy() if guide else None
        self._offsets: Tensor | None = None  # biases, less the penalties so far
        self._chosen: set[int] = set()
        self.logprobs: list[Logprob] = []
        self.is_complete = False

    def _offsets_for(self, logits: Tensor) -> Tensor:
        if self._offsets is None:
            banned = (token for token in self._defaults.banned if token < len(logits))
            bias = {**self._request.logit_bias, **dict.fromkeys(banned, -torch.inf)}
            with torch.inference_mode(False):  # the next step may be another thread's
                self._offsets = logits.new_zeros(len(logits), dtype=torch.float32)
            self._offsets[[*map(int, bias)]] = self._offsets.new_tensor(
                [*map(float, bias.values())]
            )
        return self._offsets

    def _draw(self, logits: Tensor, tokens: list[int]) -> int:
        sampling, cuts = self._request.sampling, self._defaults.last_cuts
        seen = None if sampling.repetition_penalty == 1 else torch.tensor(tokens)
        if cuts and sampling.temperature:
            logits, sampling = probabilities(logits, sampling, seen).log().float(), Sampling()
            for cut in cuts:
                logits = cut(None, logits[None])[0]
        return sample(logits, sampling, seen, self._random)

    def __call__(self, logits: Tensor, tokens: list[int]) -> int:
        """`tokens` are those of the prompt and of the answer so far."""
        request, scores = self._request, logits
        is_penalised = request.presence_penalty or request.frequency_penalty
        if is_penalised or request.logit_bias or self._defaults.banned:
            scores = scores + self._offsets_for(logits)
        if self._guide:
            scores = scores.masked_fill(self._guide.forbidden(), -torch.inf)
        token = self._draw(scores, tokens)
        if is_penalised:
            presence = request.presence_penalty * (token not in self._chosen)
            self._offsets_for(logits)[token] -= request.frequency_penalty + presence
            self._chosen.add(token)
        if self._guide and token not in self._defaults.ends:
            self.is_complete = self._guide.advance(token)
        if request.logprobs is not None:
            every = logits.float().log_softmax(0)
            values, best = every.topk(min(request.logprobs, len(every)))
            top = [*zip(best.tolist(), values.tolist(), strict=True)]
            self.logprobs.append(Logprob(token, float(every[token]), top))
        return token
