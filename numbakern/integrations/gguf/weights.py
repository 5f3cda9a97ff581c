"""Matching the tensors of a file with the parameters of its model, one for one."""

import re
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from .container import Container, Stored
from .errors import damaged, unsupported
from .families import OUTSIDE_LAYERS, Family
from .rotary import DIVISORS
from .stored import Experts, Matrix, Stack, decode

Weight = Matrix | Experts | Tensor
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
_ROUTER = ".ffn_gate_inp"


class _Supply:
    """The tensors that have no place yet."""

    def __init__(self, file: Container) -> None:
        self.path = file.path
        self.left = {name: stored for name, stored in file.tensors.items() if name != DIVISORS}

    def take(self, name: str, shape: tuple[int, ...]) -> Stored:
        if name not in self.left:
            raise damaged(self.path, f"the model needs {name}, which is missing")
        stored = self.left.pop(name)
        # Writers drop dimensions of one.
        if [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]:
            cause = f"{name} is {list(stored.shape)}, but its settings call for {list(shape)}"
            raise damaged(self.path, cause)
        return stored

    def blocks(self, name: str, shape: tuple[int, ...]) -> Stored:
        stored = self.take(name, shape)
        return Stored(stored.type, shape, stored.data.view(*shape[:-1], -1))

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        stored = self.take(name, shape)
        return decode(stored.type, stored.data).view(shape)

    def stack(self, stem: str, shape: tuple[int, ...]) -> Stack:
        if f"{stem}.0.weight" not in self.left:
            stored = self.blocks(f"{stem}_exps.weight", shape)
            return Stack(stored.type, shape, (stored.data,))
        apart = [self.blocks(f"{stem}.{e}.weight", shape[1:]) for e in range(shape[0])]
        if len(types := {stored.type for stored in apart}) > 1:
            cause = f"the experts in {stem} mix {' and '.join(sorted(types))}"
            raise unsupported(self.path, cause, "Convert it again, with a current llama.cpp")
        return Stack(apart[0].type, shape, tuple(stored.data for stored in apart))


def _experts(supply: _Supply, block: str, config: Any, has_biases: bool) -> Experts:
    count = getattr(config, "num_local_experts", None) or config.num_experts
    width = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    inward, outward = (count, width, config.hidden_size), (count, config.hidden_size, width)
    if (name := f"{block}.ffn_gate_up_exps.weight") in supply.left:
        both = supply.blocks(name, (count, 2 * width, config.hidden_size))
        gate, up = (Stack(both.type, inward, half.unbind()) for half in both.data.chunk(2, dim=1))
    else:
        gate, up = (supply.stack(f"{block}.ffn_{part}", inward) for part in ("gate", "up"))
    stacks = {"gate": gate, "up": up, "down": supply.stack(f"{block}.ffn_down", outward)}
    biases = [
        supply.floats(f"{block}.ffn_{part}_exps.bias", stack.shape[:2])
        for part, stack in stacks.items()
        if has_biases
    ]
    return Experts(gate, up, stacks["down"], *biases)


def _name_in_file(supply: _Supply, family: Family, parameter: str) -> str:
    match = _IN_LAYER.fullmatch(parameter)
    prefix, name = (f"blk.{match[1]}.", match[2]) if match else ("", parameter)
    names = family.names if match else OUTSIDE_LAYERS
    module, _, kind = name.rpartition(".")
    if name in names:
        return prefix + names[name]
    if module in names:
        return f"{prefix}{names[module]}.{kind}"
    cause = f"this transformers gives the model a {parameter}, which GGUF has no name for"
    raise unsupported(supply.path, cause, "Upgrade transformers and numbakern")


def _parameter(supply: _Supply, family: Family, model: Any, name: str) -> Matrix | Tensor:
    source, shape = _name_in_file(supply, family, name), tuple(model.get_parameter(name).shape)
    owner = model.get_submodule(name.rpartition(".")[0])
    if isinstance(owner, nn.Linear | nn.Embedding) and len(shape) == 2 and _ROUTER not in source:
        stored, undo = supply.blocks(source, shape), family.undo(name, model.config)
        return Matrix(stored.type, shape, stored.data, undo.rows, undo.columns)
    values, undo = supply.floats(source, shape), family.undo(name, model.config)
    if undo.rows is not None:
        values = values[undo.rows]
    if undo.values is not None:
        values = undo.values(values)
    if not torch.isfinite(values).all():
        raise damaged(supply.path, f"{source} gives {name} values that are not finite")
    return values


def _check_left_over(file: Container, left: list[str], layers: int) -> None:
    blocks = file.metadata.count(f"{file.metadata.text('general.architecture')}.block_count")
    drafting = tuple(f"blk.{block}." for block in range(layers, blocks))
    if unused := [name for name in left if not name.startswith(drafting)]:
        more = f" (and {len(unused) - 3} more)" if len(unused) > 3 else ""
        raise unsupported(file.path, f"the model has no place for {', '.join(unused[:3])}{more}")
    if left:
        warnings.warn(
            f"{file.path}: {', '.join(f'{block}*' for block in drafting)} only drafts tokens ahead "
            "(nextn_predict_layers), and is left out. The model's outputs do not depend on it",
            stacklevel=4,
        )


def read_weights(file: Container, family: Family, model: Any) -> dict[str, Weight]:
    """`model` is on the meta device, and gives the names and shapes."""
    supply = _Supply(file)
    weights: dict[str, Weight] = {}
    for name, _ in model.named_parameters():  # a tied head is not among them
        owner = name.rpartition(".")[0]
        if not owner.endswith(".experts"):
            weights[name] = _parameter(supply, family, model, name)
        elif owner not in weights:
            has_biases = hasattr(model.get_submodule(owner), "down_proj_bias")
            weights[owner] = _experts(
                supply, f"blk.{owner.split('.')[2]}", model.config, has_biases
            )
    _check_left_over(file, list(supply.left), model.config.num_hidden_layers)
    return weights
