"""Format 2 in `from_pretrained`, which loads the float tensors while the others are kept aside."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...moe.experts import Experts
from ...quantized.tensor import QuantizedWeight
from . import _compat, checkpoint, formats
from .placing import Weight, place


def _stored_weights(
    model: Any, folder: Path, key_mapping: list[Any]
) -> tuple[dict[str, Weight], set[str]]:
    """Under the model's names, and the names of the float ones.

    Another class than the saved one may have no use for some.
    """
    from ..safetensors.files import mapped  # that package builds on this one

    by_parameter = {
        f"{name}.down_proj" if isinstance(weight, Experts) else name: weight
        for name, weight in formats.gathered(mapped(folder)).items()
    }
    known, found = (
        model.state_dict().keys(),
        checkpoint.as_in_model(model, by_parameter, key_mapping)[0],
    )
    floats = {name for name, w in found.items() if not isinstance(w, Experts | QuantizedWeight)}
    stored = {
        name.removesuffix(".down_proj"): weight
        for name, weight in found.items()
        if name not in floats and (name in known or checkpoint.is_saved_class(model))
    }
    return stored, floats


class Deferred:
    """Hides the parameters that stored weights will replace, so that nothing allocates them."""

    def __init__(self, model: Any, folder: Path, key_mapping: list[Any]) -> None:
        self.weights, floats = _stored_weights(model, folder, key_mapping)
        tied = {k for k, v in model.all_tied_weights_keys.items() if {k, v} & self.weights.keys()}
        for name in tied & floats:  # a head that has been trained apart from its embedding
            _compat.untie(model, name)
        tied -= floats
        self.hidden: dict[str, nn.Parameter] = {
            name: parameter
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if name in tied or {name, name.rpartition(".")[0]} & self.weights.keys()
        }
        self.ties = [tie for name in tied for tie in _compat.untie(model, name)]
        for name, parameter in self.hidden.items():
            owner, _, key = name.rpartition(".")
            delattr(module := model.get_submodule(owner), key)
            setattr(module, key, torch.empty_like(parameter))  # on meta, for the initialiser
        checkpoint.expect(model, self.hidden)
        _compat.ignore_unexpected(model, formats.PART.pattern + "$")
        _compat.ignore_unexpected(model, formats.OF_EXPERTS.pattern + "$")

    def finish(self, model: Any, activation_dtype: torch.dtype | None) -> None:
        for name, parameter in self.hidden.items():
            owner, _, key = name.rpartition(".")
            setattr(model.get_submodule(owner), key, parameter)
        _compat.retie(model, self.ties)
        place(model, self.weights, activation_dtype)
