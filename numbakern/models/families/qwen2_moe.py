"""Qwen1.5-MoE and Qwen2-MoE: experts beside a gated shared one."""

from ...decoder import Block, Description, Mixture
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import Conversion
from ..parts import Parts
from . import qwen2

SPARSE = {
    "intermediate_size": 5632,
    "moe_intermediate_size": int,
    "num_experts": int,
    "num_experts_per_tok": int,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}


def is_sparse(p: Parts, number: int) -> bool:
    return number not in (p.s.mlp_only_layers or ()) and (number + 1) % p.s.decoder_sparse_step == 0


def with_shared_expert(p: Parts, name: str) -> Mixture:
    return p.mixture(name, p.s.num_experts, p.s.moe_intermediate_size)._replace(
        shared=p.feed_forward(f"{name}.shared_expert", p.s.shared_expert_intermediate_size),
        shared_gate=p.router(f"{name}.shared_expert_gate", 1),
    )


def _layer(p: Parts, name: str, number: int) -> list[Block]:
    is_usual = number % 2 == 0 and number < p.s.max_window_layers
    window = p.window(number, is_usual) if p.s.use_sliding_window else None
    attention = p.attention(f"{name}.self_attn", p.s.qkv_bias, False, window=window)
    if is_sparse(p, number):
        return p.layer(name, attention, with_shared_expert(p, f"{name}.mlp"))
    return p.layer(name, attention, p.feed_forward(f"{name}.mlp", p.s.intermediate_size))


def describe(p: Parts) -> Description:
    return p.model(_layer)


FAMILY = Family(
    "qwen2_moe",
    qwen2.SETTINGS
    | SPARSE
    | {"num_key_value_heads": 16, "shared_expert_intermediate_size": int, "qkv_bias": True},
    describe,
    Conversion(
        "qwen2moe",
        (
            groups.experts("num_experts", "moe_intermediate_size", False),
            groups.shared_expert,
            groups.qkv_bias,
        ),
    ),
)
