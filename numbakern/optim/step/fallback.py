"""torch's own update, for the parameters that the kernel cannot take."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from .._compat import step_without_hooks
from ..rule import Rule
from .members import Member


def torch_update(optimizer: Any, rule: Rule, members: Sequence[Member], clip: float) -> None:
    """Step a stand-in of torch's class, which shares our state and has only these parameters."""
    params = defaultdict(list)
    for member in members:
        params[member.group_number].append(member.param)
    stand_in = object.__new__(optimizer._torch_class)
    stand_in.defaults, stand_in.state = optimizer.defaults, optimizer.state
    stand_in.param_groups = [
        {**optimizer.param_groups[number], "params": chosen, "fused": None, "foreach": None}
        for number, chosen in params.items()
    ]
    for group in stand_in.param_groups:
        for param in group["params"]:
            state = optimizer.state.get(param, {})
            for key in rule.moments(group):  # wider ones, from when the kernel could take it
                if state.get(key) is not None and state[key].dtype != param.dtype:
                    state[key] = state[key].to(param.dtype)

    step = step_without_hooks(type(stand_in))  # our own step runs them
    grads: dict[torch.Tensor, Any] = {} if clip == 1 else {m.param: m.param.grad for m in members}
    try:
        for param, grad in grads.items():
            param.grad = grad * clip
        step(stand_in)
    finally:
        for param, grad in grads.items():
            param.grad = grad
