"""OLMoE, which normalises the queries and the keys of all heads together."""

from ...decoder import Block, Description
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import Conversion
from ..gguf.metadata import Metadata
from ..parts import Parts
from ..settings import COMMON


def _layer(p: Parts, name: str, _: int) -> list[Block]:
    own = f"{name}.self_attn"
    attention = p.attention(
        own,
        p.s.attention_bias,
        query_norm=p.norm(f"{own}.q_norm", p.s.num_attention_heads * p.s.head_dim),
        key_norm=p.norm(f"{own}.k_norm", p.s.num_key_value_heads * p.s.head_dim),
    )
    return p.layer(
        name, attention, p.mixture(f"{name}.mlp", p.s.num_experts, p.s.intermediate_size)
    )


def describe(p: Parts) -> Description:
    return p.model(_layer)


def _clipping(keys: Metadata, *_: object) -> groups.Fields:
    key = "attention.clamp_kqv"
    return {"clip_qkv": keys.positive(key) if keys.get(key, 0) else None}


FAMILY = Family(
    "olmoe",
    COMMON
    | {
        "intermediate_size": int,
        "num_experts": int,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        "attention_bias": False,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    describe,
    Conversion(
        "olmoe",
        (
            groups.experts("num_experts", "intermediate_size", False),
            groups.attention_bias,
            _clipping,
        ),
    ),
)
