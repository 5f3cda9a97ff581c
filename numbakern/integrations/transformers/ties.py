"""An int8 head and the embedding that it is tied to, which are one weight.

A state dict or a checkpoint of version 1 has them as two: the head's codes, and float rows.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...quantized.linear import Dense
from ...quantized.tensor import QuantizedWeight
from ...quantized.weights import QUANTISE_ELEMENTS

_HOOK = "_numbakern_rows_hook"  # on an embedding: the handle of `_save_rows`


def holders(model: nn.Module, weight: Tensor) -> list[str]:
    """The names under which the model holds this very parameter."""
    return [name for name, p in model.named_parameters(remove_duplicate=False) if p is weight]


def _save_rows(embedding: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    entry = state.get(key := f"{prefix}weight")
    if isinstance(entry, QuantizedWeight) and not isinstance(entry, nn.Parameter):  # or keep_vars
        state[key] = entry[torch.arange(len(entry), device=entry.device)]


def share(model: nn.Module, old: Tensor, new: Tensor) -> None:
    """Give the head's int8 weight to every module that holds `old`."""
    for name in holders(model, old):
        owner, _, key = name.rpartition(".")
        setattr(module := model.get_submodule(owner), key, new)
        if not isinstance(module, Dense) and _HOOK not in vars(module):
            vars(module)[_HOOK] = module.register_state_dict_post_hook(_save_rows)


def forget(model: nn.Module) -> None:
    """Take the hooks from a model that is float again."""
    for module in model.modules():
        if handle := vars(module).pop(_HOOK, None):
            handle.remove()


def joined(head: Any, embedding: Tensor) -> QuantizedWeight | None:
    """The one weight that gives both ends their values, or None if they were changed apart.

    Older checkpoints hold the embedding as it was before rounding, and its look-ups keep that.
    """
    if head.shape != embedding.shape or head.is_transposed:
        return None
    height, is_rounded = max(QUANTISE_ELEMENTS // head.shape[1], 1), True
    for start in range(0, len(head), height):
        rows = slice(start, start + height)
        steps, given = head.scales0[rows, None].float(), embedding.detach()[rows]
        values = head.codes0[rows] * steps
        if not ((given - values).abs() <= steps).all():
            return None
        is_rounded = is_rounded and bool((given == values.to(given.dtype)).all())
    with torch.no_grad():
        return head.replace(unrounded=None if is_rounded else embedding.clone())
