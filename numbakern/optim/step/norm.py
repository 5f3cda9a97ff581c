"""The global norm of the gradients, for clipping and for skipping steps."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import shards
from ..state.masters import wide
from ..wrappers import UNSEEN
from .plan import Plan


def _values(grad: Tensor) -> Tensor:
    """The numbers in this rank's part of a gradient."""
    values: Tensor = shards.local(grad.detach())
    if values.is_meta:
        return torch.zeros(0)
    return values.to(wide(values.dtype)).coalesce().values() if values.is_sparse else values


def _settled_grad(param: Any) -> Any:
    if shards.placement(param.grad) == shards.placement(param):
        return param.grad
    return param.grad.redistribute(*shards.placement(param))  # partial sums have no local norm


def _sum_of_squares(values: Tensor) -> float:
    dtype = torch.complex128 if values.is_complex() else torch.float64
    values = values.cpu() if values.is_mps else values  # which has no float64
    return float(torch.linalg.vector_norm(values, dtype=dtype).square())


def grad_norm(plan: Plan, params: list[Tensor], shard_group: Any) -> tuple[float, bool]:
    """The norm over all groups and ranks, and whether every gradient is finite."""
    squares = dict.fromkeys(plan.spreads, 0.0)
    for launch in plan.launches:
        squares[launch.spread] += launch.batch.sum_of_squared_grads()
    for tables, _, _ in plan.sparse.launches if plan.sparse else ():
        squares[None] += tables.sum_of_squared_grads()
    for member in (*(work.member for work in plan.alone), *plan.for_torch):
        squares[shards.spread(member.param)] += _sum_of_squares(
            _values(_settled_grad(member.param))
        )

    # Zeros need no group. torch steps on them before any forward pass, to load a checkpoint.
    if shard_group is None and squares.get(UNSEEN, 0.0) != 0:
        raise ValueError(
            "max_grad_norm and skip_nonfinite need the norm over all ranks, but this optimizer has "
            "not seen FSDP1 run; build it after wrapping the model and before a forward pass, or "
            "pass shard_group, the process group that FSDP1 shards over"
        )

    # The squares of finite float64 gradients can overflow, so look before calling them non-finite.
    is_bad = not math.isfinite(sum(squares.values())) and not all(
        _values(param.grad).isfinite().all() for param in params if param.grad is not None
    )
    if len(squares) == 1 and shard_group is None:
        return math.sqrt(squares[None]), not is_bad
    sums = {
        key: torch.tensor([part, is_bad], dtype=torch.float64, device="cpu")
        for key, part in squares.items()
    }
    total, bad = shards.sum_over_ranks(sums, shard_group).tolist()
    return math.sqrt(total), not bad
