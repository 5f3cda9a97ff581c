"""A parameter's state: which tensors it has, in which dtypes, and whether given ones fit."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.tensors import check_storage, is_dense, is_plain
from .. import shards
from ..options import Group, Precision, precision
from ..tracing.trace import Update
from .blocks import rows_and_width
from .codecs import BLOCKS, FLOATS, ROWS, Codec, as_codes, as_floats, has_codes
from .keys import AVERAGE, LOW_BITS, MASTER_COPY, STEP
from .masters import local_master, wide
from .pages import on_large_pages
from .roundings import COPIED_MASTER, NEAREST, SPLIT_MASTER, STOCHASTIC, Rounding

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MASTERS = {  # by the parameter's dtype: the rounding, and the key and dtype of what it stores
    torch.bfloat16: (SPLIT_MASTER, LOW_BITS, torch.int16),
    torch.float16: (COPIED_MASTER, MASTER_COPY, torch.float32),
}
MASTER_KEYS = {key: dtype for _, key, dtype in MASTERS.values()}
# Below these, 8 bits save little: biases and norms are small, and each row needs a scale.
MIN_CODED_ELEMENTS, MIN_CODED_WIDTH = 4096, 16

Changes = dict[str, Tensor | None]  # to a state, where None takes a key away


class Storage(NamedTuple):
    """How the options apply to a parameter."""

    param_rounding: Rounding
    codec: Codec
    slot_rounding: Rounding
    slot_dtype: torch.dtype
    master_key: str | None

    @property
    def is_stochastic(self) -> bool:
        return STOCHASTIC in (self.param_rounding, self.slot_rounding)


def storage(dtype: torch.dtype, options: Precision, codec: Codec = FLOATS) -> Storage:
    rounding, master_key = NEAREST, None
    if options.master_weights and dtype in MASTERS:
        rounding, master_key, _ = MASTERS[dtype]
    elif options.stochastic_rounding and dtype is torch.float16:
        raise ValueError("stochastic_rounding is for bfloat16; for float16 use master_weights=True")
    elif options.stochastic_rounding and dtype is torch.bfloat16:
        rounding = STOCHASTIC
    if codec is BLOCKS:
        return Storage(rounding, codec, STOCHASTIC, torch.int8, master_key)
    if codec is ROWS or options.state_dtype is torch.int8:
        return Storage(rounding, codec, NEAREST, wide(dtype), master_key)
    is_wide = master_key or dtype is torch.float16  # float16 moments would underflow
    slot_dtype = options.state_dtype or (torch.float32 if is_wide else dtype)
    # Rounded to nearest, 0.999 v is v again. Only plain bfloat16 training does that, as torch's.
    is_stochastic = slot_dtype is torch.bfloat16 and (dtype, rounding) != (torch.bfloat16, NEAREST)
    return Storage(
        rounding, codec, STOCHASTIC if is_stochastic else NEAREST, slot_dtype, master_key
    )


def _suits_blocks(param: Tensor) -> bool:
    """A vector's shards would cut its blocks, so they stay in float."""
    width = rows_and_width(param.shape)[1]
    is_large = param.numel() >= MIN_CODED_ELEMENTS and width >= MIN_CODED_WIDTH
    is_cut = not shards.has_whole_rows(param) or (param.dim() == 1 and shards.placement(param))
    return is_large and not is_cut


def storage_of(param: Tensor, group: Group, update: Update) -> Storage:
    options, codec = precision(group), ROWS if update.summand else FLOATS
    if options.state_dtype is torch.int8 and update.slots and codec is FLOATS:
        codec = BLOCKS if _suits_blocks(param) else FLOATS
    return storage(param.dtype, options, codec)


def suits_kernel(param: Tensor) -> bool:
    return (
        param.dtype in KERNEL_DTYPES
        and is_plain(shards.local(param))
        and not shards.is_partial(param)
    )


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape step through memory alike."""
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return a.stride() == b.stride() or not a.numel() or all(n == 1 or i == j for n, i, j in strides)


def slot_shapes(update: Update, param: Tensor, state: Mapping[str, Any]) -> dict[str, torch.Size]:
    """The keys and shapes of the rule's slots, as `state` stores them."""
    floats = ROWS if update.summand else FLOATS
    return {
        slot + part.suffix: part.shape(param.shape)
        for slot in update.slots
        for part in (BLOCKS if floats is FLOATS and has_codes(state, slot) else floats).parts
    }


