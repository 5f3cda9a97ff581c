"""Checking a state dict, and keeping the dtypes that torch's loader would cast away."""

from typing import Any

import torch
from torch import Tensor

from .. import options, shards
from ..options import Group
from ..rule import Rule
from ..tracing.trace import MissingHyperparameter, Update
from .codecs import BLOCKS, has_codes
from .keys import AVERAGE, CODES, SCALES, STEP
from .layout import (
    MASTER_KEYS,
    change,
    check_state,
    is_intact_master,
    slot_changes,
    storage_of,
    suits_kernel,
)
from .masters import wide
from .pages import on_large_pages
from .upgrading import upgraded


def _loaded_groups(rule: Rule, groups: list[Group], saved: list[Group]) -> list[Group]:
    saved = [*map(upgraded, groups, saved), *saved[len(groups) :]]
    sizes, saved_sizes = ([len(group["params"]) for group in side] for side in (groups, saved))
    if sizes != saved_sizes:
        raise ValueError(
            f"the state dict has parameter groups of sizes {saved_sizes}, but the optimizer has "
            f"{sizes}; build it with the groups that it was saved with"
        )
    loaded = []
    for group, values in zip(groups, saved, strict=True):
        if (version := values.get(options.FORMAT_KEY, 1)) not in range(
            1, options.NEWEST_FORMAT + 1
        ):
            raise ValueError(
                f"the state dict has format {version!r}, but this numbakern reads up to "
                f"{options.NEWEST_FORMAT}; upgrade numbakern"
            )
        # Options that the state dict does not mention, as torch's do not, stay as they were given.
        merged = {**{k: v for k, v in group.items() if k in options.DEFAULTS}, **values}
        if isinstance(name := merged.get("state_dtype"), str):
            merged["state_dtype"] = options.STATE_DTYPES_BY_NAME.get(name, name)
        if options.FORMAT_KEY in values and "seed" not in values and options.draws_noise(merged):
            merged["seed"] = merged.get("seed", 0) % (1 << options.SEED_BITS)  # it ran on this one
        options.check(merged)
        try:
            rule.update(merged)
        except MissingHyperparameter as error:
            raise ValueError(
                f"the state dict has no {error.name!r}, so it is not one of {rule.name}"
            ) from None
        loaded.append(merged)
    options.guard(loaded)
    return loaded


def _without_stand_ins(name: str, update: Update, saved: Any) -> Any:
    """Undo what `saving.py` and our `LoadPlanner` put in place of a slot or of its codes."""
    if not isinstance(saved, dict):
        return saved
    state = {key: value for key, value in saved.items() if value is not None}
    for slot in filter(lambda slot: has_codes(state, slot), update.slots):
        codes = state[slot + CODES]
        if isinstance(state.pop(slot, None), Tensor):
            raise ValueError(
                f"the state of {name} has {slot} both in float and in 8 bits, as torch's "
                "full_state_dict=True leaves it when the two sides differ; load with the "
                "state_dtype that it was saved with, and then change that with fuse(optimizer, ...)"
            )
        if isinstance(codes, Tensor) and codes.is_floating_point():
            if slot + SCALES in state:
                raise ValueError(
                    f"{slot + CODES} of {name} is {codes.dtype}, so it has been through another "
                    "optimizer's loader; load the state dict as it was saved"
                )
            state[slot] = state.pop(slot + CODES)
    return state


def _copied(value: Tensor, dtype: torch.dtype, param: Tensor) -> Tensor:
    if (
        value.shape == param.shape
        and not value.is_sparse
        and shards.placement(value) == shards.placement(param)
    ):
        on_large_pages(shards.local(new := torch.empty_like(param, dtype=dtype)))
        return new.copy_(value)
    return value.to(param.device, dtype, copy=True)


def _loaded_state(update: Update, group: Group, param: Tensor, saved: Any) -> dict[str, Any]:
    """Copies, so that stepping never writes into the caller's state dict."""
    kept = storage_of(param, group, update) if suits_kernel(param) else None
    dtypes = MASTER_KEYS | {AVERAGE: wide(param.dtype)}
    if not (update.summand if kept is None else kept.codec is BLOCKS):
        dtypes |= dict.fromkeys(update.slots, kept.slot_dtype if kept else param.dtype)
    state = {}
    for key, value in saved.items():
        if key == STEP:
            device = param.device if group.get("capturable") else "cpu"
            value = torch.tensor(float(value), dtype=torch.float32, device=device)
        elif isinstance(value, Tensor):
            if key in MASTER_KEYS and not is_intact_master(key, value):
                continue
            value = _copied(value, dtypes.get(key, value.dtype), param)
        state[key] = value
    # Floats become codes at once, so that the next state dict has the keys of any later one.
    place = shards.placement(param)
    floats = [state.get(slot) for slot in update.slots]
    has_floats = all(x is not None and shards.placement(x) == place for x in floats)
    if kept and kept.codec is BLOCKS and has_floats:
        change(state, slot_changes(update, kept, param, state, 0))
    return state


def load(
    rule: Rule, groups: list[Group], state_dict: dict[str, Any]
) -> tuple[list[Group], dict[Any, Any]]:
    """The groups, with numbers for parameters, and the state by parameter. Changes nothing."""
    loaded = _loaded_groups(rule, groups, state_dict["param_groups"])
    saved = dict(state_dict["state"])
    state = {}
    for group, values in zip(groups, loaded, strict=True):
        update = rule.update(values)
        for param, number in zip(group["params"], values["params"], strict=True):
            if number in saved:
                name = f"parameter {number}"
                entries = _without_stand_ins(name, update, saved.pop(number))
                check_state(name, update, rule.counts_steps, param, entries)
                state[param] = _loaded_state(update, values, param, entries)
    return loaded, {**saved, **state}
