"""Decoding with two layers of gpt-fast's int8 Mixtral: converted, and compiled as it is."""

import copy
from functools import partial

import torch

from numbakern.integrations.gpt_fast import convert, which_path
from numbakern.speedtest.timing import OURS, Contender, race, relative_error
from synthetic.gpt_fast import Mixtral

# The vocabulary is small, so that the head weighs about as little as it does beside 32 layers.
SIZES = {
    "dim": 4096,
    "intermediate_size": 14336,
    "n_head": 32,
    "n_local_heads": 8,
    "vocab_size": 2048,
}
NEW_TOKENS = 8


def _sharing_weights(model):
    other = copy.deepcopy(model, {id(tensor): tensor for tensor in model.buffers()})
    other.setup_caches(1, NEW_TOKENS)
    return other


def _decode(model, turn):
    """Each token is another, so that it goes to other experts."""
    ids = (turn * NEW_TOKENS + torch.arange(NEW_TOKENS)) % model.config.vocab_size
    steps = enumerate(ids.tolist())
    return torch.cat([model(torch.tensor([[token]]), torch.tensor([at])) for at, token in steps])


def _contender(model, expected):
    return Contender(partial(_decode, model), lambda: relative_error(_decode(model, 0), expected))


@torch.no_grad()
def beside_the_compiler(sizes=SIZES):
    torch.manual_seed(0)
    model = Mixtral(**sizes).bfloat16().eval()
    expected = _decode(convert(_sharing_weights(model)).float(), 0).double()
    ours = convert(_sharing_weights(model))
    if (path := which_path(ours)) != "the native decoder":
        raise RuntimeError(f"the converted model runs on {path}")
    entrants = {OURS: partial(_contender, ours, expected)}
    for name, tuning in (("gpt-fast compiled", False), ("gpt-fast compiled and tuned", True)):
        options = {"coordinate_descent_tuning": tuning, "assert_indirect_indexing": False}
        peer = torch.compile(_sharing_weights(model), fullgraph=True, options=options)
        entrants[name] = partial(_contender, peer, expected)
    suite = "Two layers of gpt-fast's int8 Mixtral, tokens/s"
    yield from race(suite, "decode at 0", NEW_TOKENS, entrants, 3)
