"""The options that every fused optimizer adds to torch's.

They live in the parameter groups, and only if they are set. So they are saved and copied with
everything else, and an optimizer that uses none has exactly torch's state dict.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple, TypedDict

import torch

Group = dict[str, Any]
FORMAT_KEY, NEWEST_FORMAT = "numbakern_format", 2
OTHER_KEYS = (FORMAT_KEY, "shard_group")  # of ours that a saved group may have
STATE_DTYPES = (None, torch.int8, torch.bfloat16, torch.float32, torch.float64)
# torch's distributed state dicts cannot hold a dtype, so they have its name.
STATE_DTYPES_BY_NAME = {str(dtype): dtype for dtype in STATE_DTYPES if dtype}
# A group's `seed` says above its low 64 bits whether it is as given, or what `noise.py` drew from
# that. It has to say so itself, since ZeRO loads a group by overwriting the keys that were saved.
SEED_BITS, GIVEN, DRAWN = 64, 1, 2


class Options(TypedDict, total=False):
    max_grad_norm: float | None
    skip_nonfinite: bool
    master_weights: bool
    stochastic_rounding: bool
    state_dtype: torch.dtype | None
    ema_decay: float | None
    seed: int
    shard_group: Any


class Precision(NamedTuple):
    """The options that decide how a group's numbers are stored."""

    master_weights: bool = False
    stochastic_rounding: bool = False
    state_dtype: torch.dtype | None = None
    seed: int = 0


class Guard(NamedTuple):
    """The options that look at all gradients together."""

    max_grad_norm: float | None = None
    skip_nonfinite: bool = False


DEFAULTS = {**Precision._field_defaults, **Guard._field_defaults, "ema_decay": None}
UNGUARDED = Guard()


def precision(group: Group) -> Precision:
    return Precision._make([group.get(name, DEFAULTS[name]) for name in Precision._fields])


def guard(groups: list[Group]) -> Guard:
    """It is `UNGUARDED` itself if neither option is set."""
    found = {(g.get("max_grad_norm"), g.get("skip_nonfinite", False)) for g in groups}
    if len(found) > 1:
        raise ValueError(
            "max_grad_norm and skip_nonfinite cover all groups at once, but the groups differ; "
            "pass them to the optimizer, not to one group"
        )
    return UNGUARDED if not found or UNGUARDED in found else Guard(*found.pop())


def average_weight(group: Mapping[str, Any]) -> float:
    """The new weights' share of the average. The decay may change at every step."""
    if (decay := group.get("ema_decay")) is None:
        return 0.0
    if isinstance(decay, bool) or not (isinstance(decay, Real) and 0 <= float(decay) <= 1):
        raise ValueError(
            f"ema_decay is {decay!r}; use a number from 0 to 1, or None for no average"
        )
    return 1 - float(decay)


def draws_noise(values: Mapping[str, Any]) -> bool:
    is_narrow = values.get("state_dtype") in (torch.bfloat16, torch.int8)
    return bool(values.get("stochastic_rounding")) or is_narrow


def marked(seed: int, mark: int) -> int:
    return mark << SEED_BITS | seed % (1 << SEED_BITS)


def undrawn(seed: int = 0) -> int:
    """A user's seed, as a group holds it until its first step. One from a group stays as it is."""
    return seed if seed >> SEED_BITS == DRAWN else marked(seed, GIVEN)


def format_version(group: Group) -> int:
    """The oldest that has all the group's options."""
    return 2 if group.get("ema_decay") is not None or group.get("state_dtype") is torch.int8 else 1


def check(values: Mapping[str, Any]) -> None:
    """Check the options among a group's or a constructor's values."""
    for name in ("skip_nonfinite", "master_weights", "stochastic_rounding"):
        if values.get(name, False) not in (True, False):
            raise TypeError(f"{name} is {values[name]!r}; use True or False")
    norm = values.get("max_grad_norm")
    if norm is not None and not (isinstance(norm, Real) and float(norm) > 0):
        raise ValueError(f"max_grad_norm is {norm!r}; use a positive number, or None not to clip")
    if values.get("state_dtype") not in STATE_DTYPES:
        raise ValueError(
            f"state_dtype is {values['state_dtype']!r}; use one of {STATE_DTYPES} "
            "(float16 moments would underflow)"
        )
    if not isinstance(values.get("seed", 0), int):
        raise TypeError(f"seed is {values['seed']!r}; use an integer")
    average_weight(values)


def chosen(options: Options) -> dict[str, Any]:
    """The checked options that differ from their defaults, to be stored in groups."""
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected argument {name!r}; we add {list(Options.__annotations__)}")
    check(options)
    found = {k: v for k, v in options.items() if k in DEFAULTS and v != DEFAULTS[k]}
    if "seed" in found or draws_noise(found):
        found["seed"] = undrawn(options.get("seed", 0))
    return found
