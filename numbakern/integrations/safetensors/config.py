"""A folder's config.json, as the config of the float model that it stands for."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ...moe.experts import MAX_EXPERTS
from ...quantized.stored import MAX_CHANNELS
from .schemes import KEYS

# transformers makes lists and modules by these counts, before anything is compared with the files.
_LIMITS = {
    r"(^|_)(n|num)_(\w+_)?(layer|block)s?$": 1024,
    r"(^|_)(n|num)_(\w+_)?(expert|head|group)s?$": MAX_EXPERTS,
    r"^num_labels$|_(size|dim|rank)$": MAX_CHANNELS,
}


def check_counts(fields: Mapping[str, Any]) -> None:
    for key, value in fields.items():
        if isinstance(value, Mapping):
            check_counts(value)
        for pattern, limit in _LIMITS.items():
            if isinstance(value, int) and abs(value) > limit and re.search(pattern, key):
                raise ValueError(f"{key} is {value}, and the limit is {limit}")


def empty_model(folder: Path) -> tuple[PreTrainedConfig, PreTrainedModel]:
    """The config without its quantisation, and its model on the meta device."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for part in (config, config.get_text_config()):
            for key in KEYS:
                vars(part).pop(key, None)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)
    except Exception as error:  # a bad field raises whatever its first use does
        raise ValueError(f"transformers cannot build a language model from it: {error}") from error
    return config, model
