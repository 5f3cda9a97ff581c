"""The weight that training sees, in plain torch. `roundings.py` reads it in the same way."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import shards
from ..options import Group
from .keys import LOW_BITS, MASTER_COPY


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def local_parts(param: Tensor, group: Group, state: Mapping[str, Any]) -> list[Tensor]:
    """This rank's weights, and what their master adds to them if they have one."""
    key = {torch.bfloat16: LOW_BITS, torch.float16: MASTER_COPY}.get(param.dtype, "")
    extra = [state[key]] if group.get("master_weights") and state.get(key) is not None else []
    return [shards.local(tensor).detach() for tensor in (param, *extra)]


def master(narrow: Tensor, extra: Tensor | None = None) -> Tensor:
    """In float32 or wider. It may be the weights' own memory."""
    weight = narrow.to(wide(narrow.dtype))
    if extra is None:
        return weight
    if narrow.dtype is torch.float16:
        return torch.where(extra.half() == weight, extra, weight)
    low = extra.masked_fill((weight == 0) & (extra < 0), 0).int()
    return weight.view(torch.int32).add_(low).view(torch.float32)


def local_master(param: Tensor, group: Group, state: Mapping[str, Any]) -> Tensor:
    return master(*local_parts(param, group, state))
