"""Sharded parameters: the kernel updates the local shard, and norms are summed over the ranks."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._compat import fsdp2_modules, local_shard, shard_offsets
from .wrappers import UNSEEN, Flat, flat


class OnMesh(NamedTuple):
    """How a DTensor is spread."""

    mesh: Any
    dims: tuple[int, ...]  # of the mesh, over which it is split


Spread = OnMesh | Flat | None  # None for an ordinary tensor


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
        return flat(tensor)
    dims = tuple(dim for dim, how in enumerate(place[1]) if not how.is_replicate())
    return OnMesh(place[0], dims)


def part_number(tensor: Tensor, shard_group: Any) -> int | None:
    """Which of the ranks' different tensors this plain one is. Replicas have the same number."""
    if isinstance(how := spread(tensor), OnMesh):
        return None
    group = shard_group if how is None or how is UNSEEN else how.group
    return None if group is None else dist.get_rank(group)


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


def gatherers(params: Iterable[Tensor]) -> list[Any]:
    """The FSDP2 modules that gather any of these."""
    ids = {id(param) for param in params if placement(param)}
    if not ids:
        return []
    return [module for module, held in fsdp2_modules() if not ids.isdisjoint(map(id, held))]


def first_element(tensor: Tensor) -> int:
    """The number, in the whole tensor, of this shard's first element."""
    if (place := placement(tensor)) is None:
        return 0
    offsets = shard_offsets(tensor.shape, *place)
    return sum(offset * stride for offset, stride in zip(offsets, tensor.stride(), strict=True))


def _add_up(part: Tensor, group: Any) -> None:
    takes_cpu = "cpu" in dist.get_backend_config(group)
    on_device = part if takes_cpu else part.to(torch.accelerator.current_accelerator())
    dist.all_reduce(on_device, group=group)
    part.copy_(on_device)


def sum_over_ranks(sums: dict[Spread, Tensor], shard_group: Any) -> Tensor:
    """Add up each rank's sums. Every rank must bring the same keys in the same order."""
    for key, part in sums.items():
        if isinstance(key, OnMesh):
            groups = [key.mesh.get_group(dim) for dim in key.dims]
        elif shard_group is None:
            groups = [key.group] if key and key.group else []
        else:
            groups = [shard_group]
            if key:  # copies of one part count once
                part /= len(key.replicas & set(dist.get_process_group_ranks(shard_group))) or 1
        for group in groups:
            _add_up(part, group)
    return torch.stack(list(sums.values())).sum(0)
