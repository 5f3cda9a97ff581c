"""Drawing the next token, from the distribution that transformers' processors give.

scores = logits, with those of the tokens seen so far lowered by the repetition penalty
keep the top_k highest scores, and any that tie with the last of them
weights = exp((scores - max(scores)) / temperature)
keep the fewest highest scores that hold top_p of the weight; in a tie, the later tokens
keep the weights of at least min_p, and draw in proportion to them
"""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
import torch
from torch import Tensor

from ..runtime.scratch import borrow, give_back
from .drawing import LOWEST, draw, scratch_bytes


@dataclass(frozen=True)
class Sampling:
    """How to choose a token. The defaults draw from the model's own distribution."""

    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        for name, kind, low, high, wanted in (
            ("temperature", Real, 0, -LOWEST, "a number from 0 up"),
            ("top_k", Integral, 0, math.inf, "a whole number from 0 up"),
            ("top_p", Real, 0, 1, "a number from 0 to 1"),
            ("min_p", Real, 0, 1, "a number from 0 to 1"),
            ("repetition_penalty", Real, 1e-30, 1e30, "a number above 0"),
        ):
            value = getattr(self, name)
            if not (isinstance(value, kind) and low <= float(value) <= high):
                raise ValueError(f"{name} is {value!r}; give {wanted}")


def _check(name: str, value: Tensor, dtypes: tuple[torch.dtype, ...], wanted: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; give a tensor")
    if value.dim() != 1 or value.dtype not in dtypes or not value.is_cpu:
        raise ValueError(
            f"{name} is {list(value.shape)} of {value.dtype} on {value.device}; "
            f"give one row of {wanted} on the CPU"
        )


def _draw(
    logits: Tensor, sampling: Sampling, seen: Tensor | None, chance: float, with_shares: bool
) -> tuple[int, Tensor]:
    _check("logits", logits, (torch.float32, torch.bfloat16, torch.float16), "floats up to 32 bits")
    if not (vocabulary := logits.numel()):
        raise ValueError("logits is empty; give a score for each token")
    values, tokens = np.ascontiguousarray(logits.float().numpy(force=True)), np.empty(0, np.int64)
    if seen is not None and sampling.repetition_penalty != 1:
        _check("seen", seen, (torch.int64, torch.int32), "token ids")
        tokens = seen.numpy().astype(np.int64)  # a copy, which cannot change after the check
        if (unknown := tokens[(tokens < 0) | (tokens >= vocabulary)]).size:
            raise ValueError(f"seen has token {unknown[0]}, but there are {vocabulary} logits")
    settings = sampling.temperature, sampling.top_p, sampling.min_p, sampling.repetition_penalty
    numbers = np.array([tokens.size, chance, *settings], np.float64)
    shares = np.zeros(vocabulary if with_shares else 0, np.float32)
    scratch = borrow(scratch_bytes(vocabulary))
    token = draw(
        values.ctypes.data,
        tokens.ctypes.data,
        numbers.ctypes.data,
        shares.ctypes.data if with_shares else 0,
        int(min(sampling.top_k, vocabulary)),
        vocabulary,
        scratch.ctypes.data,
    )
    give_back(scratch)
    if token < 0:
        raise ValueError(
            "the logits hold NaN or +inf, or are all -inf; "
            "check the model's weights, or run it in float32"
        )
    return token, torch.from_numpy(shares)


def sample(
    logits: Tensor,
    sampling: Sampling,
    seen: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> int:
    """Draw a token from `logits` [vocabulary]. The repetition penalty applies to `seen` [tokens].

    It takes one number from `generator`, or from torch's own, so either's seed fixes the result.
    Raises ValueError if the logits hold NaN or +inf, or are all -inf.

    >>> sample(torch.tensor([0.0, 3.0, 1.0]), Sampling(temperature=0.7, top_p=0.5))
    1
    """
    chance = torch.rand((), dtype=torch.float64, device="cpu", generator=generator).item()
    return _draw(logits, sampling, seen, chance, with_shares=False)[0]


def probabilities(logits: Tensor, sampling: Sampling, seen: Tensor | None = None) -> Tensor:
    """The distribution [vocabulary] that `sample` draws from, in float64."""
    weights = _draw(logits, sampling, seen, 0.0, with_shares=True)[1].double()
    return weights / weights.sum()
