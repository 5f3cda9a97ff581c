"""What llama.cpp's converter does to a family: how it names things, and what it changes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .groups import Fields, Group

# transformers' name and the file's, of a module or else of a parameter. Those that start with
# "model." or are the head lie outside the layers.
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


class Undo(NamedTuple):
    """The original is `values(stored[rows][:, columns])`. Only small tensors change in value."""

    rows: Tensor | None = None
    columns: Tensor | None = None
    values: Callable[[Tensor], Tensor] | None = None


def untransposed(outer: int, first: int, second: int, inner: int = 1) -> Tensor:
    """Where each element of [outer, first, second, inner] lies, once the middle two are swapped."""
    places = torch.arange(outer * second * first * inner, device="cpu")
    return places.view(outer, second, first, inner).transpose(1, 2).flatten()


def unchanged(name: str, settings: Fields) -> Undo:
    return Undo()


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
    yarn_truncates: bool = True  # where the file does not say

    def name_in_file(self, parameter: str) -> str | None:
        prefix, name = "", parameter
        if parameter.startswith("model.layers."):
            _, _, number, name = parameter.split(".", 3)
            prefix = f"blk.{number}."
        module, _, kind = name.rpartition(".")
        if name in self.names:
            return prefix + self.names[name]
        return f"{prefix}{self.names[module]}.{kind}" if module in self.names else None
