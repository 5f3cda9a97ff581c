"""Granite through `model.generate()`, beside llama.cpp on the same file and the read limit."""

import os
from contextlib import ExitStack
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import torch

import numbakern
from bench import llama, released, text
from numbakern.integrations.transformers.native import description_of
from numbakern.speedtest import models as shared
from numbakern.speedtest.models import generating
from numbakern.speedtest.timing import OURS, Contender, race, relative_error

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
KINDS = os.environ.get("KINDS", "Q8_0 Q4_0 Q4_K_M").split()
DEPTHS = [int(depth) for depth in os.environ.get("DEPTHS", "0 2048 8192").split()]
PROMPTS = [int(size) for size in os.environ.get("PROMPTS", "512 2048").split()]
INT8 = f"{OURS}, int8"
RELEASED = f"{INT8} at {released.COMMIT}"
NEW_TOKENS, DEEP_TOKENS, BATCH_TOKENS, SEQUENCES = 32, 16, 12, 8
SHORT = shared.WARM_UP_TOKENS  # every depth is a multiple
SPARE = 1024  # tokens by which a deep context may grow while it is being timed


class Case(NamedTuple):
    name: str
    rows: list[list[int]]
    new_tokens: int
    depth: int | None = None  # of the cache that decoding starts from
    like: str | None = None  # a shorter case with the same matrix products


def theirs(path, setting, rows, new_tokens, state=None):
    """As `generating`."""
    room = len(rows[0]) + new_tokens + SPARE * bool(state)
    model = llama.Llama(path, room, *setting, len(rows))
    if state:
        model.restore(state())

    def run(turn):
        if state:
            model.generate([rows[0][-1:]], new_tokens)
        else:
            model.clear()
            model.generate(rows if turn else [row[:SHORT] for row in rows], new_tokens)

    return Contender(run)


def limits(model, depth, new_tokens):
    return shared.limits(description_of(model), depth, new_tokens)


def _cases(words):
    for depth in DEPTHS:
        count, like = (DEEP_TOKENS, "decode at 0") if depth else (NEW_TOKENS, None)
        yield Case(f"decode at {depth}", [words[: depth + 1]], count, depth, like)
    for size in PROMPTS:
        yield Case(f"prompt of {size}", [words[:size]], 1, like=f"prompt of {PROMPTS[0]}")
    yield Case("eight at once", [[word] for word in words[::9][:SEQUENCES]], BATCH_TOKENS)


def _settings(earlier):
    """Whether repacking pays does not depend on the length, so a shorter case's results say."""
    if not (timed := [r for r in earlier if r.contender in llama.SETTINGS and r.seconds]):
        return llama.SETTINGS
    repacks, _ = llama.SETTINGS[min(timed, key=lambda r: r.seconds).contender]
    return {name: setting for name, setting in llama.SETTINGS.items() if setting[0] == repacks}


def _compare(results, models, path, rows):
    """Our logits, against llama.cpp's."""
    peer = llama.Llama(path, len(rows[0]))
    expected = torch.tensor(peer.feed(rows, keeps_all=True)).double()
    for result in results:
        if model := models.get(result.contender):
            result.error = relative_error(model(torch.tensor(rows)).logits, expected)


@torch.no_grad()
def beside_llama_cpp():
    int8, tokenizer = numbakern.load(NAME)
    words = text.tokens(tokenizer, 1, max(*DEPTHS, *PROMPTS, SHORT) + 1)[0].tolist()

    # A cache's content does not bear on speed, so each side repeats a short one for all the files.
    def our_past(depth):
        past = int8(torch.tensor([words[:SHORT]]), logits_to_keep=1)[1]
        for layer in past.layers:
            layer.keys, layer.values = (
                t.tile(depth // SHORT, 1) for t in (layer.keys, layer.values)
            )
        return {"cache": past}

    @cache
    def their_past(depth, flash):
        return llama.repeated(llama.granite("Q4_0"), words[:SHORT], depth // SHORT, flash)

    def before_the_decoder(rows):
        prompt = released_int8()
        return Contender(lambda turn: prompt(rows if turn else [rows[0][:SHORT]]))

    for kind in KINDS:
        path, results = llama.granite(kind), {}
        models = {OURS: numbakern.load(path)[0]} | ({INT8: int8} if kind == "Q8_0" else {})
        with ExitStack() as stack:
            released_int8 = cache(partial(stack.enter_context, released.prompted(NAME)))
            for name, rows, new_tokens, depth, like in _cases(words):
                past = our_past(depth) if depth else None
                entrants = {
                    n: partial(generating, m, rows, new_tokens, past) for n, m in models.items()
                }
                if INT8 in models and new_tokens == 1:
                    entrants[RELEASED] = partial(before_the_decoder, rows)
                for peer, setting in _settings(results.get(like, ())).items():
                    state = partial(their_past, depth, setting[1]) if depth else None
                    entrants[peer] = partial(theirs, path, setting, rows, new_tokens, state)
                if depth is not None:
                    entrants |= limits(models[OURS], depth, new_tokens)
                size = len(rows) * new_tokens if new_tokens > 1 else len(rows[0])
                results[name] = race(f"Granite {kind}, tokens/s", name, size, entrants, 1)
        _compare(results[f"prompt of {PROMPTS[0]}"], models, path, [words[:SHORT]])
        yield from chain(*results.values())
