"""A plain LoRA adapter as low-rank terms.

For E experts and rank r, PEFT keeps lora_A as [(E r), in] and lora_B as [out, (r E)]. One expert's
lora_B is so spread over every cache line, and the kernels get a copy that is [E, r, out].
"""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from ..quantized.low_rank import LowRank
from .families import layout_of
from .locating import folder_of
from .safetensors.files import mapped_file, read_json
from .tensors import Shape, Unsupported, some

FILES = ("adapter_config.json", "adapter_model.safetensors")
_PREFIX = "base_model.model."
# These say how it was made, or where its tensors go, which their names say too.
_IDLE = """
    peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode
    r lora_alpha use_rslora lora_dropout target_modules target_parameters exclude_modules
    layers_to_transform layers_pattern megatron_core qalora_group_size rank_pattern alpha_pattern
"""
_NEUTRAL: dict[str, list[object]] = {
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian"],
}


def low_rank(a: Tensor, b: Tensor, scaling: float, experts: int) -> LowRank:
    """PEFT's two weights, with a size for the experts. Gradients pass back through it."""
    b = b.float().T.unflatten(0, (-1, experts)).transpose(0, 1)
    return LowRank(a.float().unflatten(0, (experts, -1)).contiguous(), (b * scaling).contiguous())


class Terms(Protocol):
    """An adapter of either kind. Each term is taken once, as with `Tensors`."""

    def term(self, module: str, shape: Shape) -> LowRank | None: ...

    def finish(self) -> None: ...


class Adapter:
    """A folder that PEFT saved. Raises Unsupported for all that only PEFT can run or diagnose."""

    def __init__(self, folder: Path) -> None:
        if not all((folder / name).is_file() for name in FILES):
            raise Unsupported("the adapter is not in a safetensors file")
        config = self._config = read_json(folder / FILES[0])
        for name in config.keys() - set(_IDLE.split()):
            if config[name] and config[name] not in _NEUTRAL.get(name, ()):
                raise Unsupported(f"the adapter has {name}")
        if config.get("peft_type") != "LORA":
            raise Unsupported("the adapter is not LoRA")
        self._left = mapped_file(folder / FILES[1])

    def _is_wanted(self, module: str) -> bool:
        """Whether the config names it in so many words, so that its tensors cannot be absent."""
        config = self._config
        lists = (config.get(key) for key in ("target_modules", "target_parameters"))
        names = [name for names in lists if isinstance(names, list) for name in names]
        is_narrowed = config.get("layers_to_transform") or config.get("exclude_modules")
        return not is_narrowed and any(
            f".{module}".endswith(f".{name.removesuffix('.weight')}") for name in names
        )

    def _setting(self, module: str, patterns: str, usual: str) -> Any:
        """PEFT itself doubles the rank of gate_up_proj so, when it is asked for by its parts."""
        others = (self._config.get(patterns) or {}).items()
        matching = (value for key, value in others if re.match(rf"(.*\.)?({key})$", module))
        return next(matching, self._config[usual])

    def term(self, module: str, shape: Shape) -> LowRank | None:
        (*stack, rows, channels), rank = shape, self._setting(module, "rank_pattern", "r")
        experts, places = math.prod(stack), [module]
        if stack:  # a wrapper for each of the two parameters, and the first lies inside the second
            owner, _, key = module.rpartition(".")
            is_first = key != "down_proj"
            places = [f"{owner}.base_layer", owner] if is_first else [owner]
        for place in places:
            keys = [f"{_PREFIX}{place}.lora_{side}.weight" for side in "AB"]
            found = [self._left[key].shape for key in keys if key in self._left]
            if found == [(experts * rank, channels), (rows, experts * rank)]:
                divisor = math.sqrt(rank) if self._config.get("use_rslora") else rank
                a, b = (self._left.pop(key) for key in keys)
                alpha = self._setting(module, "alpha_pattern", "lora_alpha")
                term = low_rank(a, b, alpha / divisor, experts)
                return term if stack else LowRank(term.a[0], term.b[0])
        if self._is_wanted(module):
            raise Unsupported(f"the adapter has no tensors that fit {module}")
        return None

    def finish(self) -> None:
        if self._left:
            raise Unsupported(f"the decoder has no place for {some(sorted(self._left))}")


def check_adapter(name: str) -> None:
    """Of a path, before the model is fetched for it."""
    path = Path(name).expanduser()
    is_local = path.exists() or name.startswith((".", "/", "~")) or name.lower().endswith(".gguf")
    is_llama_cpps = path.is_file() and not path.match("adapter_*.[!gG]*")  # or one of PEFT's two
    for part in ("adapter_config.json", "adapter_model.*"):
        if is_local and not is_llama_cpps and not any(path.glob(part)):
            raise FileNotFoundError(
                f"the adapter {name} has no {part}; give the folder that PEFT saved, or "
                "llama.cpp's adapter file"
            )


def open_adapter(name: str, config: Mapping[str, Any], hub: dict[str, Any]) -> Terms:
    """llama.cpp's file, or PEFT's folder or hub name, for the model that has this config."""
    check_adapter(name)
    if not os.path.isfile(name := os.path.expanduser(name)):
        return Adapter(folder_of(name, hub, ["adapter_*"]))
    from .gguf.adapter import AdapterFile  # which needs the gguf package

    return AdapterFile(Path(name), layout_of(config))
