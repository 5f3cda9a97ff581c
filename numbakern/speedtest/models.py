"""A whole model through `generate()`, and the limit of reading what each token needs."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from ..decoder import Description, Mixture, set_enabled
from ..decoder.description import tensors_in
from ..decoder.states.keys import KeysAndValues
from ..runtime.tensors import span
from . import probes
from .timing import LIMIT, OURS, Contender, Result, race

WARM_UP_TOKENS = 128  # of a prompt, which reach nearly all the experts
NEW_TOKENS, PROMPT, SECONDS = 16, 512, 3
MODULES = f"{OURS}, without the decoder"


def generating(
    model: Any, rows: list[list[int]], new_tokens: int, past: dict[str, Any] | None = None
) -> Contender:
    """A cache, which `past` gives by its keyword, is carried on from turn to turn, as in a chat.

    Turn 0 only warms up, so it does with the start of a long prompt.
    """
    ids, past = torch.tensor(rows), copy.deepcopy(past)
    never = model.config.get_text_config().vocab_size  # as a stop token
    options = {"max_new_tokens": new_tokens, "eos_token_id": never, "do_sample": False}

    def run(turn: int) -> None:
        nonlocal ids
        given = ids if turn or past is not None else ids[:, :WARM_UP_TOKENS]
        mask = torch.ones_like(given)
        sequences = model.generate(given, attention_mask=mask, **past or {}, **options)
        ids = ids if past is None else sequences

    return Contender(run)


def _weights(part: Any, token: int) -> Iterator[Tensor]:
    """What a token reads of it. Each takes other experts than the one before."""
    if isinstance(part, Mixture):
        for stack in (layer.weight for layer in part.experts[:3]):
            for e in range(token * part.chosen, (token + 1) * part.chosen):
                yield from tensors_in(stack[e % len(stack)])
    if not isinstance(part, tuple):
        yield from tensors_in(part)
        return
    for name, member in zip(getattr(part, "_fields", repeat("")), part, strict=False):
        if name not in ("embedding", "table", "experts"):
            yield from _weights(member, token)


def _state(state: Any, depth: int) -> Tensor:
    if not isinstance(state, KeysAndValues):
        return torch.ones(state.nbytes // 4)
    width = state.keys.shape[1] * (state.keys.shape[3] + state.values.shape[3])
    return torch.ones(min(depth, state.window or depth) * width, dtype=torch.half)


def _limit(model: Description, depth: int, new_tokens: int, streams: int) -> Contender:
    states, reads = [_state(state, depth) for state in model.states(1, torch.half)], []
    for token in range(new_tokens):
        once = {t.data_ptr(): t for t in (*_weights(model, token), *states) if t.numel() <= span(t)}
        reads.append(probes.reader([*once.values()], streams))
    return Contender(lambda _: [read() for read in reads])


def limits(model: Description, depth: int, new_tokens: int) -> dict[str, Callable[[], Contender]]:
    return {f"{LIMIT} {n} streams": partial(_limit, model, depth, new_tokens, n) for n in (1, 4)}


def _without_decoder(build: Callable[[], Contender]) -> Contender:
    inner = build().run

    def run(turn: int) -> None:
        set_enabled(False)
        try:
            inner(turn)
        finally:
            set_enabled(True)

    return Contender(run)


@torch.no_grad()
def _race(model: Any, description: Description | None, size: int, decodes: bool) -> list[Result]:
    generator = torch.Generator().manual_seed(0)
    vocabulary = model.config.get_text_config().vocab_size
    ids = torch.randint(vocabulary, (1, size + decodes), generator=generator)
    past = None
    if decodes and size:
        output = model(ids[:, :-1], use_cache=True, logits_to_keep=1)
        past = {name: value for name, value in output.items() if name != "logits"}
    ours = partial(generating, model, ids.tolist(), NEW_TOKENS if decodes else 1, past)
    entrants: dict[str, Callable[[], Contender]] = {OURS: ours}
    if description:
        entrants[MODULES] = partial(_without_decoder, ours)
        entrants |= limits(description, size, NEW_TOKENS) if decodes else {}
    case, tokens = (f"decode at {size}", NEW_TOKENS) if decodes else (f"prompt of {size}", size)
    return race("Your model, tokens/s", case, tokens, entrants, SECONDS)


def races(
    model: Any, description: Description | None, depths: Sequence[int], prompt: int
) -> list[Callable[[], list[Result]]]:
    """`description` is None for a model that does not run on the decoder."""
    decoding = [partial(_race, model, description, depth, True) for depth in depths]
    return [*decoding, partial(_race, model, description, prompt, False)]