def check_state(name: str, update: Update, needs_step: bool, param: Tensor, state: Any) -> None:
    """Refuse state that is not this parameter's, or is not whole."""
    if not isinstance(state, Mapping):
        raise TypeError(f"the state of {name} must be a dict, but is {state!r}")
    shapes = slot_shapes(update, param, state)
    if needs_step:
        needed = [STEP, *shapes] if state.keys() - {AVERAGE} else []
    else:
        needed = list(shapes) if any(has_codes(state, slot) for slot in update.slots) else []
    if missing := [key for key in needed if state.get(key) is None]:
        raise ValueError(
            f"the state of {name} lacks {missing}; it was made by another optimizer, or with "
            "other settings, so use those or start a new state"
        )
    for key, shape in (shapes | dict.fromkeys((*MASTER_KEYS, AVERAGE), param.shape)).items():
        value = state.get(key)
        if value is not None and not (isinstance(value, Tensor) and value.shape == shape):
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"{key} of {name} is {found}, but the parameter has shape {list(param.shape)}; "
                "use the state that was saved with this model"
            )
        if value is not None and is_plain(shards.local(value)):
            check_storage(f"{key} of {name}", shards.local(value))
    step = state.get(STEP, 0)
    if not (step.numel() == 1 if isinstance(step, Tensor) else isinstance(step, (int, float))):
        raise ValueError(f"step of {name} is {step!r}, but must be one number")
    if isinstance(step, Tensor) and is_plain(step):
        check_storage(f"step of {name}", step)


def is_intact_master(key: str, value: Tensor) -> bool:
    """torch's loader casts it to the parameter's 16 bits, and so to nonsense."""
    return value.dtype in (MASTER_KEYS[key], torch.float32)


def _fits(value: Tensor, dtype: torch.dtype, param: Tensor, kept: Storage) -> bool:
    shard, order = shards.local(value), shards.local(param)
    if not (value.dtype is dtype and is_plain(shard) and not shard.is_neg()):
        return False
    if kept.codec.has_rows:
        return shard.is_contiguous()
    # One with gaps is updated through a copy, so it is the copy's order that counts.
    return same_order(shard, order if is_dense(order) else torch.empty_like(order, device="meta"))


def _empty(param: Tensor, shape: torch.Size, dtype: torch.dtype, kept: Storage) -> Tensor:
    if not kept.codec.has_rows:
        on_large_pages(shards.local(new := torch.empty_like(param, dtype=dtype)))
        return new
    shard = shards.local(param)
    rows = shard.shape[:1] if shards.placement(param) else shape[:1]
    size = shard.shape if shape == param.shape else (*rows, *shape[1:])
    return shards.like(param, on_large_pages(shard.new_empty(size, dtype=dtype)), shape)


def slot_changes(
    update: Update, kept: Storage, param: Tensor, state: Mapping[str, Any], start: float
) -> Changes:
    """What brings each slot into the form that `kept` asks for. New ones hold `start`."""
    changes: Changes = {}
    for slot in update.slots:
        parts = {slot + part.suffix: part for part in kept.codec.parts}
        dtypes = {key: part.dtype or kept.slot_dtype for key, part in parts.items()}
        if all(
            state.get(key) is not None and _fits(state[key], dtype, param, kept)
            for key, dtype in dtypes.items()
        ):
            continue
        new = {
            key: _empty(param, parts[key].shape(param.shape), dtypes[key], kept) for key in parts
        }
        source: Mapping[str, Any] = state
        if not (kept.codec is BLOCKS and has_codes(state, slot)):
            values = as_floats(state, slot)
            if kept.codec is BLOCKS and (values is not None or start):
                values = torch.full_like(param, start) if values is None else values
                source = as_codes(slot, values)
            else:
                source = {slot: values}
        for key, tensor in new.items():
            value = source.get(key)
            changes[key] = tensor.fill_(start) if value is None else tensor.copy_(value.detach())
        forms = {slot + part.suffix for codec in (FLOATS, BLOCKS) for part in codec.parts}
        changes |= dict.fromkeys((forms - new.keys()) & state.keys())
    return changes


def replacements(
    update: Update,
    needs_step: bool,
    group: Group,
    param: Tensor,
    state: Mapping[str, Any],
    start: float,
) -> Changes:
    """What to change in checked `state` for the kernel to use it: whatever it lacks, and copies of
    what has another dtype, or another layout than the parameter.
    """
    kept, step = storage_of(param, group, update), state.get(STEP, 0)
    changes: Changes = {}
    step_fits = (
        type(step) is Tensor
        and step.dtype is torch.float32
        and is_plain(step)
        and not step.is_neg()
    )
    if (needs_step or kept.is_stochastic) and not step_fits:
        changes[STEP] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
    changes |= slot_changes(update, kept, param, state, start)

    wanted = {kept.master_key: MASTER_KEYS[kept.master_key]} if kept.master_key else {}
    if group.get("ema_decay") is not None:
        wanted[AVERAGE] = wide(param.dtype)
    elif AVERAGE in state:  # it would go stale
        changes[AVERAGE] = None
    for key, dtype in wanted.items():
        value = state.get(key)
        if value is not None and _fits(value, dtype, param, kept):
            continue
        changes[key] = new = _empty(param, param.shape, dtype, kept)
        if value is not None and (key == AVERAGE or is_intact_master(key, value)):
            new.copy_(value.detach())
        elif key == AVERAGE:
            shards.local(new).copy_(local_master(param, group, {**state, **changes}))
        else:
            new.zero_()  # which reads as the parameter
    return changes


def change(state: dict[str, Any], changes: Changes) -> None:
    for key, value in changes.items():
        if value is None:
            state.pop(key, None)
        else:
            state[key] = value
