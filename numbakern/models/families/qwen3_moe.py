"""Qwen3's mixtures of experts."""

from ...decoder import Block, Description
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import Conversion
from ..parts import Parts
from ..settings import COMMON
from .qwen2_moe import SPARSE, is_sparse


def _layer(p: Parts, name: str, number: int) -> list[Block]:
    own, window = f"{name}.self_attn", p.s.sliding_window if p.s.use_sliding_window else None
    attention = p.attention(own, p.s.attention_bias, window=window, **p.head_norms(own))
    if is_sparse(p, number):
        mixture = p.mixture(f"{name}.mlp", p.s.num_experts, p.s.moe_intermediate_size)
        return p.layer(name, attention, mixture)
    return p.layer(name, attention, p.feed_forward(f"{name}.mlp", p.s.intermediate_size))


def describe(p: Parts) -> Description:
    return p.model(_layer)


FAMILY = Family(
    "qwen3_moe",
    COMMON
    | SPARSE
    | {
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "attention_bias": False,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": None,  # which Qwen's own configs have, and nothing reads
    },
    describe,
    Conversion(
        "qwen3moe",
        (groups.experts("num_experts", "moe_intermediate_size", True), groups.attention_bias),
    ),
)
