"""The sampling flags, and `model.generate()` with our sampler choosing its tokens."""

import argparse
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from ..decoder.sampling import Sampling, sample

_FLAGS = {
    "temperature": (float, "0 takes the likeliest token"),
    "top_k": (int, "keep this many tokens; 0 keeps all"),
    "top_p": (float, "keep the likeliest tokens that hold this much probability"),
    "min_p": (float, "keep the tokens that have this share of the best one's probability"),
    "repetition_penalty": (float, "above 1, tokens that have occurred become less likely"),
}
_UNSET = Sampling(top_k=50)  # what transformers takes where a generation config says nothing
# Settings that only transformers' own sampling honours, with the values that turn them off.
_FOREIGN = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "top_h": None,
    "watermarking_config": None,
    "prompt_lookup_num_tokens": None,
}


def _setting(name: str, kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        try:
            Sampling(**{name: value})
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return value

    return number


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**64 - 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "unset ones follow the model's generation config")
    for name, (kind, text) in _FLAGS.items():
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, type=_setting(name, kind), metavar="N", help=text)
    group.add_argument("--seed", type=_seed, metavar="N", help="draw the same tokens on each run")


def start(arguments: argparse.Namespace) -> dict[str, Any]:
    """Apply the seed, and return the other flags as options of `generate`."""
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
    return {name: getattr(arguments, name) for name in _FLAGS}


class _Chooser:
    """A logits processor that draws each row's token, and leaves it as the greedy choice."""

    def __init__(self, sampling: Sampling, mask: Tensor) -> None:
        self._sampling, self._paddings = sampling, mask.argmax(1).tolist()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        chosen = torch.zeros_like(scores)
        for row, padding in enumerate(self._paddings):
            chosen[row, sample(scores[row], self._sampling, input_ids[row, padding:])] = 1
        return chosen


def generate(model: Any, input_ids: Tensor, **options: Any) -> Any:
    """`model.generate()`. A temperature above 0, or any cut-off, turns sampling on."""
    config = model.generation_config
    usual = {name: value for name in _FLAGS if (value := getattr(config, name, None)) is not None}
    given = {name: value for name in _FLAGS if (value := options.pop(name, None)) is not None}
    sampling = replace(_UNSET, **usual | given)
    if not options.pop("do_sample", config.do_sample or given.keys() - {"repetition_penalty"}):
        sampling = replace(sampling, temperature=0.0)
    mask = options.setdefault("attention_mask", torch.ones_like(input_ids))
    if all(getattr(config, name, None) in (None, off) for name, off in _FOREIGN.items()):
        options["logits_processor"] = [_Chooser(sampling, mask)]
        sampling = Sampling(temperature=0.0)
    if sampling.temperature:
        options |= asdict(sampling) | {"do_sample": True}
    else:  # transformers warns of sampling settings that a greedy search leaves unused
        options |= asdict(_UNSET) | {"do_sample": False, "min_p": None}
        options["repetition_penalty"] = sampling.repetition_penalty
    with torch.inference_mode():
        return model.generate(input_ids=input_ids, **options)
