"""Granite through `model.generate()`, beside llama.cpp on the same file and the read limit."""

import copy
import os
from functools import cache, partial

import torch

import numbakern
from bench import llama, text
from numbakern.decoder import Mixture
from numbakern.decoder.description import tensors_in
from numbakern.integrations.transformers.native.describe import describe
from numbakern.speedtest import probes
from numbakern.speedtest.timing import LIMIT, OURS, Contender, race, relative_error

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
KINDS = os.environ.get("KINDS", "Q8_0 Q4_0 Q4_K_M").split()
DEPTHS = [int(depth) for depth in os.environ.get("DEPTHS", "0 2048 8192").split()]
PROMPTS = [int(size) for size in os.environ.get("PROMPTS", "512 2048").split()]
INT8 = f"{OURS}, int8"
NEW_TOKENS, SEQUENCES = 32, 8
SPARE = 1024  # tokens by which a deep context may grow while it is being timed


def _generate(model, ids, new_tokens, past=None):
    """Its stop token is one that never comes, as llama.cpp's loop has none."""
    options = {"max_new_tokens": new_tokens, "eos_token_id": model.config.vocab_size}
    return model.generate(
        ids,
        do_sample=False,
        attention_mask=torch.ones_like(ids),
        cache=past,
        return_dict_in_generate=True,
        **options,
    )


def ours(model, rows, new_tokens, past=None):
    """A deep context is carried on from turn to turn, as in a chat. So is llama.cpp's."""
    state = [torch.tensor(rows), copy.deepcopy(past)]

    def run(_):
        output = _generate(model, state[0], new_tokens, state[1])
        state[0] = state[0] if past is None else output.sequences

    return Contender(run)


def theirs(path, setting, rows, new_tokens, state=None):
    room = len(rows[0]) + new_tokens + SPARE * bool(state)
    model = llama.Llama(path, room, *setting, len(rows))
    if state:
        model.restore(state())

    def run(_):
        if not state:
            model.clear()
        model.generate([rows[0][-1:]] if state else rows, new_tokens)

    return Contender(run)


def _limit(model, depth, new_tokens, streams):
    """What decoding reads: a few experts, others for each token; all else; and a 16-bit cache."""
    description, mixtures = describe(model), []
    always = list(tensors_in(description.head))
    for _, body, _ in description.blocks:
        if isinstance(body, Mixture):
            mixtures += [stack.split(body.chosen) for stack in tensors_in(body.experts)]
            always.append(body.router.weight)
        else:
            always += [
                *tensors_in(body),
                torch.ones(2 * depth * len(body.key.weight), dtype=torch.half),
            ]
    reads = [probes.reader([*always, *chosen], streams) for chosen in zip(*mixtures, strict=True)]
    return Contender(lambda _: [reads[token % len(reads)]() for token in range(new_tokens)])


def limits(model, depth, new_tokens):
    return {f"{LIMIT} {n} streams": partial(_limit, model, depth, new_tokens, n) for n in (1, 4)}


@torch.no_grad()
def beside_llama_cpp():
    int8, tokenizer = numbakern.load(NAME)
    words = text.tokens(tokenizer, 1, max(*DEPTHS, *PROMPTS) + 1)[0].tolist()

    # A cache's content does not bear on speed, so each side fills one for all the files.
    @cache
    def our_past(depth):
        return int8(torch.tensor([words[:depth]]), logits_to_keep=1)[1]

    @cache
    def their_past(depth, flash):
        model = llama.Llama(llama.granite("Q4_0"), depth, flash=flash)
        for start in range(0, depth, 2048):
            model.feed([words[start : min(start + 2048, depth)]])
        return model.save()

    for kind in KINDS:
        models = {OURS: numbakern.load(llama.granite(kind))[0]} | (
            {INT8: int8} if kind == "Q8_0" else {}
        )
        cases = {
            f"decode at {depth}": ([words[: depth + 1]], NEW_TOKENS, depth) for depth in DEPTHS
        }
        cases |= {f"prompt of {size}": ([words[:size]], 1, None) for size in PROMPTS}
        cases["eight at once"] = (
            [words[9 * i : 9 * i + 1] for i in range(SEQUENCES)],
            NEW_TOKENS,
            None,
        )
        for case, (rows, new_tokens, depth) in cases.items():
            past = our_past(depth) if depth else None
            entrants = {
                name: partial(ours, m, rows, new_tokens, past) for name, m in models.items()
            }
            for name, setting in llama.SETTINGS.items():
                state = partial(their_past, depth, setting[1]) if depth else None
                entrants[name] = partial(
                    theirs, llama.granite(kind), setting, rows, new_tokens, state
                )
            if depth is not None:
                entrants |= limits(models[OURS], depth, new_tokens)
            size = len(rows) * new_tokens if new_tokens > 1 else len(rows[0])
            results = race(f"Granite {kind}, tokens/s", case, size, entrants, 1.5)
            if case == f"prompt of {PROMPTS[0]}":  # its logits, against llama.cpp's
                peer = llama.Llama(llama.granite(kind), len(rows[0]))
                expected = torch.tensor(peer.feed(rows, keeps_all=True)).double()
                for result, model in zip(results, models.values(), strict=False):
                    result.error = relative_error(model(torch.tensor(rows)).logits, expected)
            yield from results
