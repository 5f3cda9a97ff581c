"""Checking each kind of layer against the model's own, in case its code is not what we read."""

import threading
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....decoder import Attention, Block, Description, reference
from ...native import Unsupported
from ...native.probing import TOLERANCES, check_close, one_of_each_kind
from .describe import feed_forward_of, layers_of

_POSITIONS = (0, 1, 7, 100)


def _run_theirs(model: Any, layer: Any, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Any]:
    """The stream after attention, and after the whole layer, and the experts that it chose."""
    seen, thread = {}, threading.get_ident()

    def note(name: str, _: Any, arguments: tuple[Any, ...]) -> None:
        if threading.get_ident() == thread:
            seen[name] = arguments

    watched = {"middle": layer.post_attention_layernorm}
    if hasattr(mlp := feed_forward_of(layer), "experts"):
        watched["experts"] = mlp.experts
    causal = x.new_full((1, 1, len(_POSITIONS), len(_POSITIONS)), -torch.inf).triu(1)
    with ExitStack() as stack:
        for name, module in watched.items():
            stack.enter_context(module.register_forward_pre_hook(partial(note, name)))
        turns = model.model.rotary_emb(x, positions)
        after = layer(x, attention_mask=causal, position_embeddings=turns)
    return seen["middle"][0], after, seen["experts"][1] if "experts" in seen else None


def _check_layer(model: Any, number: int, blocks: tuple[Block, ...], whole: Description) -> None:
    tolerance, generator = TOLERANCES[whole.dtype], torch.Generator().manual_seed(0)
    shape = (1, len(_POSITIONS), whole.embedding.shape[1])
    # Small, so that adding to it loses no bit of what a block gives.
    x = (torch.randn(shape, generator=generator, dtype=torch.float32) / 64).to(whole.dtype)
    positions = torch.tensor([_POSITIONS])
    middle, after, picks = _run_theirs(model, layers_of(model)[number], x, positions)

    def as_they_chose(logits: Tensor, count: int) -> Tensor:
        theirs, best = picks.view(*shape[:2], count), reference.best(logits, count)
        shortfall = logits.gather(-1, best).amin(-1) - logits.gather(-1, theirs).amin(-1)
        if not (shortfall <= tolerance * logits.abs().amax(-1)).all():
            raise Unsupported(f"the router of layer {number} chooses otherwise than the decoder")
        return theirs

    everything = torch.ones(shape[:2], dtype=torch.bool)
    for block, before, theirs in zip(blocks, (x, middle), (middle, after), strict=True):
        if isinstance(block.body, Attention):
            block = block._replace(body=block.body._replace(window=None))
        ours = reference.block(before, block, whole, positions, everything, as_they_chose)
        check_close(f"the {type(block.body).__name__} of layer {number}", ours, theirs, before)


@torch.no_grad()
def probe(model: Any, description: Description) -> None:
    """Raises Unsupported if a layer differs. Windows lie in the mask, which this does not reach."""
    for number, blocks in one_of_each_kind(description).items():
        _check_layer(model, number, blocks, description)
