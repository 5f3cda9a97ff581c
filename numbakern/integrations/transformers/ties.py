"""An int8 head and the embedding that it is tied to, which are one weight.

A state dict or a checkpoint of version 1 has them as two: the head's codes, and float rows.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ...quantized.linear import Dense
from ...quantized.tensor import QuantizedWeight
from ...quantized.weights import QUANTISE_ELEMENTS
from ...runtime.tensors import FLOAT_DTYPES
from . import _compat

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
    # The file may have held the head's values in a narrower dtype than they were loaded in.
    height, exact_in = max(QUANTISE_ELEMENTS // head.shape[1], 1), [*FLOAT_DTYPES]
    for start in range(0, len(head), height):
        rows = slice(start, start + height)
        steps, given = head.scales0[rows, None].float(), embedding.detach()[rows]
        values = head.codes0[rows] * steps
        if not ((given - values).abs() <= steps).all():
            return None
        exact_in = [d for d in exact_in if torch.equal(given, values.to(d).to(given.dtype))]
    with torch.no_grad():
        return head.replace(unrounded=None if exact_in else embedding.clone())


def before_loading(model: Any, state: dict[str, Any], prefix: str) -> None:
    """Part the two ends if `state` has them apart. Otherwise the head's codes fill both."""
    head = _compat.within_adapters(model.get_output_embeddings())
    if not isinstance(weight := getattr(head, "weight", None), QuantizedWeight):
        return
    name = next(name for name, module in model.named_modules() if module is head)
    own, codes, scales = (state.get(f"{prefix}{name}.{k}") for k in ("weight", "codes", "scales"))
    others = [prefix + key for key in holders(model, weight) if key != f"{name}.weight"]
    if not (keys := [key for key in others if key in state]):
        return
    if (rows := state[keys[0]]).shape != weight.shape:
        return  # torch names it
    if codes is not None and scales is not None and weight.is_writable:
        if (codes.shape, scales.shape) != (head.codes.shape, head.scales.shape):
            return
        if (both := joined(weight.with_int8(codes, scales), rows)) is not None:
            head.load_state_dict({"codes": codes, "scales": scales}, strict=False)
            weight.become(weight.replace(unrounded=both.unrounded))
            state.update(dict.fromkeys(keys, weight))
            return
    elif own is None or own.shape != rows.shape or _are_alike(own, rows):
        return
    head.weight = copy.deepcopy(weight)
    head.weight.become(head.weight.replace(unrounded=None))
    _compat.untie(model, f"{name}.weight")


def _are_alike(first: Tensor, second: Tensor) -> bool:
    """Two quantised ones are not expanded, since each must equal the model's own anyway."""
    is_frozen = isinstance(first, QuantizedWeight) and isinstance(second, QuantizedWeight)
    return is_frozen or torch.equal(first, second)
