"""What a state dict holds where that differs from the live state."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import options
from .._compat import is_fsdp1_parameter
from ..options import Group
from ..rule import Rule
from .codecs import as_floats
from .keys import CODES, LOW_BITS, SCALES


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def name_dtypes(values: Any) -> None:
    """In our groups, wherever in a state dict they are. torch refuses to gather a dtype, and its
    loader forgets one.
    """
    if isinstance(values, list):
        for value in values:
            name_dtypes(value)
    elif isinstance(values, dict):
        for key, value in values.items():
            stamp = str(key).removesuffix("state_dtype") + options.FORMAT_KEY
            if isinstance(value, torch.dtype) and stamp in values:
                values[key] = str(value)
            name_dtypes(value)


def _for_fsdp1(state: dict[str, Any], coded: list[str]) -> dict[str, Any]:
    """It takes only floats of the parameter's shape, and all of one dtype."""
    state |= {slot: as_floats(state, slot) for slot in coded}
    for slot in coded:
        del state[slot + CODES], state[slot + SCALES]
    tensors = {key: x for key, x in state.items() if isinstance(x, Tensor) and x.dim()}
    dtypes = {tensor.dtype for tensor in tensors.values()}
    if len(dtypes) > 1 or LOW_BITS in state:
        dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        state |= {key: tensor.to(dtype) for key, tensor in tensors.items()}
    return state


def _saved_state(rule: Rule, param: Tensor, live: dict[str, Any]) -> dict[str, Any]:
    coded = [key.removesuffix(CODES) for key in live if key.endswith(CODES)]
    if is_fsdp1_parameter(param):
        return _for_fsdp1(dict(live), coded)
    changes: dict[str, Any] = {}
    if LOW_BITS in live and _is_distributed():
        changes[LOW_BITS] = live[LOW_BITS].float()  # gloo cannot send int16
    if not rule.counts_steps:
        # torch's SGD takes a missing buffer for a new one. A number there makes it fail instead.
        changes |= dict.fromkeys(coded, 0)
    return live | changes if changes else live


def finish(rule: Rule, groups: list[Group], state_dict: dict[str, Any]) -> None:
    """Change torch's state dict of these groups into ours, and leave the live state as it is."""
    states = state_dict["state"]
    for group, saved in zip(groups, state_dict["param_groups"], strict=True):
        if "shard_group" in saved:
            saved["shard_group"] = None
        if options.draws_noise(saved):
            saved.setdefault("seed", options.undrawn())
        if saved.keys() & options.DEFAULTS.keys():
            saved[options.FORMAT_KEY] = options.format_version(saved)
            if _is_distributed():
                name_dtypes(saved)
        for param, number in zip(group["params"], saved["params"], strict=True):
            if isinstance(states.get(number), dict):
                states[number] = _saved_state(rule, param, states[number])
