"""The weight that training sees, in plain torch. `keepers.py` reads it in the same way."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import shards
from ..options import Group
from .keys import LOW_BITS, MASTER_COPY


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def local_master(param: Tensor, group: Group, state: Mapping[str, Any]) -> Tensor:
    """This rank's weights in float32 or wider. It may be the parameter's own memory."""
    weight = shards.local(param).detach().to(wide(param.dtype))
    key = {torch.bfloat16: LOW_BITS, torch.float16: MASTER_COPY}.get(param.dtype, "")
    if not group.get("master_weights") or state.get(key) is None:
        return weight
    extra = shards.local(state[key])
    if key == MASTER_COPY:
        return torch.where(extra.half() == weight, extra, weight)
    low = extra.masked_fill((weight == 0) & (extra < 0), 0).int()
    return weight.view(torch.int32).add_(low).view(torch.float32)
