"""The frequencies of rotary positions, from a model's `rope_parameters`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..decoder import Rotary
from .settings import Settings
from .tensors import Unsupported

# What each type reads, beside `_OF_ALL`. The sections are for images, and text has them all alike.
_OF_ALL = "rope_type type rope_theta partial_rotary_factor mrope_section mrope_interleaved"
_KEYS = {
    "default": "",
    "linear": "factor",
    "proportional": "factor",  # the frequencies are those of a whole head, and the last ones are 0
    "llama3": "factor low_freq_factor high_freq_factor original_max_position_embeddings",
    "yarn": "factor original_max_position_embeddings attention_factor beta_fast beta_slow mscale "
    "mscale_all_dim truncate",
    "longrope": "factor original_max_position_embeddings attention_factor short_factor long_factor",
}


def parameters_of(settings: Settings) -> dict[str, Any]:
    """In today's form, whichever the config has."""
    given = settings.rope_scaling or settings.rope_parameters or {}
    usual = {
        "rope_type": given.get("type", "default"),
        "rope_theta": settings.rope_theta,
        "partial_rotary_factor": getattr(settings, "partial_rotary_factor", 1.0),
    }
    return usual | dict(given)


def kept_by_llama3(frequencies: Tensor, context: int, low: float, high: float) -> Tensor:
    """The share of each frequency that is not slowed down, by its turns within the context."""
    return ((context * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)


def _kept_by_yarn(p: Mapping[str, Any], width: int, context: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        return width / 2 * math.log(context / (2 * math.pi * times), p["rope_theta"])

    fast, slow = pair_that_turns(p.get("beta_fast") or 32), pair_that_turns(p.get("beta_slow") or 1)
    if p.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, width - 1)
    pairs = torch.arange(width // 2, dtype=torch.float32, device="cpu")
    return 1 - ((pairs - fast) / (slow - fast or 0.001)).clamp(0, 1)


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def rotary(parameters: Mapping[str, Any], head_dim: int, settings: Settings) -> Rotary:
    """In float32, as models are trained with."""
    p, kind = parameters, parameters["rope_type"]
    if kind not in _KEYS:
        raise Unsupported(f"rotary positions of the type {kind}")
    if unknown := p.keys() - {*_OF_ALL.split(), *_KEYS[kind].split()}:
        raise Unsupported(f"the decoder does not know the rotary setting {min(unknown)}")
    turned = int(head_dim * p.get("partial_rotary_factor", 1))
    width, longest = (
        head_dim if kind == "proportional" else turned,
        settings.max_position_embeddings,
    )
    steps = torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width
    frequencies, kept, gain = 1 / p["rope_theta"] ** steps, torch.zeros_like(steps), 1.0
    context = p.get("original_max_position_embeddings", longest)
    factor = 1.0 if kind == "default" else p.get("factor") or longest / context
    long = None
    if kind == "proportional":
        frequencies[turned // 2 :] = 0
    elif kind == "llama3":
        kept = kept_by_llama3(frequencies, context, p["low_freq_factor"], p["high_freq_factor"])
    elif kind == "yarn":
        kept, gain = _kept_by_yarn(p, width, context), yarn_gain(factor)
        if p.get("mscale") and p.get("mscale_all_dim"):
            gain = yarn_gain(factor, p["mscale"]) / yarn_gain(factor, p["mscale_all_dim"])
    elif kind == "longrope":
        gain = math.sqrt(1 + math.log(max(factor, 1), context))
        factor, far = (steps.new_tensor(p[f"{length}_factor"]) for length in ("short", "long"))
        if not factor.shape == far.shape == steps.shape:
            raise Unsupported(f"longrope needs {len(steps)} short and long factors")
        long = None if torch.equal(factor, far) else frequencies / far
    gain = gain if p.get("attention_factor") is None else p["attention_factor"]
    return Rotary(
        frequencies * kept + frequencies / factor * (1 - kept), gain, False, long, context
    )
