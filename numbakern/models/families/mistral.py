"""Mistral: Llama with a sliding window. llama.cpp files it as Llama."""

from ...decoder import Block, Description
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import Conversion, paired_rotary
from ..parts import Parts
from ..settings import COMMON


def _layer(p: Parts, name: str, _: int) -> list[Block]:
    attention = p.attention(f"{name}.self_attn", window=p.s.sliding_window)
    return p.layer(name, attention, p.feed_forward(f"{name}.mlp", p.s.intermediate_size))


def describe(p: Parts) -> Description:
    return p.model(_layer)


FAMILY = Family(
    "mistral",
    COMMON
    | {
        "intermediate_size": int,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
    },
    describe,
    Conversion(
        "llama", (groups.dense, groups.window), paired_rotary, told_by=("attention.sliding_window",)
    ),
)
