"""Training a model's gated delta nets on our loops.

transformers' module calls the rule by a name in its file. Ours runs the very same code, among
globals of its own in which that name means our rule. Where ours does not apply, theirs runs.
"""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from ...delta import MAX_WIDTH, gated_delta_rule
from ...runtime._compat import may_be_in_forward_mode, needs_dispatcher
from ...runtime.tensors import FLOAT_DTYPES, is_plain
from ..subclassing import extend, own_class
from . import _compat
from .native._compat import is_original

_FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4", "qwen4_moe", "qwen4_exp")
_FILES = {f"transformers.models.{family}.modeling_{family}" for family in _FAMILIES}


def _rule(theirs: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, **named: Any) -> Any:
    operands = [q, k, v, named["g"], named["beta"]]
    if (memory := named.get("initial_state")) is not None:
        operands.append(memory.clone())  # the cache overwrites its own before the backward pass
    if not (
        named.get("use_qk_l2norm_in_kernel")
        and named.get("cu_seqlens") is None
        and all(is_plain(t) and t.dtype in FLOAT_DTYPES and t.numel() for t in operands)
        and max(q.shape[-1], v.shape[-1]) <= MAX_WIDTH
        and not (needs_dispatcher(q) or may_be_in_forward_mode())
    ):
        return theirs(q, k, v, **named)
    out, memory = gated_delta_rule(*operands)
    return out.to(q.dtype), memory if named.get("output_final_state") else None


def _with_our_rule(forward: Callable[..., Any]) -> Callable[..., Any] | None:
    """Without its decorators. None if it does not call the rule, or a user has replaced either."""
    own, name = inspect.unwrap(forward), _compat.DELTA_RULE
    theirs = own.__globals__.get(name)
    if not (name in own.__code__.co_names and is_original(forward) and is_original(theirs)):
        return None
    names = own.__globals__ | {name: partial(_rule, theirs)}
    twin = FunctionType(own.__code__, names, None, own.__defaults__, own.__closure__)
    twin.__kwdefaults__ = own.__kwdefaults__
    return twin


def _on_our_loops(base: Any) -> type:
    class DeltaNet(base):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            # In training, since gradient checkpointing may run its first pass without gradients.
            if (
                not torch.compiler.is_compiling()
                and (self.training or torch.is_grad_enabled())
                and not _compat.needs_decorators(self, base.forward, kwargs)
                and (ours := _with_our_rule(base.forward))
            ):
                return ours(self, *args, **kwargs)
            return super().forward(*args, **kwargs)

    return DeltaNet


def install(model: nn.Module) -> None:
    for module in model.modules():
        kind = own_class(module)
        if kind.__module__ in _FILES and kind.__name__.endswith("GatedDeltaNet"):
            extend(module, _on_our_loops)
