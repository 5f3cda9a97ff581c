"""One layer over several processes, each with a slice of every expert's inner width.

Whole experts for each rank would leave most ranks idle for a single token, which wakes only a few
experts. A slice of the inner width gives every rank the same share of any token's work, needs no
exchange between the two projections, and ends in one all-reduce.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from math import lcm
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..quantized.tensor import QuantizedWeight
from .experts import Experts, flatten
from .layer import Int8Experts

Module = TypeVar("Module", bound=nn.Module)


def _sum(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, group=group)
    return total.to(tensor.dtype)


class _SumForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, group: Any) -> Tensor:
        return _sum(partial, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


class _SumBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replicated: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return replicated.view_as(replicated)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _sum(grad, ctx.group), None


@dataclass(frozen=True)
class Shard:
    """What a sharded layer does before and after its own slice of the work."""

    group: Any

    def enter(self, replicated: Tensor) -> Any:
        if torch.is_grad_enabled() and replicated.requires_grad:
            return _SumBackward.apply(replicated, self.group)
        return replicated

    def leave(self, partial: Tensor) -> Any:
        if partial.requires_grad:
            return _SumForward.apply(partial, self.group)
        dist.all_reduce(partial, group=self.group)
        return partial

    def __deepcopy__(self, _: Any) -> "Shard":
        return self


def _keep_gloo_from_preempting() -> None:
    """gloo's socket thread wakes, takes the core of the thread that holds its lock, and spins on
    that lock for a time slice: 4 ms for an all-reduce of 0.5. A batch thread waits for its turn.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # it has ended, or a sandbox forbids this
            is_gloos, thread = name.read_bytes() == b"gloo_tcp_loop\n", int(name.parent.name)
            if is_gloos and os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


def _granule(whole: Experts) -> int:
    """The inner width can be cut only where no block of weights or of scales is."""
    w1, w2, w3 = (getattr(weight, "granule", (1, 1)) for weight in whole[:3])
    return lcm(w1[0], w2[1], w3[0])


def _share(whole: Experts, rank: int, ranks: int) -> Experts:
    """Copies of this rank's slices. Of a memory-mapped layer, nothing else becomes private."""
    granule = _granule(whole)
    pieces = -(-whole.w1.shape[1] // granule)
    rows = slice(*(pieces * r // ranks * granule for r in (rank, rank + 1)))

    def cut(name: str, tensor: Tensor | None) -> Any:
        if tensor is None or (name == "bias2" and rank > 0):  # the sum must hold that bias once
            return None
        if isinstance(tensor, QuantizedWeight):
            return (tensor.cut(channels=rows) if name == "w2" else tensor.cut(rows=rows)).copied()
        if name == "w2":
            tensor = tensor[:, :, rows]
        elif not name.endswith("2"):
            tensor = tensor[:, rows]
        return tensor.clone(memory_format=torch.contiguous_format)

    return Experts(*map(cut, Experts._fields, whole))


def _outline(module: Int8Experts) -> str:
    if module.shard:
        return "experts that are already sharded"
    tensors = module.tensors()._asdict().items()
    shapes = {name: "meta" if t.is_meta else list(t.shape) for name, t in tensors if t is not None}
    formats = flatten(module.tensors())[1]
    return f"{module.activation} experts ({formats}) with limit {module.limit} and {shapes}"


def shard_experts(layer: Module, group: "dist.ProcessGroup | None" = None) -> Module:
    """Keep only this rank's share of the int8 experts in a layer or a model, and return it.

    Every rank of `group` (by default, all) must call this with the same weights, and afterwards
    call the layer with the same input; each gets the whole output. Ranks whose layers differ in
    shape all raise ValueError, and are left as they were.
    """
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group('gloo') before shard_experts")
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if rank < 0:
        raise ValueError("this process is not in group; call shard_experts only on its ranks")
    modules = [module for module in layer.modules() if isinstance(module, Int8Experts)]
    outlines: list[Any] = [None] * ranks
    dist.all_gather_object(outlines, [_outline(module) for module in modules], group=group)
    for other, outline in enumerate(outlines):
        if outline != outlines[0]:
            differing = [
                pair for pair in zip(outlines[0], outline, strict=False) if pair[0] != pair[1]
            ]
            first, second = (differing or [(f"{len(outlines[0])} layers", len(outline))])[0]
            raise ValueError(
                f"rank 0 has {first}, but rank {other} has {second}; load the same model on each"
            )
    if not modules:
        raise ValueError("layer holds no int8 experts; quantise it before sharding")
    for module in modules:
        w1 = module.tensors().w1
        if module.shard or w1.is_meta:
            raise ValueError("layer is already sharded, or not loaded yet; shard it once, loaded")
        if w1.shape[1] <= (ranks - 1) * (granule := _granule(module.tensors())):
            raise ValueError(
                f"an inner width of {w1.shape[1]}{f', in blocks of {granule},' * (granule > 1)} "
                f"cannot feed {ranks} ranks; use fewer"
            )
    for module in modules:
        dtype = getattr(module, module.weight_names[0]).dtype
        module.fill(_share(module.tensors(), rank, ranks), dtype)
        module.shard = Shard(group)
    _keep_gloo_from_preempting()
    return layer
