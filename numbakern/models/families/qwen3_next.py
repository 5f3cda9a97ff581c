"""Qwen3-Next: Qwen3.5's blocks, with the delta net's projections fused by key head."""

from collections.abc import Mapping
from typing import Any

from ...decoder import Linear
from ...decoder.description import Body
from ..cuts import Cut, cuts
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import NEGATIVE_EXP, Conversion, Piece, Undo, offset_norms
from ..gguf.keys import usual_rotary_keys
from ..parts import Parts
from . import qwen2_moe, qwen3_5, qwen3_5_moe


def _mixed_and_gate(s: Mapping[str, Any]) -> tuple[Cut, Cut]:
    heads, key = s["linear_num_key_heads"], s["linear_key_head_dim"]
    values = s["linear_num_value_heads"] // heads * s["linear_value_head_dim"]
    q, k, v, z = cuts(key, key, values, values, repeats=heads)
    return q + k + v, z


def _projections(p: Parts, name: str) -> list[Linear]:
    share = p.s.linear_num_value_heads // p.s.linear_num_key_heads
    rate, decay = p.fused(
        f"{name}.in_proj_ba", cuts(share, share, repeats=p.s.linear_num_key_heads)
    )
    return [*p.fused(f"{name}.in_proj_qkvz", _mixed_and_gate(vars(p.s))), decay, rate]


def _mlp(p: Parts, name: str, number: int) -> Body:
    if qwen2_moe.is_sparse(p, number):
        return qwen2_moe.with_shared_expert(p, name)
    return qwen3_5.dense(p, name, number)


def _undo(name: str, s: groups.Fields) -> Undo:
    if name.endswith("in_proj_qkvz.weight"):
        return Undo(pieces=tuple(map(Piece, ("attn_qkv", "attn_gate"), _mixed_and_gate(s))))
    if name.endswith("A_log"):
        return Undo(values=NEGATIVE_EXP)
    return offset_norms(name, s)


FAMILY = Family(
    "qwen3_next",
    qwen3_5_moe.SETTINGS | qwen2_moe.SPARSE | {"norm_topk_prob": True},
    lambda p: qwen3_5.hybrid(p, _mlp, _projections),
    Conversion(
        "qwen3next",
        (
            *qwen3_5_moe.EXPERTS,
            qwen3_5.linear_attention,
            groups.partial_rotary,
            groups.attention_bias,
        ),
        _undo,
        qwen3_5.GGUF_NAMES
        | {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"},
        keys=(usual_rotary_keys, qwen3_5.linear_attention_keys),
    ),
)
