"""A module whose parameters are `QuantizedWeight`s, and whose state dict has plain int8 tensors."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..runtime._compat import BUFFERS, PARAMETERS, needs_dispatcher
from ..runtime.tensors import FLOAT_DTYPES, is_plain
from .tensor import QuantizedWeight


def stay_frozen() -> None:
    """An `on_unfreeze` for layers that have no float form."""


def _converted(weight: QuantizedWeight, fn: Callable[[Tensor], Tensor]) -> QuantizedWeight:
    """Scales of 1e-7 are common, and float16 would round them to zero or bfloat16 by 0.4%."""

    def moved(part: Tensor) -> Tensor:
        return new if (new := fn(part)).dtype == part.dtype else part.to(new.device)

    like = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
    if weight.is_writable or like.device != weight.device:
        weight = weight.mapped(moved)
    return weight.replace(dtype=like.dtype) if like.is_floating_point() else weight


class QuantizedModule(nn.Module):
    """A subclass says in `_stored_as` under which keys each weight's codes and scales are saved.

    A weight that is not writable, since it may lie in a read-only map, is saved as it is.
    """

    on_unfreeze: Callable[[], None] | None = staticmethod(stay_frozen)  # handed on to its weights
    _if_blank = ""  # what to say at the first call, if the constructor's zeros are still there

    def _stored_as(self) -> dict[str, tuple[str, str]]:
        raise NotImplementedError

    def _weights(self) -> dict[str, QuantizedWeight]:
        own = self.__dict__[PARAMETERS]
        return {name: param for name, param in own.items() if isinstance(param, QuantizedWeight)}

    def _writable(self) -> dict[str, QuantizedWeight]:
        return {name: weight for name, weight in self._weights().items() if weight.is_writable}

    def _stays_in_place(self, param: Tensor) -> bool:
        return isinstance(param, QuantizedWeight)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """With `recurse=False` alone, the quantised ones are left out.

        That is how FSDP2 and accelerate look for what to replace, by float shards or by the entry
        of that name in a state dict. FSDP2 follows ties with `remove_duplicate=False`.
        """
        found = super().named_parameters(prefix, recurse, remove_duplicate)
        if recurse or not remove_duplicate:
            return found
        return ((name, param) for name, param in found if not self._stays_in_place(param))

    def hold(self, name: str, weight: Tensor | None) -> None:
        """Make it a frozen parameter."""
        if weight is not None and not isinstance(weight, nn.Parameter):
            weight = nn.Parameter(weight, requires_grad=False)
        if isinstance(weight, QuantizedWeight):
            weight.on_unfreeze = self.on_unfreeze
        self.__dict__[PARAMETERS][name] = weight

    def _set_part(self, name: str, **parts: Tensor) -> None:
        """Give an int8 weight other `codes` or `scales`, in place, so that a tie holds."""
        weight = self.__dict__[PARAMETERS][name]
        parts = {"codes": weight.codes0, "scales": weight.scales0} | parts
        weight.become(weight.with_int8(**parts))

    def plain_tensors(self) -> dict[str, Tensor]:
        """The codes and scales in its state dict."""
        keys, weights = self._stored_as(), self._writable()
        codes = {keys[name][0]: weight.codes0 for name, weight in weights.items()}
        return codes | {keys[name][1]: weight.scales0 for name, weight in weights.items()}  # type: ignore[return-value]

    def _warn_if_blank(self, codes: Tensor, x: Tensor) -> None:
        """Callers first see that no compiler is tracing, which would guard on `_if_blank`."""
        if not is_plain(codes) or needs_dispatcher(x):
            return
        message, self._if_blank = self._if_blank, ""
        if not codes.select(-2, 0).any() and not codes.any():  # a loaded one is read no further
            warnings.warn(message, stacklevel=2)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        own, weights = self.__dict__[PARAMETERS], self._weights()
        own.update(dict.fromkeys(weights))
        try:
            super()._apply(fn, recurse)
        finally:
            own.update(weights)
        for weight in weights.values():
            weight.become(_converted(weight, fn))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._writable():
            del destination[prefix + name]
        for key, tensor in self.plain_tensors().items():
            destination[prefix + key] = tensor if keep_vars else tensor.detach()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """torch loads the codes and scales as buffers, with all its checks and options."""
        weights, plain = self._writable(), self.plain_tensors()
        for name, weight in weights.items():
            if state_dict.get(prefix + name) is weight:  # torch.distributed.checkpoint adds these
                del state_dict[prefix + name]
        for key, tensor in plain.items():
            loaded = state_dict.get(prefix + key)
            if not isinstance(loaded, Tensor) or loaded.dtype == tensor.dtype:
                continue
            if torch.int8 in (tensor.dtype, loaded.dtype):  # copying would truncate it in silence
                raise TypeError(
                    f"{prefix}{key} has dtype {loaded.dtype}, but this layer holds "
                    f"{tensor.dtype}; quantise float weights with from_float or from_module"
                )
            if loaded.dtype in FLOAT_DTYPES and loaded.shape == tensor.shape:
                plain[key] = tensor.to(loaded.dtype)
        own, buffers = self.__dict__[PARAMETERS], self.__dict__[BUFFERS]
        others = {name: param for name, param in own.items() if name not in weights}
        self.__dict__.update({PARAMETERS: others, BUFFERS: (both := buffers | plain)})
        try:
            super()._load_from_state_dict(state_dict, prefix, *args)
        finally:
            self.__dict__.update({PARAMETERS: own, BUFFERS: buffers})
        own.update(others)
        buffers.update({key: both[key] for key in buffers})
        for name in weights:
            codes, scales = (both[key] for key in self._stored_as()[name])
            self._set_part(name, codes=codes, scales=scales)
        self.answer_unfreezing(self.on_unfreeze)

    def answer_unfreezing(self, on_unfreeze: Callable[[], None] | None) -> None:
        """Say what happens when a weight is asked to train. With None it becomes float."""
        self.on_unfreeze = on_unfreeze
        for name, weight in self._weights().items():
            self.hold(name, weight)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles hold codes and scales as buffers, or `on_unfreeze` under another name."""
        if "on_thaw" in state:
            state["on_unfreeze"] = state.pop("on_thaw")
        super().__setstate__(state)
        buffers = self.__dict__[BUFFERS]
        for name, (codes_key, scales_key) in self._stored_as().items():
            if codes_key in buffers:
                weight, scales = buffers.pop(codes_key), buffers.pop(scales_key)
                self.hold(
                    name, weight if scales is None else QuantizedWeight.of_int8(weight, scales)
                )
        self.answer_unfreezing(self.on_unfreeze)
