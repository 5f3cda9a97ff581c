"""Drawing one token, beside transformers' processors and `torch.multinomial`."""

from functools import partial

import torch
import transformers

from numbakern.engine.sampling import Sampling, sample
from numbakern.speedtest.timing import OURS, Contender, race

VOCABULARY = 150_000
CASES = {
    "temperature alone": Sampling(0.8),
    "top-k 50": Sampling(0.8, top_k=50),
    "top-p 0.9": Sampling(0.8, top_p=0.9),
    "min-p 0.05": Sampling(0.8, min_p=0.05),
    "all, with a penalty": Sampling(0.8, 50, 0.9, 0.05, 1.1),
}


def _ours(rows, sampling, seen):
    return Contender(lambda turn: sample(rows[turn % len(rows)], sampling, seen))


def _theirs(rows, sampling, seen):
    steps = (
        (transformers.RepetitionPenaltyLogitsProcessor, sampling.repetition_penalty, 1),
        (transformers.TemperatureLogitsWarper, sampling.temperature, 1),
        (transformers.TopKLogitsWarper, sampling.top_k, 0),
        (transformers.TopPLogitsWarper, sampling.top_p, 1),
        (transformers.MinPLogitsWarper, sampling.min_p, 0),
    )
    process = transformers.LogitsProcessorList(
        kind(value) for kind, value, off in steps if value != off
    )
    return Contender(
        lambda turn: process(seen[None], rows[turn % len(rows)][None]).softmax(-1).multinomial(1)
    )


def one_token(seconds=1.0):
    torch.manual_seed(0)
    rows, seen = list(torch.randn(4, VOCABULARY) * 3), torch.randint(VOCABULARY, (1000,))
    for case, sampling in CASES.items():
        entrants = {
            name: partial(build, rows, sampling, seen)
            for name, build in ((OURS, _ours), ("transformers", _theirs))
        }
        yield from race("Sampling", case, VOCABULARY, entrants, seconds)
