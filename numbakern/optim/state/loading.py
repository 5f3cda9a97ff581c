"""Checking a state dict, and keeping the dtypes that torch's loader would cast away."""

from typing import Any

import torch
from torch import Tensor

from .. import options, shards
from ..rule import Group, Rule
from .layout import MASTER_KEYS, check_state, storage, suits_kernel


def _loaded_groups(rule: Rule, groups: list[Group], saved: list[Group]) -> list[Group]:
    sizes, saved_sizes = ([len(group["params"]) for group in side] for side in (groups, saved))
    if sizes != saved_sizes:
        raise ValueError(
            f"the state dict has parameter groups of sizes {saved_sizes}, but the optimizer has "
            f"{sizes}; build it with the groups that it was saved with"
        )
    loaded = []
    for group, values in zip(groups, saved, strict=True):
        if (version := values.get(options.FORMAT_KEY, 1)) not in range(
            1, options.FORMAT_VERSION + 1
        ):
            raise ValueError(
                f"the state dict has format {version!r}, but this numbakern reads up to "
                f"{options.FORMAT_VERSION}; upgrade numbakern"
            )
        # Options that the state dict does not mention, as torch's do not, stay as they were given.
        merged = {**{k: v for k, v in group.items() if k in options.DEFAULTS}, **values}
        options.check(merged)
        try:
            rule.read(merged)
        except KeyError as error:
            raise ValueError(
                f"the state dict has no {error}, so it is not one of {rule.name}"
            ) from None
        loaded.append(merged)
    options.guard(loaded)
    return loaded


def _loaded_state(rule: Rule, group: Group, param: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
    """Copies, so that stepping never writes into the caller's state dict."""
    dtype = (
        storage(param.dtype, options.precision(group)).moment_dtype
        if suits_kernel(param)
        else param.dtype
    )
    state = {}
    for key, value in saved.items():
        if key == "step":
            device = param.device if group.get("capturable") else "cpu"
            value = torch.tensor(float(value), dtype=torch.float32, device=device)
        elif isinstance(value, Tensor):
            wanted = dtype if key in rule.moments(group) else value.dtype
            if key in MASTER_KEYS and value.dtype is not MASTER_KEYS[key]:
                continue  # it has been through torch's loader, which casts it to nonsense
            if (
                value.shape == param.shape
                and not value.is_sparse
                and shards.placement(value) == shards.placement(param)
            ):
                value = torch.empty_like(param, dtype=wanted).copy_(value)
            else:
                value = value.to(param.device, wanted, copy=True)
        state[key] = value
    return state


def load(
    rule: Rule, groups: list[Group], state_dict: dict[str, Any]
) -> tuple[list[Group], dict[Any, Any]]:
    """The groups, with numbers for parameters, and the state by parameter. Changes nothing."""
    loaded = _loaded_groups(rule, groups, state_dict["param_groups"])
    saved = dict(state_dict["state"])
    state = {}
    for group, values in zip(groups, loaded, strict=True):
        for param, number in zip(group["params"], values["params"], strict=True):
            if number in saved:
                check_state(f"parameter {number}", rule, values, param, saved[number])
                state[param] = _loaded_state(rule, values, param, saved.pop(number))
    return loaded, {**saved, **state}
