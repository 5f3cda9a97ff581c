"""Llama, and the many models that share its layout."""

from ...decoder import Block, Description
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import Conversion, paired_rotary
from ..parts import Parts
from ..settings import COMMON


def _layer(p: Parts, name: str, _: int) -> list[Block]:
    attention = p.attention(f"{name}.self_attn", p.s.attention_bias)
    mlp = p.feed_forward(f"{name}.mlp", p.s.intermediate_size, p.s.mlp_bias)
    return p.layer(name, attention, mlp)


def describe(p: Parts) -> Description:
    return p.model(_layer)


FAMILY = Family(
    "llama",
    COMMON | {"intermediate_size": int, "attention_bias": False, "mlp_bias": False},
    describe,
    Conversion("llama", (groups.dense, groups.attention_bias, groups.mlp_bias), paired_rotary),
)
