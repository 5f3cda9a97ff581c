"""accelerate's saving and offloading, which take every weight for a plain tensor.

Neither has a hook, so they are wrapped here. They behave as before for a float model.
"""

import warnings
from collections.abc import Iterable, Iterator
from functools import wraps
from typing import Any

from torch import Tensor, nn

from ...moe.layer import Int8Experts
from ...quantized.module import QuantizedModule
from ...quantized.tensor import QuantizedWeight
from . import _compat, ties


def _is_beyond_safetensors(tensors: Iterable[Any]) -> bool:
    return any(isinstance(tensor, QuantizedWeight) for tensor in tensors)


def _pickling_state(own: Any) -> Any:
    """`load_state` finds either kind of file."""

    @wraps(own)
    def save(folder: Any, model_states: list[dict[str, Any]], *args: Any, **kwargs: Any) -> Any:
        if any(_is_beyond_safetensors(state.values()) for state in model_states):
            kwargs["safe_serialization"] = False
        return own(folder, model_states, *args, **kwargs)

    return save


def _pickling_model(own: Any) -> Any:
    """A refusal would come after the training, and lose it."""

    @wraps(own)
    def save_model(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_safe = args[2] if len(args) > 2 else kwargs.get("safe_serialization", True)
        if is_safe and _is_beyond_safetensors(model.state_dict().values()):
            warnings.warn(
                "safetensors cannot hold this model's quantised weights as they are, so save_model "
                "writes pytorch_model.bin; for safetensors, call save_pretrained",
                stacklevel=2,
            )
            args, kwargs["safe_serialization"] = args[:2], False
        return own(self, model, *args, **kwargs)

    return save_model


def _owner(module: Any, path: str) -> Any:
    """None for a wrong path, which accelerate will name."""
    try:
        return module.get_submodule(path)
    except AttributeError:
        return None


def _loading_in_place(own: Any) -> Any:
    """`load_checkpoint_in_model` would call the weight's class as it does `Parameter`."""

    @wraps(own)
    def set_tensor(
        module: Any, tensor_name: str, device: Any, value: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        path, _, key = tensor_name.rpartition(".")
        owner = _owner(module, path) if value is not None else None
        if isinstance(owner, QuantizedModule) and key in owner.plain_tensors():
            owner.load_state_dict({key: value}, strict=False)
        elif isinstance(weight := getattr(owner, key, None), QuantizedWeight):
            both = ties.joined(weight, value) if weight.is_writable else None
            if both is None:
                weight.copy_(value)  # which takes only its own values
            else:
                weight.become(both)
        else:
            return own(module, tensor_name, device, value, *args, **kwargs)

    return set_tensor


def _moving_floats(own: Any) -> Any:
    """Quantised weights stay where they lie, which for most is a file already."""

    @wraps(own)
    def named_tensors(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in own(module, *args, **kwargs):
            # The experts' holder is never called, so no hook would bring its biases back.
            is_held = isinstance(_owner(module, name.rpartition(".")[0]), Int8Experts)
            if not is_held and not isinstance(tensor, QuantizedWeight):
                yield name, tensor

    return named_tensors


def _tying_floats(own: Any) -> Any:
    """Ties are followed by address, and ours have the null one, as every offloaded tensor does."""

    @wraps(own)
    def find_tied_parameters(model: nn.Module, **kwargs: Any) -> list[list[str]]:
        ties = own(model, **kwargs)
        return [tie for tie in ties if not isinstance(model.get_parameter(tie[0]), QuantizedWeight)]

    return find_tied_parameters


def _writing_floats(own: Any) -> Any:
    @wraps(own)
    def offload_state_dict(folder: Any, state: dict[str, Tensor]) -> Any:
        return own(folder, {k: v for k, v in state.items() if not isinstance(v, QuantizedWeight)})

    return offload_state_dict


_compat.wrap_in_accelerate("accelerator.save_accelerator_state", _pickling_state)
_compat.wrap_in_accelerate("Accelerator.save_model", _pickling_model)
_compat.wrap_in_accelerate("utils.modeling.set_module_tensor_to_device", _loading_in_place)
_compat.wrap_in_accelerate("hooks.named_module_tensors", _moving_floats)
_compat.wrap_in_accelerate("big_modeling.find_tied_parameters", _tying_floats)
_compat.wrap_in_accelerate("big_modeling.offload_state_dict", _writing_floats)
