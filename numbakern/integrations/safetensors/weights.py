"""Finding each of a model's weights among the files' tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from ...moe.experts import Experts
from ..transformers.config import Int8Config
from ..transformers.experts import Recipe, UnsupportedExpertsError, holds_experts, recognise
from ..transformers.selection import select, tied_head
from .experts import read_experts
from .matrices import Source

Weight = Tensor | Experts


def has_own_head(source: Source, model: Any) -> bool:
    """Whether the files hold another head than the embedding that the config ties it to.

    A mere copy of the embedding is dropped.
    """
    if (head := tied_head(model)) is None or not source.has(key := f"{head}.weight"):
        return False
    embedding = source.tensors.get(model.all_tied_weights_keys[key])
    if source.is_quantised(key) or embedding is None:
        return True
    if (tensor := source.tensors[key]).dtype != embedding.dtype or not torch.equal(
        tensor, embedding
    ):
        return True
    del source.tensors[key]
    return False


def _recipe(name: str, module: nn.Module) -> Recipe:
    try:
        return recognise(module)
    except UnsupportedExpertsError as reason:
        raise ValueError(f"numbakern cannot run the experts {name}: {reason}") from None


def _plain(source: Source, key: str, like: Tensor) -> Tensor:
    if like.dim() == 2 and source.is_quantised(key):
        return source.weight(source.matrix(key, like.shape)).dequantize()
    take = source.floats if like.is_floating_point() else source.take
    return take(key, like.shape).clone()


def read_weights(source: Source, model: Any, ties: set[str]) -> dict[str, Weight]:
    """Every parameter and persistent buffer but `ties`. It takes all of `source`, or raises."""
    modules = dict(model.named_modules(remove_duplicate=False))
    recipes = {name: _recipe(name, m) for name, m in modules.items() if holds_experts(m)}
    linears = {name for name in select(model, Int8Config()) if type(modules[name]) is nn.Linear}
    weights: dict[str, Weight] = {
        name: read_experts(source, name, modules[name], recipe) for name, recipe in recipes.items()
    }
    for key, like in model.state_dict().items():
        owner, _, attribute = key.rpartition(".")
        if key in ties or owner in recipes:
            continue
        is_embedding = modules[owner] is model.get_input_embeddings()
        if attribute == "weight" and (owner in linears or is_embedding):
            weights[key] = source.weight(source.matrix(key, like.shape))
        else:
            weights[key] = _plain(source, key, like)
    if left := sorted(source.tensors):
        more = f" (and {len(left) - 1} more)" * (len(left) > 1)
        raise ValueError(f"{left[0]}{more} has no place in a {type(model).__name__}")
    return weights
