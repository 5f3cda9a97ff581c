"""Trying the user's own code against the decoder, on a short input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..native import Unsupported
from ..subclassing import own_class

_STEPS, _TOKENS, _ROOM = (5, 1), 6, 8  # a prompt, then a token that reads the cache
_LAYERS = 4  # in case the code treats every other one differently, say
_TOLERANCE = 1e-3  # both sides are in float32, and round no activation


def _twin(module: Any) -> Any:
    """The same int8 weights in other modules, with float32 copies of all else."""
    twin = object.__new__(own_class(module))
    vars(twin).update({k: v.copy() if isinstance(v, dict) else v for k, v in vars(module).items()})
    for name, child in module.named_children():
        setattr(twin, name, _twin(child))
    if hasattr(twin, "activation_dtype"):
        twin.activation_dtype = None
    return twin


def _small_twin(model: Any) -> Any:
    twin, random = _twin(model), torch.Generator().manual_seed(0)
    twin.layers, attention = twin.layers[:_LAYERS], twin.layers[0].attention
    # Small, so that what the layers add to it shows. The head has as many rows.
    rows = torch.randn(2, _TOKENS, attention.dim, generator=random, dtype=torch.float32) / 64
    twin.tok_embeddings.weight, twin.output = nn.Parameter(rows[0]), nn.Linear(1, 1, False, "meta")
    twin.output.weight = nn.Parameter(rows[1])
    for module in twin.modules():
        for name, weight in [*module.named_parameters(recurse=False)]:
            if type(weight) is nn.Parameter:
                setattr(module, name, nn.Parameter(weight.float()))
    # Every channel turns far, so that a wrong pairing shows within a few tokens.
    angles = 6 * torch.rand(_ROOM, attention.head_dim // 2, generator=random, dtype=torch.float32)
    twin.freqs_cis = torch.stack([angles.cos(), angles.sin()], -1)
    twin.causal_mask = torch.ones(_ROOM, _ROOM, dtype=torch.bool).tril()
    twin.max_batch_size, twin.max_seq_length = 1, _ROOM
    return twin


def _results(twin: Any, forward: Callable[..., torch.Tensor]) -> dict[str, torch.Tensor]:
    attention, caches = twin.layers[0].attention, [each.attention.kv_cache for each in twin.layers]
    shape = (2, len(caches), 1, attention.n_local_heads, _ROOM, attention.head_dim)
    keys, values = torch.zeros(shape, dtype=torch.float32)
    for cache, own_keys, own_values in zip(caches, keys, values, strict=True):
        cache.k_cache, cache.v_cache = own_keys, own_values
    logits = [forward(part[None], part) for part in torch.arange(_TOKENS).split(_STEPS)]
    return {
        "the cache of keys": keys,
        "the cache of values": values,
        "the result": torch.cat(logits, 1),
    }


@torch.no_grad()
def try_out(model: Any, native: Callable[[Any], Callable[..., torch.Tensor]]) -> None:
    """Raises Unsupported unless `native(model)` computes what the model's own forward does."""
    twin = _small_twin(model)
    ours, theirs = (
        _results(twin, native(twin)),
        _results(twin, lambda *x: type(twin).forward(twin, *x)),
    )
    for name, expected in theirs.items():
        if not (ours[name] - expected).norm() <= _TOLERANCE * expected.norm():
            raise Unsupported(f"the model's code makes {name} otherwise than the decoder")
