"""Checking a model's own code against the decoder's reference, on a short input."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ...decoder import Attention, Block, Description, Turns, reference
from ..native import own_forward
from ..native.probing import check_close, one_of_each_kind

_STEPS, _TOKENS, _ROOM = (5, 1), 6, 8  # a prompt, then a token that reads the cache
_FIRST_LAYERS = 4  # are always probed, in case the code treats every other one differently, say


def _twin(module: Any) -> Any:
    """The same weights in other modules, whose hooks and caches we are free to change."""
    twin = object.__new__(type(module))
    vars(twin).update({k: v.copy() if isinstance(v, dict) else v for k, v in vars(module).items()})
    for name, child in module.named_children():
        setattr(twin, name, _twin(child))
    return twin


def _small_twin(model: Any, numbers: list[int], table: Tensor) -> Any:
    twin = _twin(model)
    twin.layers = nn.ModuleList(twin.layers[number] for number in numbers)
    twin.freqs_cis, twin.causal_mask = table, torch.ones(_ROOM, _ROOM, dtype=torch.bool).tril()
    twin.max_batch_size, twin.max_seq_length = 1, _ROOM
    for layer in twin.layers:
        cache = layer.attention.kv_cache
        shape = (1, layer.attention.n_local_heads, _ROOM, layer.attention.head_dim)
        cache.k_cache, cache.v_cache = cache.k_cache.new_zeros(2, *shape)
    return twin


def _run(twin: Any, ids: Tensor) -> tuple[dict[nn.Module, Tensor], Tensor]:
    """What each norm and each mixture was given, and the logits."""
    seen = defaultdict(list)
    for name, module in twin.named_modules():
        if name.endswith(("norm", "block_sparse_moe")):
            module.register_forward_pre_hook(lambda m, arguments: seen[m].append(arguments[0]))
    steps = zip(ids.split(_STEPS, 1), torch.arange(_TOKENS).split(_STEPS), strict=True)
    logits = torch.cat([own_forward(type(twin).forward)(twin, *step) for step in steps], 1)
    return {module: torch.cat(parts, 1) for module, parts in seen.items()}, logits


def _check_cache(cache: Any, block: Block, x: Tensor, whole: Description) -> None:
    assert isinstance(block.body, Attention)
    normed = reference.norm(x.float(), block.norm)
    keys, values = (
        reference.linear(normed, part).unflatten(-1, (-1, whole.head_dim)).transpose(1, 2)
        for part in (block.body.key, block.body.value)
    )
    keys = reference.rotate(keys, torch.arange(_TOKENS)[None], whole)
    check_close("the cache of keys", keys, cache.k_cache[:, :, :_TOKENS])
    check_close("the cache of values", values, cache.v_cache[:, :, :_TOKENS])


@torch.no_grad()
def probe(model: Any, description: Description) -> None:
    """Raises Unsupported if the embedding, a kind of layer, its cache or the head differs."""
    first = range(min(_FIRST_LAYERS, len(model.layers)))
    numbers = sorted({*first, *one_of_each_kind(description)})
    generator = torch.Generator().manual_seed(0)
    # Every channel turns far, so that a wrong pairing shows within a few tokens.
    angles = 6 * torch.rand(_ROOM, description.head_dim // 2, generator=generator)
    table = torch.stack([angles.cos(), angles.sin()], -1).to(model.freqs_cis.dtype)
    whole, twin = (
        description._replace(frequencies=Turns(table)),
        _small_twin(model, numbers, table),
    )
    # Small, so that adding to it loses no bit of what a block gives.
    x = (torch.randn(1, _TOKENS, whole.embedding.shape[1], generator=generator) / 64).to(
        whole.dtype
    )
    twin.tok_embeddings.weight = nn.Parameter(x[0].clone())
    positions = torch.arange(_TOKENS)[None]
    seen, logits = _run(twin, positions)

    norms = [norm for layer in twin.layers for norm in (layer.attention_norm, layer.ffn_norm)]
    streams = (seen[norm] for norm in (*norms, twin.norm))
    check_close("the embedding", x, before := next(streams))
    for layer, number in zip(twin.layers, numbers, strict=True):
        blocks = whole.blocks[2 * number : 2 * number + 2]
        _check_cache(layer.attention.kv_cache, blocks[0], before, whole)
        picks = layer.block_sparse_moe.route(seen[layer.block_sparse_moe])[0]

        def as_they_chose(logits: Tensor, count: int, picks: Tensor = picks) -> Tensor:
            return picks

        for block in blocks:
            ours = reference.block(
                before.float(), block, whole, positions, positions >= 0, as_they_chose
            )
            name, theirs = f"the {type(block.body).__name__} of layer {number}", next(streams)
            check_close(name, ours, theirs, before)
            before = theirs
    check_close(
        "the head", reference.linear(reference.norm(before.float(), whole.norm), whole.head), logits
    )
