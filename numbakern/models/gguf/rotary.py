"""Rotary embeddings, as transformers' `rope_parameters`."""

import math
from typing import Any

import torch
from torch import Tensor

from ..rotary import kept_by_llama3, yarn_gain
from .errors import damaged
from .metadata import Metadata

DIVISORS = "rope_freqs.weight"  # what each frequency is divided by
_LLAMA3_CONTEXT, _LLAMA3_LOW, _LLAMA3_HIGH = 8192, 1.0, 4.0


def llama3_divisors(
    theta: float,
    width: int,
    factor: float,
    bounds: tuple[int, float, float] = (_LLAMA3_CONTEXT, _LLAMA3_LOW, _LLAMA3_HIGH),
) -> Tensor:
    frequencies = theta ** -(torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / width)
    kept = kept_by_llama3(frequencies, *bounds)
    return (1 / (kept + (1 - kept) / factor)).float()


def read_divisors(keys: Metadata, tensors: dict[str, Any], name: str, width: int) -> Tensor:
    if (found := list(tensors[name].shape) if name in tensors else "missing") != [width // 2]:
        raise damaged(keys.path, f"{name} is {found}, not [{width // 2}]")
    if not ((divisors := tensors[name].decoded()).isfinite() & (divisors > 0)).all():
        raise damaged(keys.path, f"{name} holds other values than positive numbers")
    return divisors


def _from_divisors(divisors: Tensor, theta: float, width: int, context: int) -> dict[str, Any]:
    """A config holds no tensors, so find the settings that give this one."""
    factor = float(divisors.max())
    # The converter works in fp32, and a factor of 32 magnifies its rounding.
    if torch.allclose(divisors, llama3_divisors(theta, width, factor), rtol=1e-5, atol=0):
        return {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": _LLAMA3_LOW,
            "high_freq_factor": _LLAMA3_HIGH,
            "original_max_position_embeddings": _LLAMA3_CONTEXT,
        }
    # LongRoPE takes any divisors. With the same at every length, it does nothing else.
    return {
        "rope_type": "longrope",
        "short_factor": divisors.tolist(),
        "long_factor": divisors.tolist(),
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context,
    }


def _yarn(keys: Metadata, factor: float, context: int, truncates: bool) -> dict[str, Any]:
    # The converter writes both transformers' `attention_factor`, which replaces the usual scale,
    # and others' `attn_factor`, which multiplies it, under this one key.
    usual, key = yarn_gain(factor), "rope.scaling.yarn_attn_factor"
    if not math.isclose(keys.positive(key, usual), usual, rel_tol=1e-6):
        raise keys.refusal(key, "and the file does not say which of two meanings that has")
    original = keys.count("rope.scaling.original_context_length", context, most=2**32)
    return {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": keys.positive("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.positive("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": keys.flag("rope.scaling.yarn_truncate", truncates),
    }


def read_rotary(
    keys: Metadata, tensors: dict[str, Any], width: int, context: int, yarn_truncates: bool = True
) -> dict[str, Any]:
    theta = keys.positive("rope.freq_base", 10000.0)
    factor = keys.positive("rope.scaling.factor", keys.positive("rope.scale_linear", 1.0))
    kind = keys.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise keys.refusal("rope.scaling.type")
    is_scaled = kind == "yarn" or (kind == "linear" and factor != 1)
    scaling: dict[str, Any] = {"rope_type": "default"}
    if DIVISORS in tensors:
        if is_scaled:
            raise keys.refusal("rope.scaling.factor", f"which cannot be combined with {DIVISORS}")
        scaling = _from_divisors(
            read_divisors(keys, tensors, DIVISORS, width), theta, width, context
        )
    elif kind == "yarn":
        scaling = _yarn(keys, factor, context, yarn_truncates)
    elif is_scaled:
        scaling = {"rope_type": "linear", "factor": factor}
    return {"rope_theta": theta, **scaling}
