"""The update in torch's operators, for the parameters that the kernel cannot take."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import step_without_hooks
from ..options import Group
from ..rule import Rule
from ..state.codecs import as_floats
from ..state.keys import CODES, SCALES, STEP
from ..state.masters import wide
from ..tracing.on_tensors import evaluate
from ..tracing.trace import Update
from .members import Member


def _as_torch_keeps_it(state: dict[str, Any], slots: Sequence[str], dtype: torch.dtype) -> None:
    """Slots may be wider or narrower, from when the kernel could take the parameter."""
    for slot in slots:
        if state.get(slot + CODES) is not None:
            state[slot] = as_floats(state, slot)
            del state[slot + CODES], state[slot + SCALES]
        if state.get(slot) is not None and state[slot].dtype != dtype:
            state[slot] = state[slot].to(dtype)


def _by_torchs_class(optimizer: Any, rule: Rule, members: Sequence[Member], clip: float) -> None:
    """Step a stand-in of that class, which shares our state and has only these parameters."""
    params = defaultdict(list)
    for member in members:
        params[member.group_number].append(member.param)
    stand_in = object.__new__(optimizer.fallback)
    stand_in.defaults, stand_in.state = optimizer.defaults, optimizer.state
    stand_in.param_groups = [
        {**optimizer.param_groups[number], "params": chosen, "fused": None, "foreach": None}
        for number, chosen in params.items()
    ]
    for group in stand_in.param_groups:
        for param in group["params"]:
            state = optimizer.state.get(param, {})
            _as_torch_keeps_it(state, rule.update(group).slots, param.dtype)

    step = step_without_hooks(type(stand_in))  # our own step runs them
    grads: dict[Tensor, Any] = {} if clip == 1 else {m.param: m.param.grad for m in members}
    try:
        for param, grad in grads.items():
            param.grad = grad * clip
        step(stand_in)
    finally:
        for param, grad in grads.items():
            param.grad = grad


def _as_real(x: Tensor) -> Tensor:
    """A complex number is two real ones, as in torch's optimizers."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _applied(
    update: Update, constants: list[Tensor], p: Tensor, g: Tensor, slots: list[Tensor]
) -> list[Tensor]:
    """The new weights and slots, each like the old."""
    weights = _as_real(p.to(wide(p.dtype), copy=True))  # autograd may need them after the write
    arguments = [constants, [weights], [_as_real(g)], list(map(_as_real, slots))]
    if update.summand:
        ((summand,),) = evaluate(update.summand, arguments, weights)
        dims = tuple(range(1, weights.dim()))
        mean = summand.mean(dims, keepdim=True) if dims else summand
        arguments[-1:] = [slot.view(mean.shape) for slot in slots], [mean]
    (new_p,), new_slots = evaluate(update.elements, arguments, weights)
    results = [torch.empty_like(old) for old in (p, *slots)]
    for result, new in zip(results, (new_p, *new_slots), strict=False):
        is_per_row = update.summand and result is not results[0]
        _as_real(result).copy_(new.view(result.shape) if is_per_row else new)
    return results


def _new_slot(update: Update, param: Tensor, dtype: torch.dtype) -> Tensor:
    if update.summand:
        return param.new_zeros(param.shape[:1], dtype=dtype)
    return torch.zeros_like(param, dtype=dtype)


def _by_formula(rule: Rule, group: Group, param: Any, state: dict[str, Any], scale: float) -> None:
    grad = param.grad.to(wide(param.grad.dtype))
    update, numbers = rule.read_for_torch(group, grad.is_sparse)
    dtype = torch.float32 if param.dtype is torch.float16 else param.dtype
    dtype = wide(dtype).to_real() if update.summand else dtype
    _as_torch_keeps_it(state, update.slots, dtype)
    is_new = not state.keys() >= set(update.slots)
    slots = [_new_slot(update, param, dtype) if is_new else state[key] for key in update.slots]
    step = float(state.get(STEP, 0)) + 1
    (constants,) = evaluate(update.constants, [numbers, [step, is_new]])

    if grad.is_sparse:
        grad = grad.coalesce()
        rows, values = tuple(grad.indices()), grad.values() * scale
        new = _applied(update, constants, param[rows], values, [slot[rows] for slot in slots])
        for tensor, values in zip((param, *slots), new, strict=True):
            tensor[rows] = values
    else:
        weights, *slots = _applied(update, constants, param, grad * scale, slots)
        param.copy_(weights)
    state[STEP] = torch.tensor(step, dtype=torch.float32, device="cpu")
    state.update(zip(update.slots, slots, strict=True))


def torch_update(optimizer: Any, rule: Rule, members: Sequence[Member], clip: float) -> None:
    if optimizer.fallback is not None:
        return _by_torchs_class(optimizer, rule, members, clip)
    for member in members:
        group = optimizer.param_groups[member.group_number]
        scale = -clip if group.get("maximize") else clip
        with torch.set_grad_enabled(bool(group.get("differentiable"))):
            _by_formula(rule, group, member.param, optimizer.state[member.param], scale)
