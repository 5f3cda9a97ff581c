"""Mixtral: Mistral with experts. llama.cpp files it as Llama."""

from ...decoder import Block, Description
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import Conversion, paired_rotary
from ..parts import Parts
from ..settings import COMMON


def _layer(p: Parts, name: str, _: int) -> list[Block]:
    attention = p.attention(f"{name}.self_attn", window=p.s.sliding_window)
    mixture = p.mixture(f"{name}.mlp", p.s.num_local_experts, p.s.intermediate_size)
    return p.layer(name, attention, mixture)


def describe(p: Parts) -> Description:
    return p.model(_layer)


FAMILY = Family(
    "mixtral",
    COMMON
    | {
        "intermediate_size": int,
        "num_key_value_heads": 8,
        "num_local_experts": int,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
    },
    describe,
    Conversion(
        "llama",
        (groups.experts("num_local_experts", "intermediate_size"), groups.window),
        paired_rotary,
        told_by=("expert_count", "expert_used_count"),
    ),
    renames={".block_sparse_moe.": ".mlp."},
)
