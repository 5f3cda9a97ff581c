"""What we use of PEFT beyond its public interface. A name that has moved is announced."""

import importlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

from torch import nn

Decorator = Callable[[Any], Any]
ON_LINEAR, ON_PARAMETER = "peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.ParamWrapper"
TRAINED_COPY = "peft.utils.other.ModulesToSaveWrapper"
TUNED_COPY = "peft.tuners.ln_tuning.layer.LNTuningLayer"

try:
    peft: Any = importlib.import_module("peft")
except ImportError:  # then nothing can use it
    peft = None


def _warn(name: str) -> None:
    warnings.warn(
        f"this PEFT has no {name}, so adapters may miss parts of a quantised model; upgrade PEFT "
        "and numbakern",
        stacklevel=3,
    )


def wrap(path: str, name: str, decorator: Decorator) -> None:
    if peft is None:
        return
    try:
        owner = attrgetter(path)(peft) if path else peft
        setattr(owner, name, decorator(getattr(owner, name)))
    except AttributeError:
        _warn(f"{path}.{name}")


def with_real_parameters(function: Any) -> Any:
    """`low_cpu_mem_usage` would send those that `function` makes to the meta device."""
    try:
        return peft.utils.integrations.skip_init_on_device(function)
    except AttributeError:
        if peft:
            _warn("utils.integrations.skip_init_on_device")
        return function


def is_a(module: Any, kind: str) -> bool:
    """Whether its class is exactly that one."""
    return f"{type(module).__module__}.{type(module).__name__}" == kind


def is_kind_of(module: Any, base: str) -> bool:
    """`base` is "BaseTuner" or "BaseTunerLayer"."""
    return peft is not None and isinstance(module, getattr(peft.tuners.tuners_utils, base))


def is_wrapper(module: Any) -> bool:
    """Whether it is one of PEFT's layers, which hold a module of the model."""
    return hasattr(type(module), "adapter_layer_names")


@contextmanager
def each_replacement(tuner: Any, decorator: Decorator) -> Iterator[None]:
    """Wrap what gives one module its adapter: `create(config, adapter, target, ...)`."""
    tuner._create_and_replace = decorator(tuner._create_and_replace)
    try:
        yield
    finally:
        del tuner._create_and_replace


def check_layout_of_experts(layer: Any) -> None:
    """Before this flag, PEFT put lora_A on the outputs' side of most experts."""
    if not hasattr(layer, "_did_swap_in_out_features"):
        raise RuntimeError("this PEFT lays out adapters of experts in another way; upgrade it")


def adapters_to_merge(layer: Any, names: list[str] | None) -> list[str]:
    return peft.tuners.tuners_utils.check_adapters_to_merge(layer, names)


def forget_first_adapter(model: nn.Module) -> None:
    """`add_adapter` sets this before it is refused, and could then not be called again."""
    if not hasattr(model, "peft_config"):
        vars(model).pop("_hf_peft_config_loaded", None)
