"""What decides a run's result: its settings, its model, and which rows it trains on."""

import hashlib
import json
import random
from collections import Counter
from typing import Any, NamedTuple

import torch

from .examples import Example, TooLong
from .rows import Row

MAX_TOKENS = 2048
_HELD_OUT_SHARE, _MOST_HELD_OUT = 10, 100  # one row in so many, up to so many


class Recipe(NamedTuple):
    """Each is a flag of `numbakern finetune`."""

    rank: int = 8
    alpha: float | None = None  # None is twice the rank
    learning_rate: float = 2e-4
    batch_size: int = 8
    epochs: float = 1.0
    steps: int | None = None  # in place of the epochs
    max_tokens: int | None = None  # None is MAX_TOKENS, or the model's context if that is less
    too_long: TooLong = "refuse"
    loss: str = "answers"
    raw: bool = False
    held_out: int | None = None
    seed: int = 0

    def as_flags(self) -> dict[str, Any]:
        return {f"--{name.replace('_', '-')}": value for name, value in self._asdict().items()}


def digest_of_rows(rows: list[Row]) -> str:
    """Not of their tokens, since some templates write today's date."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row.value, sort_keys=True, default=str).encode())
    return digest.hexdigest()


def digest_of_model(model: Any) -> str:
    """Of the first row of each tensor, which tells models apart wherever their files lie."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        stored = getattr(parameter, "codes0", parameter).detach()
        row = torch.atleast_1d(stored[(0,) * (stored.dim() - 1)])
        digest.update(row.clone().view(torch.uint8).numpy())
    return digest.hexdigest()


def split(rows: list[list[Example]], recipe: Recipe) -> tuple[list[Example], list[Example]]:
    """Examples to train on, and held-out ones. A row that occurs twice is never held out."""
    keys = [tuple(examples[-1].ids) for examples in rows]
    counts = Counter(keys)
    single = [number for number, key in enumerate(keys) if counts[key] == 1]
    if (count := recipe.held_out) is None:
        count = min(len(single) // _HELD_OUT_SHARE, _MOST_HELD_OUT)
    if count > (most := min(len(single), len(rows) - 1)):
        raise ValueError(f"--held-out is {count}, but DATA can spare only {most} rows; lower it")
    held = set(random.Random(recipe.seed).sample(single, count))
    trained = [example for n, row in enumerate(rows) if n not in held for example in row]
    return trained, [example for n in sorted(held) for example in rows[n]]
