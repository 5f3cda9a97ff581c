"""A plain LoRA adapter as low-rank terms.

For E experts and rank r, PEFT keeps lora_A as [(E r), in] and lora_B as [out, (r E)]. One expert's
lora_B is so spread over every cache line, and the kernels get a copy that is [E, r, out].
"""

import math
from pathlib import Path

from torch import Tensor

from ..quantized.low_rank import LowRank
from .safetensors.files import mapped_file, read_json
from .tensors import Shape, Unsupported, some

FILES = ("adapter_config.json", "adapter_model.safetensors")
_PREFIX = "base_model.model."
# These say how it was made, or where its tensors go, which their names say too.
_IDLE = """
    peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode
    r lora_alpha use_rslora lora_dropout target_modules target_parameters exclude_modules
    layers_to_transform layers_pattern megatron_core qalora_group_size
"""
_NEUTRAL: dict[str, list[object]] = {
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian"],
}


def low_rank(a: Tensor, b: Tensor, scaling: float, experts: int) -> LowRank:
    """PEFT's two weights, with a size for the experts. Gradients pass back through it."""
    b = b.float().T.unflatten(0, (-1, experts)).transpose(0, 1)
    return LowRank(a.float().unflatten(0, (experts, -1)).contiguous(), (b * scaling).contiguous())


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

    def term(self, module: str, shape: Shape) -> LowRank | None:
        (*stack, rows, channels), rank = shape, self._config["r"]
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
                term = low_rank(a, b, self._config["lora_alpha"] / divisor, experts)
                return term if stack else LowRank(term.a[0], term.b[0])
        if self._is_wanted(module):
            raise Unsupported(f"the adapter has no tensors that fit {module}")
        return None

    def finish(self) -> None:
        if self._left:
            raise Unsupported(f"the decoder has no place for {some(sorted(self._left))}")
