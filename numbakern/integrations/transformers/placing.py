"""Putting stored weights into a model that is on the meta device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...moe.experts import Experts
from ...quantized.tensor import QuantizedWeight
from . import _compat, experts, ties
from .linear import make_int8
from .selection import recipe_for

Weight = Tensor | Experts


def _check_shape(name: str, given: Tensor | None, wanted: Tensor | None) -> None:
    found, needed = ("absent" if t is None else list(t.shape) for t in (given, wanted))
    if found != needed:
        raise ValueError(
            f"{name} is {found} in the checkpoint, but {needed} by the config; correct the config, "
            "or fetch the model again"
        )


def _place_experts(
    name: str, module: Any, given: Experts, activation_dtype: torch.dtype | None, is_writable: bool
) -> None:
    recipe = recipe_for(name, module)
    fields: dict[str, Any] = {}
    gate, *up = recipe.matrices(recipe.first, getattr(module, recipe.first))
    [down] = recipe.matrices("down_proj", module.down_proj)
    for number, like in zip("123", (gate, down, up[0] if up else None), strict=True):
        weight, scales, bias = (getattr(given, key + number) for key in ("w", "scales", "bias"))
        if weight is not None and not isinstance(weight, QuantizedWeight):
            try:
                weight = QuantizedWeight("int8", weight, scales).replace(is_writable=is_writable)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name}.w{number} is damaged ({error}); fetch it again") from None
        _check_shape(f"{name}.w{number}", weight, like)
        rows = like[..., 0] if module.has_bias and like is not None else None
        _check_shape(f"{name}.bias{number}", bias, rows)
        if bias is not None:
            bias = bias.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        fields |= {f"w{number}": weight, f"scales{number}": None, f"bias{number}": bias}
    experts.attach(module, recipe, Experts(**fields), activation_dtype)


def _tie(model: Any, weights: Mapping[str, Weight]) -> None:
    table = dict(model.all_tied_weights_keys)
    for target in [key for key in table if key not in weights]:
        owner, _, key = target.rpartition(".")
        setattr(model.get_submodule(owner), key, model.get_parameter_or_buffer(table[target]))
    for target in table.keys() & weights.keys():
        head, embedding = map(model.get_parameter_or_buffer, (target, table[target]))
        is_ours = isinstance(head, QuantizedWeight) and head.is_writable and not embedding.is_meta
        if is_ours and (both := ties.joined(head, embedding)) is not None:
            head.become(both)
            ties.share(model, embedding, head)
        else:
            _compat.untie(model, target)


def place(
    model: Any,
    weights: Mapping[str, Weight],
    activation_dtype: torch.dtype | None,
    is_writable: bool = False,
) -> None:
    """Each takes the dtype of what it replaces, and a tied head follows the embedding.

    `is_writable` is for version 1, whose tensors are all int8 or float, and may be written to.
    Otherwise plain tensors are copied, since a write to a read-only map would end the process.
    """
    modules, slots = (
        dict(model.named_modules(remove_duplicate=False)),
        model.state_dict(keep_vars=True),
    )
    for name, weight in weights.items():
        if isinstance(weight, Experts) and name in modules:
            _place_experts(name, modules[name], weight, activation_dtype, is_writable)
            continue
        if isinstance(weight, Experts) or name not in slots:
            raise ValueError(
                f"the checkpoint has {name}, for which a {type(model).__name__} has no place; "
                "check that its config goes with it"
            )
        owner, _, key = name.rpartition(".")
        if isinstance(weight, QuantizedWeight) and isinstance(modules[owner], Conv1D):
            weight = weight.T
        _check_shape(name, weight, slot := slots[name])
        if is_frozen := isinstance(weight, QuantizedWeight):
            weight = weight.replace(
                dtype=slot.dtype, activation_dtype=activation_dtype, is_writable=is_writable
            )
        elif slot.is_floating_point() and (weight.itemsize < 2 or not weight.is_floating_point()):
            raise ValueError(f"{name} is {weight.dtype} with no scales; fetch the model again")
        else:
            weight = weight.to(
                slot.dtype, copy=not is_writable, memory_format=torch.contiguous_format
            )
        if isinstance(slot, nn.Parameter):
            weight = nn.Parameter(weight, requires_grad=slot.requires_grad and not is_frozen)
        setattr(modules[owner], key, _compat.mark_loaded(weight))
        if is_frozen and is_writable:
            make_int8(modules[owner])
    _tie(model, weights)
