"""The private names of transformers and torch that this package uses.

If one moves, the result is an error or a slower path. The hooks that `HfQuantizer` documents for
its subclasses stay in `quantizer.py`.
"""

import copy
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import initialization

_LOADED = "_is_hf_initialized"
DELTA_RULE = "torch_chunk_gated_delta_rule"  # as a gated delta net's file names it


def moved(name: str) -> RuntimeError:
    return RuntimeError(
        f"transformers {transformers.__version__} no longer has {name}, which numbakern needs; "
        "upgrade numbakern, or install an older transformers"
    )


def mark_loaded(tensor: Tensor) -> Tensor:
    setattr(tensor, _LOADED, True)
    return tensor


def is_loaded(tensor: Tensor) -> bool:
    """Whether `from_pretrained` took it from the checkpoint."""
    return getattr(tensor, _LOADED, False)


def check_loaded_mark() -> None:
    if not initialization.zeros_(mark_loaded(torch.ones(1, device="cpu"))).item():
        raise moved(_LOADED)


def gate_function(experts: nn.Module) -> Any:
    """None makes the experts unsupported."""
    return getattr(experts, "_apply_gate", None)


def needs_decorators(delta_net: nn.Module, forward: Any, named: Iterable[str]) -> bool:
    """They fetch an offloaded convolution, and give the cache its new name."""
    renames = "cache_params" not in inspect.unwrap(forward).__code__.co_varnames
    return hasattr(delta_net.conv1d, "_hf_hook") or (renames and "cache_params" in named)


def with_experts(config: Any, implementation: str) -> Any:
    """A copy of `config` that names another implementation of experts."""
    config = copy.copy(config)
    config._experts_implementation_internal = implementation  # the setter writes to sub-configs
    if getattr(config, "_experts_implementation", None) != implementation:
        raise moved("_experts_implementation_internal")
    return config


def _setting(model: Any, name: str) -> Any:
    if not hasattr(model, name):
        raise moved(name)
    return getattr(model, name) or ()


def kept_in_float32(model: Any) -> set[str]:
    return {
        pattern
        for module in model.modules()
        if isinstance(module, transformers.PreTrainedModel)
        for name in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        for pattern in _setting(module, name)
    }


def widen_what_needs_float32(model: Any, dtype: torch.dtype) -> None:
    """Give an empty model the dtypes that `from_pretrained` would."""
    patterns = set(_setting(model, "_keep_in_fp32_modules_strict"))
    if dtype is torch.float16:
        patterns.update(_setting(model, "_keep_in_fp32_modules"))
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(
            re.search(p.replace("*", ".*"), name) for p in patterns
        ):
            tensor.data = tensor.data.float()


def compute_buffers(model: Any) -> None:
    """Fill those of an empty model that no checkpoint holds, such as rotary frequencies."""
    saved = model.state_dict(keep_vars=True)
    for prefix, module in model.named_modules():
        buffers = dict(module.named_buffers(prefix, recurse=False))
        if not (names := buffers.keys() - saved.keys()):
            continue
        for name in names:
            setattr(module, name.rpartition(".")[2], torch.zeros_like(buffers[name], device="cpu"))
        while not isinstance(owner := model.get_submodule(prefix), transformers.PreTrainedModel):
            prefix = prefix.rpartition(".")[0]
        with torch.no_grad():
            _setting(owner, "_init_weights")(module)


def never_saved(model: Any) -> Iterable[str]:
    return _setting(model, "_keys_to_ignore_on_save")


def may_be_missing(model: Any) -> Iterable[str]:
    """Patterns."""
    return _setting(model, "_keys_to_ignore_on_load_missing")


def ignore_unexpected(model: Any, pattern: str) -> None:
    name = "_keys_to_ignore_on_load_unexpected"
    setattr(model, name, {*_setting(model, name), pattern})


def save_names_as_they_are(model: Any) -> None:
    """transformers would undo its renaming and merging, which only fits float weights."""
    model._weight_conversions = []


def saves_only_adapter(model: Any) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def mark_float(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel):
            vars(module.config).pop("_is_quantized", None)


class Tie(NamedTuple):
    """An entry in one of a module's tables of tied weights."""

    module: str
    table: str
    target: str
    source: str


def untie(model: Any, key: str) -> list[Tie]:
    _setting(model, "_tied_weights_keys")
    removed = []
    for prefix, module in model.named_modules():
        local = key.removeprefix(f"{prefix}.") if prefix else key
        for table in ("_tied_weights_keys", "all_tied_weights_keys"):
            if isinstance(ties := getattr(module, table, None), dict) and local in ties:
                removed.append(Tie(prefix, table, local, ties[local]))
                setattr(module, table, {k: v for k, v in ties.items() if k != local})
    return removed


def within_adapters(module: Any) -> Any:
    """The model's own module, even where an adapter runs a trained copy in its place."""
    inner = getattr(module, "base_layer", getattr(module, "original_module", None))
    return module if inner is None else within_adapters(inner)


def retie(model: Any, ties: Iterable[Tie]) -> None:
    """Put entries back into the tables that `untie` took them from."""
    for tie in ties:
        module = model.get_submodule(tie.module)
        setattr(module, tie.table, getattr(module, tie.table) | {tie.target: tie.source})


def replace_clipping(trainer: Any, stand_in: Callable[..., Tensor] | None) -> bool:
    """Whether `stand_in` now takes the place of the Trainer's clipping. None puts that back."""
    vars(trainer).pop("_clip_grad_norm", None)
    if stand_in is None or not hasattr(trainer, "_clip_grad_norm"):
        return False
    trainer._clip_grad_norm = stand_in
    return True
