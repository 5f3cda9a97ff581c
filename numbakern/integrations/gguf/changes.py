"""What llama.cpp's converter does to a family's tensors, and how to undo it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Undo(NamedTuple):
    """The original is `values(stored[rows][:, columns])`. Only small tensors change in value."""

    rows: Tensor | None = None
    columns: Tensor | None = None
    values: Callable[[Tensor], Tensor] | None = None


def _untransposed(outer: int, first: int, second: int, inner: int = 1) -> Tensor:
    """Where each element of [outer, first, second, inner] lies, once the middle two are swapped."""
    places = torch.arange(outer * second * first * inner, device="cpu")
    return places.view(outer, second, first, inner).transpose(1, 2).flatten()


def unchanged(name: str, config: Any) -> Undo:
    return Undo()


def paired_rotary(name: str, config: Any) -> Undo:
    """transformers rotates a head's first half against its second, and the file has them paired."""
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    if (module := name.split(".")[-2]) not in heads:
        return Undo()
    return Undo(_untransposed(heads[module], 2, config.head_dim // 2))


def qwen3_5(name: str, config: Any) -> Undo:
    """transformers keeps the value heads of one key head together, and the file deals them out."""
    _, is_linear, part = name.partition(".linear_attn.")
    if not is_linear:
        return Undo(values=(lambda stored: stored - 1) if name.endswith("norm.weight") else None)
    groups, heads = config.linear_num_key_heads, config.linear_num_value_heads

    def order(width: int, after: int = 0) -> Tensor:
        places = _untransposed(1, groups, heads // groups, width)
        return torch.cat([torch.arange(after, device="cpu"), after + places])

    match part:
        case "in_proj_qkv.weight" | "conv1d.weight":
            queries_and_keys = 2 * groups * config.linear_key_head_dim
            return Undo(order(config.linear_value_head_dim, after=queries_and_keys))
        case "in_proj_z.weight":
            return Undo(order(config.linear_value_head_dim))
        case "out_proj.weight":
            return Undo(columns=order(config.linear_value_head_dim))
        case "in_proj_a.weight" | "in_proj_b.weight" | "dt_bias":
            return Undo(order(1))
        case "A_log":
            return Undo(order(1), values=lambda stored: (-stored).log())
    return Undo()
