"""DTensor parameters: the kernel updates the local shard, and norms are summed over the mesh."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._compat import alive, local_shard, shard_offsets

# The mesh and those of its dimensions over which a tensor is split; None for an ordinary tensor.
Spread = tuple[Any, tuple[int, ...]] | None


def dtensor_class() -> Any:
    """DTensor, if anything has imported it. If nothing has, there are none."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def local(tensor: Any) -> Any:
    return local_shard(tensor) if type(tensor) is dtensor_class() else tensor


def placement(tensor: Any) -> Any:
    """Tensors with the same placement have local shards that go together."""
    return (tensor.device_mesh, tensor.placements) if type(tensor) is dtensor_class() else None


def is_partial(tensor: Tensor) -> bool:
    return (place := placement(tensor)) is not None and any(p.is_partial() for p in place[1])


def spread(tensor: Tensor) -> Spread:
    if (place := placement(tensor)) is None:
        return None
    return place[0], tuple(dim for dim, how in enumerate(place[1]) if not how.is_replicate())


def has_whole_rows(tensor: Tensor) -> bool:
    """Whether it is split, if at all, along its first dimension only."""
    place = placement(tensor)
    return place is None or all(
        how.is_replicate() or getattr(how, "dim", 1) == 0 for how in place[1]
    )


def like(tensor: Tensor, shard: Tensor, shape: torch.Size) -> Tensor:
    """A tensor of `shape` that is split as `tensor` is, from this rank's part of it."""
    if (place := placement(tensor)) is None:
        return shard
    stride = torch.empty(shape, device="meta").stride()
    return dtensor_class().from_local(shard, *place, run_check=False, shape=shape, stride=stride)


def drop_gathered_copies() -> None:
    """FSDP2's root keeps its whole weights after a forward pass, and would not see new shards."""
    if kind := getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None):
        for module in alive(kind):
            module.reshard()


def first_element(tensor: Tensor) -> int:
    """The number, in the whole tensor, of this shard's first element."""
    if (place := placement(tensor)) is None:
        return 0
    offsets = shard_offsets(tensor.shape, *place)
    return sum(offset * stride for offset, stride in zip(offsets, tensor.stride(), strict=True))


def sum_over_ranks(sums: dict[Spread, Tensor], shard_group: Any) -> Tensor:
    """Add up each rank's sums. Every rank must bring the same keys in the same order."""
    for key, part in sums.items():
        groups: Iterable[Any] = [key[0].get_group(dim) for dim in key[1]] if key else [shard_group]
        for group in groups:
            if group is not None:
                on_device = part.to(key[0].device_type) if key else part
                dist.all_reduce(on_device, group=group)
                part.copy_(on_device)
    return torch.stack(list(sums.values())).sum(0)
