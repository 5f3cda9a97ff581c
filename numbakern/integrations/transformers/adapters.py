"""PEFT on a quantised model. It looks for parameters, and so would pass over codes in silence.

PEFT has no hook for that. If it is installed, four of its functions are wrapped here, and they
behave as before for a model without int8 modules.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torch import nn

from ...quantized.read_only import ReadOnlyError
from ...quantized.tensor import QuantizedWeight
from . import _compat, experts, floats


@contextmanager
def _experts_as_parameters(model: nn.Module) -> Iterator[list[str]]:
    """Show PEFT the parameters that the float model's experts have, and give their names."""
    hidden = [
        (name, module, key, tensor)
        for name, module in model.named_modules()
        if experts.is_installed(module)
        for key, tensor in experts.stand_ins(module).items()
    ]
    for _, module, key, tensor in hidden:
        setattr(module, key, nn.Parameter(tensor))
    try:
        yield [f"{name}.{key}" for name, _, key, _ in hidden]
    finally:
        for _, module, key, tensor in hidden:
            delattr(module, key)
            setattr(module, key, tensor)


def _refuse_int8_parameters(model: nn.Module, config: Any) -> None:
    config = copy.deepcopy(config)
    with _experts_as_parameters(model) as names:
        _compat.resolve_targets(config, model)
    names += [
        f"{name}.weight"
        for name, module in model.named_modules()
        if isinstance(getattr(module, "weight", None), QuantizedWeight)
    ]
    targets = tuple(f".{target}" for target in getattr(config, "target_parameters", None) or ())
    if found := next((name for name in names if f".{name}".endswith(targets)), None):
        owner = found.split(".")[-2]
        raise ValueError(
            f"this adapter's target_modules or target_parameters reach {found}, which is int8 or "
            "otherwise quantised, and takes no adapter as a parameter. "
            "Target linear layers only, as in "
            "target_modules=['q_proj', 'v_proj'], or quantise a float model with "
            f"Int8Config(modules_to_not_convert=[{owner!r}])"
        )


def _checking_targets(inject: Any) -> Any:
    @wraps(inject)
    def inject_adapter(self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        config = self.peft_config[adapter_name]
        if not any(map(floats.is_int8, model.modules())):
            return inject(self, model, adapter_name, *args, **kwargs)
        try:
            _refuse_int8_parameters(model, config)
            return inject(self, model, adapter_name, *args, **kwargs)
        except (ValueError, ReadOnlyError) as error:
            _compat.forget_first_adapter(model)
            if not isinstance(error, ReadOnlyError):
                raise
            start = getattr(config, "init_lora_weights", None)
            cause = f"init_lora_weights={start!r}" if start else type(config).__name__
            raise ReadOnlyError(
                f"{cause} rewrites the base weights, which are quantised; use the default "
                "initialisation, or add the adapter to the float model and call quantize_model"
            ) from None

    return inject_adapter


def _saving_floats(update: Any) -> Any:
    """`modules_to_save` trains a copy of a module, so that copy needs float weights."""

    @wraps(update)
    def update_copy(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        result = update(self, adapter_name, *args, **kwargs)
        saved = self.modules_to_save[adapter_name]
        if any(map(floats.is_int8, saved.modules())):
            saved = self.modules_to_save[adapter_name] = floats.restored(saved)
            saved.requires_grad_(adapter_name == self.active_adapter)
        return result

    return update_copy


def _reading_codes(load: Any) -> Any:
    """An adapter's file may hold the int8 form of a module in `modules_to_save`."""

    @wraps(load)
    def load_weights(*args: Any, **kwargs: Any) -> Any:
        weights = load(*args, **kwargs)
        for name in [key.removesuffix(".codes") for key in weights if key.endswith(".codes")]:
            if f"{name}.scales" in weights and not name.endswith(".base_layer"):
                codes, scales = weights.pop(f"{name}.codes"), weights.pop(f"{name}.scales")
                weights[f"{name}.weight"] = codes * scales[:, None]
        return weights

    return load_weights


def _leaving_out_frozen(collect: Any) -> Any:
    """PEFT saves an adapted head or embedding too, in case it was resized. These cannot be."""

    @wraps(collect)
    def state_dict(*args: Any, **kwargs: Any) -> Any:
        state = collect(*args, **kwargs)
        return {key: t for key, t in state.items() if not isinstance(t, QuantizedWeight)}

    return state_dict


_compat.wrap_in_peft(_checking_targets, _saving_floats, _reading_codes, _leaving_out_frozen)
