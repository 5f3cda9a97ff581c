"""What llama.cpp's converter does to a family: how it names things, and what it changes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..cuts import Cut
from ..settings import Settings
from .groups import Fields, Group, attention
from .keys import Keys, Shapes, usual_rotary_keys
from .rotary import DIVISORS

# transformers' name and the file's, of a module or else of a parameter. Those that start with
# "model." or are the head lie outside the layers, and so in the file do those that start with "/".
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}


class Piece(NamedTuple):
    """Some rows of a matrix, which are a tensor of their own in the file."""

    name: str  # there, within its layer
    rows: Cut
    is_stack: bool = False  # a matrix for each of the ranges
    is_transposed: bool = False

    def name_in_file(self, parameter: str) -> str:
        return f"blk.{parameter.split('.')[2]}.{self.name}.weight"

    def shape(self, channels: int) -> tuple[int, ...]:
        if not self.is_stack:
            return sum(map(len, self.rows)), channels
        sizes = len(self.rows[0]), channels
        return len(self.rows), *(sizes[::-1] if self.is_transposed else sizes)


class Change(NamedTuple):
    forth: Callable[[Tensor], Tensor]  # as the converter makes it
    back: Callable[[Tensor], Tensor]


PLUS_ONE = Change(lambda own: own + 1, lambda stored: stored - 1)
NEGATIVE_EXP = Change(lambda own: -own.exp(), lambda stored: (-stored).log())


class Undo(NamedTuple):
    """The original is `values.back(stored[rows][:, columns])`. Only small tensors have `values`."""

    rows: Tensor | None = None
    columns: Tensor | None = None
    values: Change | None = None
    pieces: tuple[Piece, ...] = ()  # where the file does not have it whole


def untransposed(outer: int, first: int, second: int, inner: int = 1) -> Tensor:
    """Where each element of [outer, first, second, inner] lies, once the middle two are swapped."""
    places = torch.arange(outer * second * first * inner, device="cpu")
    return places.view(outer, second, first, inner).transpose(1, 2).flatten()


def unchanged(name: str, settings: Fields) -> Undo:
    return Undo()


def offset_norms(name: str, settings: Fields) -> Undo:
    """transformers adds 1 to a norm's weight, and the file has the sum."""
    is_norm = "norm" in name.split(".")[-2] and not name.endswith("linear_attn.norm.weight")
    return Undo(values=PLUS_ONE if is_norm else None)


def paired_rotary(name: str, settings: Fields) -> Undo:
    """transformers rotates a head's first half against its second, and the file has them paired."""
    heads = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
    if (module := name.split(".")[-2]) not in heads:
        return Undo()
    return Undo(untransposed(settings[heads[module]], 2, settings["head_dim"] // 2))


class Conversion(NamedTuple):
    architecture: str  # as `general.architecture` has it
    settings: tuple[Group, ...]  # beside those that all families have
    undo: Callable[[str, Fields], Undo] = unchanged  # for a parameter, by transformers' name
    names: Mapping[str, str] = NAMES
    told_by: tuple[str, ...] = ()  # keys that tell it from other families of its architecture
    attention: Group = attention  # the heads and the rotary positions, which are read first
    fields: Mapping[str, str] = {}  # the family's own names for some of the usual ones
    rotary_tensors: tuple[str, ...] = (DIVISORS,)  # which are read as settings
    constants: Mapping[str, str] = {}  # the keys that hold its buffers of integers
    # For writing: its keys beside the usual ones, and where llama.cpp's adapters do not work.
    keys: tuple[Callable[[Settings, Shapes], Keys], ...] = (usual_rotary_keys,)
    without_adapters: tuple[str, ...] = ()

    def name_in_file(self, parameter: str) -> str | None:
        prefix, name = "", parameter
        if parameter.startswith("model.layers."):
            _, _, number, name = parameter.split(".", 3)
            prefix = f"blk.{number}."
        module, _, kind = name.rpartition(".")
        found = self.names.get(name) or (module in self.names and f"{self.names[module]}.{kind}")
        return (prefix + found).rpartition("/")[2] if found else None
