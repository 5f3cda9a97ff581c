"""Finding the ranks over which ZeRO or FSDP1 has spread an optimizer's parameters.

Both hand it plain tensors, which look like DDP's replicas, and nothing leads from those back to the
wrapper. So a hook of torch's waits for the wrapper to run. It only reads the wrapper, is there only
in a job of several ranks, and goes when no optimizer is waiting.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from ._compat import fsdp1_groups, fsdp1_parameters, is_fsdp1_parameter, outside_the_compiler


class Flat(NamedTuple):
    """How FSDP1 has spread a parameter."""

    group: Any  # whose ranks hold its other parts; None if it is whole
    replicas: frozenset[int]  # the ranks that hold the same part as this one, which is among them


UNSEEN = Flat(None, frozenset())  # its wrapper has yet to run
_flats = WeakTensorKeyDictionary()


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def flat(param: Tensor) -> Flat | None:
    """None unless it is FSDP1's, in a job of several ranks."""
    return _flats.get(param, UNSEEN) if is_fsdp1_parameter(param) and has_other_ranks() else None


class _Lookout:
    """A global hook that is registered while any optimizer waits for it."""

    def __init__(self, register: Callable[[Any], Any], hook: Callable[..., None]) -> None:
        self.waiting: WeakSet[Any] = WeakSet()
        self._register, self._hook = register, outside_the_compiler(hook)
        self._handle: Any = None

    def add(self, optimizer: Any) -> None:
        self.waiting.add(optimizer)
        self._handle = self._handle or self._register(self._hook)

    def discard(self, *optimizers: Any) -> None:
        self.waiting.difference_update(optimizers)
        if self._handle and not self.waiting:
            self._handle.remove()
            self._handle = None


def _zero_class() -> Any:
    return getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())


def _before_a_step(outer: Any, *_: Any) -> None:
    is_zero = isinstance(outer, _zero_class())
    if is_zero and getattr(outer, "optim", None) in _for_zero.waiting and outer.world_size > 1:
        outer.optim._zero_group = outer.process_group


def _has_unseen(optimizer: Any) -> bool:
    return any(flat(p) is UNSEEN for group in optimizer.param_groups for p in group["params"])


def _before_a_forward(module: Any, _: Any) -> None:
    kind = sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel
    if not isinstance(module, kind):
        return _for_fsdp1.discard()  # the last that waited may have died
    for unit in kind.fsdp_modules(module):
        parts, copies = fsdp1_groups(unit)
        replicas = dist.get_process_group_ranks(copies) if copies else [dist.get_rank()]
        _flats.update(dict.fromkeys(fsdp1_parameters(unit), Flat(parts, frozenset(replicas))))
    for optimizer in list(_for_fsdp1.waiting):
        if not _has_unseen(optimizer):
            optimizer._plan = None
            _for_fsdp1.discard(optimizer)


_for_zero = _Lookout(register_optimizer_step_pre_hook, _before_a_step)
_for_fsdp1 = _Lookout(register_module_forward_pre_hook, _before_a_forward)


def look_out(optimizer: Any) -> None:
    """For an optimizer that is new, or has new parameters."""
    if has_other_ranks():
        if _zero_class() and optimizer._plan is None:
            _for_zero.add(optimizer)
        if _has_unseen(optimizer):
            _for_fsdp1.add(optimizer)


def note_step(optimizer: Any) -> None:
    """If ZeRO holds this optimizer, its own step has begun by now."""
    _for_zero.discard(optimizer)
