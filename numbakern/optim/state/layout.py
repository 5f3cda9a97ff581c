"""A parameter's state: which tensors it has, in which dtypes, and whether given ones fit."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.tensors import check_storage, is_dense, is_plain
from .. import shards
from ..options import Precision, precision
from ..rule import Group, Rule
from .keepers import COPIED_MASTER, NEAREST, SPLIT_MASTER, STOCHASTIC, Keeper

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MASTERS = {  # by the parameter's dtype: the keeper, and the key and dtype of what it stores
    torch.bfloat16: (SPLIT_MASTER, "master_low_bits", torch.int16),
    torch.float16: (COPIED_MASTER, "master_copy", torch.float32),
}
MASTER_KEYS = {key: dtype for _, key, dtype in MASTERS.values()}


class Storage(NamedTuple):
    """How the options apply to parameters of one dtype."""

    param_keeper: Keeper
    moment_keeper: Keeper
    moment_dtype: torch.dtype
    master_key: str | None

    @property
    def is_stochastic(self) -> bool:
        return STOCHASTIC in (self.param_keeper, self.moment_keeper)


def storage(dtype: torch.dtype, options: Precision) -> Storage:
    keeper, master_key = NEAREST, None
    if options.master_weights and dtype in MASTERS:
        keeper, master_key, _ = MASTERS[dtype]
    elif options.stochastic_rounding and dtype is torch.float16:
        raise ValueError("stochastic_rounding is for bfloat16; for float16 use master_weights=True")
    elif options.stochastic_rounding and dtype is torch.bfloat16:
        keeper = STOCHASTIC
    is_wide = master_key or dtype is torch.float16  # float16 moments would underflow
    moment_dtype = options.state_dtype or (torch.float32 if is_wide else dtype)
    # Rounded to nearest, 0.999 v is v again. Only plain bfloat16 training does that, as torch's.
    is_stochastic = moment_dtype is torch.bfloat16 and (dtype, keeper) != (torch.bfloat16, NEAREST)
    return Storage(keeper, STOCHASTIC if is_stochastic else NEAREST, moment_dtype, master_key)


def suits_kernel(tensor: Tensor) -> bool:
    return (
        tensor.dtype in KERNEL_DTYPES
        and is_plain(shards.local(tensor))
        and not shards.is_partial(tensor)
    )


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape step through memory alike."""
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return a.stride() == b.stride() or not a.numel() or all(n == 1 or i == j for n, i, j in strides)


def check_state(name: str, rule: Rule, group: Group, param: Tensor, state: Any) -> None:
    """Refuse state that is not this parameter's, or is not whole."""
    if not isinstance(state, Mapping):
        raise TypeError(f"the state of {name} must be a dict, but is {state!r}")
    moments = list(rule.moments(group))
    needed = ["step", *moments] if state and rule.counts_steps else []
    if missing := [key for key in needed if state.get(key) is None]:
        raise ValueError(
            f"the state of {name} lacks {missing}; it was made by another optimizer, or with "
            "other settings, so use those or start a new state"
        )
    for key in (*moments, *MASTER_KEYS):
        value = state.get(key)
        if value is not None and not (isinstance(value, Tensor) and value.shape == param.shape):
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"{key} of {name} is {found}, but the parameter has shape {list(param.shape)}; "
                "use the state that was saved with this model"
            )
        if value is not None and is_plain(shards.local(value)):
            check_storage(f"{key} of {name}", shards.local(value))
    step = state.get("step", 0)
    if not (step.numel() == 1 if isinstance(step, Tensor) else isinstance(step, (int, float))):
        raise ValueError(f"step of {name} is {step!r}, but must be one number")
    if isinstance(step, Tensor) and is_plain(step):
        check_storage(f"step of {name}", step)


def _fits(value: Tensor, dtype: torch.dtype, param: Tensor) -> bool:
    shard = shards.local(value)
    order = param if is_dense(param) else torch.empty_like(param, device="meta")  # as its copy has
    return (
        value.dtype is dtype and is_plain(shard) and not shard.is_neg() and same_order(shard, order)
    )


def replacements(
    rule: Rule, group: Group, param: Tensor, state: Mapping[str, Any], start: float
) -> dict[str, Tensor]:
    """What to put into checked `state` for the kernel to use it: whatever it lacks, and copies of
    what has another dtype, or another layout than the parameter. New moments hold `start`.
    """
    kept, new = storage(param.dtype, precision(group)), {}
    step = state.get("step", 0)
    step_fits = (
        type(step) is Tensor
        and step.dtype is torch.float32
        and is_plain(step)
        and not step.is_neg()
    )
    if (rule.counts_steps or kept.is_stochastic) and not step_fits:
        new["step"] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
    wanted = dict.fromkeys(rule.moments(group), (kept.moment_dtype, start))
    if kept.master_key:
        wanted[kept.master_key] = (MASTER_KEYS[kept.master_key], 0)
    for key, (dtype, first) in wanted.items():
        value = state.get(key)
        if value is None or (key in MASTER_KEYS and value.dtype is not dtype):
            # A master of zeros reads as the parameter. So must one that torch's loader has cast.
            new[key] = torch.full_like(param, first, dtype=dtype)
        elif not _fits(value, dtype, shards.local(param)):
            new[key] = torch.empty_like(param, dtype=dtype).copy_(value.detach())
    return new
