"""The moving average of the weights: what the kernels leave undone, and swapping it in.

It is torch's `AveragedModel` with `get_ema_multi_avg_fn`, updated after every step. That copies the
weights the first time, and from then on moves every average, with a gradient or without.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..runtime.interrupts import uninterrupted
from ..runtime.tensors import check_storage, is_plain
from . import shards
from ._compat import is_fsdp1_parameter
from .options import average_weight
from .state.keys import AVERAGE
from .state.masters import local_master, local_parts, master
from .step.members import Member

_PIECE_ELEMENTS = 1 << 18


def _averaged(optimizer: Any, members: Iterable[Member]) -> Iterator[tuple[Tensor, Any, Any]]:
    """The parameter, group and state of those that are to have an average."""
    for param, number, *_ in members:
        if (group := optimizer.param_groups[number]).get("ema_decay") is not None:
            yield param, group, optimizer.state.get(param, {})


def first_averages(optimizer: Any, members: Iterable[Member]) -> dict[Tensor, Tensor]:
    """For those that have none: their weights, which have never moved."""
    return {
        param: shards.like(param, local_master(param, group, state).clone(), param.shape)
        for param, group, state in _averaged(optimizer, members)
        if state.get(AVERAGE) is None
    }


def _pieces(tensors: list[Tensor]) -> Iterable[Iterable[Tensor]]:
    """Rows of them all, so that widening a large 16-bit table makes no copy of its size."""
    last = tensors[-1]
    if last.itemsize > 2 or last.numel() <= _PIECE_ELEMENTS:
        return [tensors]
    rows = max(len(last) * _PIECE_ELEMENTS // last.numel(), 1)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def move(optimizer: Any, members: Iterable[Member], all_the_way: bool = False) -> None:
    for param, group, state in _averaged(optimizer, members):
        if state.get(AVERAGE) is None:
            continue
        narrow, *extra = local_parts(param, group, state)
        for average, *extras, weights in _pieces([shards.local(state[AVERAGE]), *extra, narrow]):
            values = master(weights, *extras).to(average.dtype)
            if all_the_way:
                average.copy_(values)
            else:
                average.lerp_(values, average_weight(group))


def check(optimizer: Any, members: Iterable[Member]) -> None:
    for member in members:
        for param, _, state in _averaged(optimizer, [member]):
            if (average := state.get(AVERAGE)) is None:
                continue
            if (average.shape, average.device) != (param.shape, param.device):
                raise ValueError(
                    f"{AVERAGE} of {member.name} is {list(average.shape)} on {average.device}, but "
                    f"the parameter is {list(param.shape)} on {param.device}; delete it from the "
                    "state to start it again"
                )
            for tensor in filter(is_plain, map(shards.local, (param, average))):
                check_storage(f"{member.name} or its average", tensor)


def restart_if_first(optimizer: Any, new: int) -> None:
    """If all the averages were made in this step, it is the first."""
    members = optimizer._members()
    held = {param for param, _, state in _averaged(optimizer, members) if AVERAGE in state}
    if len(held) == new:
        move(optimizer, members, all_the_way=True)


def _check_can_swap(optimizer: Any, members: list[Member]) -> None:
    if optimizer._sharers() is not None or any(is_fsdp1_parameter(m.param) for m in members):
        raise RuntimeError(
            "under ZeRO and FSDP1 this optimizer sees only a part of the weights that the model "
            f"runs on; gather its state dict, and take {AVERAGE!r} from there"
        )
    if not any(_averaged(optimizer, members)):
        raise RuntimeError("this optimizer keeps no average; build it with ema_decay=0.999")
    check(optimizer, members)


@contextmanager
def swapped_in(optimizer: Any) -> Iterator[None]:
    members = optimizer._members()
    _check_can_swap(optimizer, members)
    averages = {p: state.get(AVERAGE) for p, _, state in _averaged(optimizer, members)}
    averages = {param: average for param, average in averages.items() if average is not None}
    live = {param: shards.local(param).detach().clone() for param in averages}
    gatherers = shards.gatherers(averages)

    def put(weights: dict[Tensor, Any]) -> None:
        with uninterrupted(), torch.no_grad():
            for module in gatherers:  # a root keeps its whole weights after a forward pass
                module.reshard()
            for param, values in weights.items():
                shards.local(param).detach().copy_(shards.local(values))
            increment_version(list(weights))

    try:
        optimizer._swaps.append(live)
        put(averages)
        yield
    finally:
        put(live)
        optimizer._swaps.pop()
