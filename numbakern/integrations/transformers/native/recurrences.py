"""States other than keys and values, to and from the layers of transformers' `DynamicCache`.

transformers overwrites these in place, so the delta net's memory is simply shared. The others have
another layout there, and are small enough to copy.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ....decoder.blocks.convolution import History
from ....decoder.blocks.delta_net import Memory
from ....decoder.blocks.indexer import Pending, Pooled
from ....decoder.blocks.ngrams import LastTokens
from ....runtime.tensors import is_plain
from ...native import Unsupported

# What a `LinearAttentionLayer` may stand for, the longest first, and its `state_idx` for each.
OF_LINEAR_LAYERS: dict[tuple[type, ...], tuple[int, ...]] = {
    (LastTokens, History, History, Memory): (2, 1, 0, 0),
    (History, Memory): (0, 0),
    (History,): (0,),
}
_INDEXER = "indexer"


def _usable(tensor: Any, *shape: int) -> Tensor:
    if not (isinstance(tensor, Tensor) and is_plain(tensor) and tensor.shape == shape):
        raise Unsupported("the cache has another shape, or lies on another device")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise Unsupported("the cache needs a gradient")
    return tensor.detach()


def _slots(states: list[Any]) -> Iterator[tuple[Any, int]]:
    return zip(states, OF_LINEAR_LAYERS[tuple(map(type, states))], strict=True)


def take_linear(layer: Any, states: list[Any]) -> None:
    """From a layer that has seen some tokens."""
    for state, slot in _slots(states):
        shape = state.values.shape
        if isinstance(state, Memory):
            state.values = _usable(layer.recurrent_states[slot], *shape).float().contiguous()
        elif isinstance(state, LastTokens):
            state.values.copy_(_usable(layer.conv_states[slot], *shape) - state.end)
        else:  # their first convolution also keeps a token that it never reads again
            spare = int(slot == 0)
            held = _usable(layer.conv_states[slot], shape[0], shape[2], shape[1] + spare)
            state.values.copy_(held[..., spare:].mT)


def show_linear(layer: Any, states: list[Any], length: int, dtype: torch.dtype) -> None:
    for state, slot in _slots(states):
        if isinstance(state, Memory):
            layer.recurrent_states[slot] = state.values
            layer.is_recurrent_states_initialized[slot] = True
            continue
        if isinstance(state, LastTokens):
            shown = state.values + state.end
        else:
            shown = functional.pad(state.values.mT.to(dtype), (int(slot == 0), 0)).contiguous()
        if not layer.is_conv_states_initialized[slot]:
            layer.lazy_initialization(conv_states=shown, state_idx=slot)
        layer.conv_states[slot], layer.has_previous_state[slot] = shown, True
    layer.cumulative_length_linear = torch.tensor(length, device="cpu")


def take_indexer(layer: Any, pending: Pending, pooled: Pooled, length: int) -> None:
    """Their tail has each cosine and sine twice."""
    (batch, group, size), width = pending.values.shape, pooled.keys.shape[2]
    tail = _usable(layer.compression_tails.get(_INDEXER), batch, group, 2 * size - width)
    turns = tail[..., width:].unflatten(-1, (2, 2, -1))[..., 0, :].flatten(-2)
    pending.values.copy_(torch.cat([tail[..., :width], turns], -1))
    keys, whole = layer.compressed_states.get(_INDEXER), length // group
    pooled.hold(_usable(keys if keys is None else keys[:, :whole], batch, whole, width), whole)


def show_indexer(
    layer: Any, pending: Pending, pooled: Pooled, length: int, dtype: torch.dtype
) -> None:
    keys, turns = pending.values.tensor_split([pooled.keys.shape[2]], -1)
    cosines, sines = turns.chunk(2, -1)
    tail = torch.cat([keys, cosines, cosines, sines, sines], -1)
    layer.compression_tails[_INDEXER] = tail.to(dtype)
    layer.compressed_states[_INDEXER] = pooled.keys[:, : -(-length // pooled.group)].to(dtype)
