"""Each family at its real widths in Q4_K_M, beside llama.cpp on the same file and the read limit.

A model of a few layers would be mostly its sampler, so both sides are given their tokens: ours
through `Decoder.step`, and llama.cpp through `llama_decode`. Set SHAPES to a pattern to pick some.
"""

import os
import re
from functools import partial

import torch

import numbakern
from bench import llama, real_sizes
from numbakern.decoder import Feed
from numbakern.speedtest.models import limits
from numbakern.speedtest.timing import OURS, Contender, Result, race, relative_error

SUITE, MEMORY = "Real widths in Q4_K_M, tokens/s", "A sequence of 2,048 tokens, MB"
NEW_TOKENS, FEW, PROMPT, DEPTH, SECONDS = 16, 8, 512, 2048, 1.5
ROOM = 4096  # for a deep sequence, which grows while it is being timed


class Ours:
    """With the methods of `llama.Llama`."""

    def __init__(self, decoder):
        self.decoder, self.cache = decoder, decoder.new_cache()

    @property
    def length(self):
        return self.cache.length

    def clear(self):
        self.cache.crop(0)

    def feed(self, rows, keeps_all=False):
        return self.decoder.step([Feed(rows[0], self.cache, len(rows[0]) if keeps_all else 1)])


def _fill(model, words, depth):
    model.clear()
    for start in range(0, depth, PROMPT):
        model.feed([words[start : min(start + PROMPT, depth)]])


def _decoding(model, words, depth):
    def run(turn):
        if not depth or model.length > ROOM - NEW_TOKENS:
            _fill(model, words, depth)
        for word in words[turn % 97 * NEW_TOKENS :][:NEW_TOKENS]:
            model.feed([[word]])

    _fill(model, words, depth)
    return Contender(run)


def _prompt(model, words):
    return Contender(lambda turn: _fill(model, words, PROMPT if turn else 32))


def _few(model, words):
    return Contender(lambda turn: _fill(model, words[turn % 97 * FEW :], FEW))


def _memory(name, path, decoder):
    """What each side allocates for it, when it comes in pieces of a prompt's size."""
    cache = decoder.new_cache()
    for cache.length in range(0, DEPTH, PROMPT):
        cache.reserve(PROMPT)
    for side, size in ((OURS, cache.nbytes), ("llama.cpp", llama.cache_bytes(path, DEPTH))):
        yield Result(MEMORY, name, DEPTH, side, value=size / 1e6)


def _race(name, path):
    decoder = numbakern.Engine(path).model.runner
    words = torch.randint(3, decoder.vocabulary, (DEPTH,)).tolist()
    models = {OURS: Ours(decoder)}
    models |= {peer: llama.Llama(path, ROOM, *setting) for peer, setting in llama.SETTINGS.items()}
    ours, *_, plain = models.values()
    logits = (torch.as_tensor(model.feed([words[:16]], keeps_all=True)) for model in (ours, plain))
    error = relative_error(next(logits), next(logits).double())

    entrants = {peer: partial(_prompt, model, words) for peer, model in models.items()}
    results = race(SUITE, f"{name}, prompt of {PROMPT}", PROMPT, entrants, SECONDS)
    results[0].error = error
    yield from results
    entrants = {peer: partial(_few, model, words) for peer, model in models.items()}
    yield from race(SUITE, f"{name}, prompt of {FEW}", FEW, entrants, SECONDS / 3)
    for depth in (0, DEPTH):
        entrants = {peer: partial(_decoding, model, words, depth) for peer, model in models.items()}
        entrants |= limits(decoder.description, depth, NEW_TOKENS)
        results = race(SUITE, f"{name}, decode at {depth}", NEW_TOKENS, entrants, SECONDS)
        yield from results
        # Whether repacking pays does not depend on the depth.
        best = min((r for r in results if r.contender in llama.SETTINGS), key=lambda r: r.seconds)
        repacks, _ = llama.SETTINGS[best.contender]
        models = {n: m for n, m in models.items() if llama.SETTINGS.get(n, [repacks])[0] == repacks}

    yield from _memory(name, path, decoder)


@torch.no_grad()
def beside_llama_cpp():
    for name in real_sizes.SHAPES:
        if re.search(os.environ.get("SHAPES", ""), name):
            with real_sizes.file_of(name) as path:
                yield from _race(name, path)
