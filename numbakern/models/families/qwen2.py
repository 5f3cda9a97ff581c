"""Qwen2 and Qwen2.5, which have biases on queries, keys and values."""

from ...decoder import Block, Description
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import Conversion
from ..parts import Parts
from ..settings import COMMON

SETTINGS = COMMON | {
    "intermediate_size": int,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}


def window(p: Parts, number: int) -> int | None:
    return p.window(number, number >= p.s.max_window_layers) if p.s.use_sliding_window else None


def _layer(p: Parts, name: str, number: int) -> list[Block]:
    attention = p.attention(f"{name}.self_attn", True, False, window=window(p, number))
    return p.layer(name, attention, p.feed_forward(f"{name}.mlp", p.s.intermediate_size))


def describe(p: Parts) -> Description:
    return p.model(_layer)


FAMILY = Family("qwen2", SETTINGS, describe, Conversion("qwen2", (groups.dense,)))
