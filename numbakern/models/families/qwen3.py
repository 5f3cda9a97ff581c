"""Qwen3, which normalises each head's queries and keys."""

from ...decoder import Block, Description
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import Conversion
from ..parts import Parts
from . import qwen2


def _layer(p: Parts, name: str, number: int) -> list[Block]:
    own, window = f"{name}.self_attn", qwen2.window(p, number)
    attention = p.attention(own, p.s.attention_bias, window=window, **p.head_norms(own))
    return p.layer(name, attention, p.feed_forward(f"{name}.mlp", p.s.intermediate_size))


def describe(p: Parts) -> Description:
    return p.model(_layer)


FAMILY = Family(
    "qwen3",
    qwen2.SETTINGS | {"head_dim": 128, "attention_bias": False},
    describe,
    Conversion("qwen3", (groups.dense, groups.attention_bias)),
)
