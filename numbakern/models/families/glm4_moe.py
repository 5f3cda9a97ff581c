"""GLM-4.5 to 4.7: plain attention, and DeepSeek's mixture after a few dense layers."""

from ...decoder import Block, Routing
from ...decoder.description import Body
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import NAMES, Conversion
from ..gguf.groups import Fields, Tensors
from ..gguf.keys import Keys, Shapes, sigmoid_keys, usual_rotary_keys
from ..gguf.metadata import Metadata
from ..parts import Parts
from ..settings import COMMON, Only, Settings

SETTINGS = COMMON | {
    "intermediate_size": int,
    "moe_intermediate_size": int,
    "n_routed_experts": int,
    "num_experts_per_tok": int,
    "n_shared_experts": 1,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "norm_topk_prob": True,
    "attention_bias": False,
    "rms_norm_eps": 1e-5,
    "scoring_func": Only("sigmoid"),
    "topk_method": Only("noaux_tc"),
    "moe_layer_freq": Only(1),
    **dict.fromkeys(("ep_size", "aux_loss_alpha", "seq_aux")),  # of training
}


def mlp(p: Parts, name: str, is_sparse: bool) -> Body:
    if not is_sparse:
        return p.feed_forward(name, p.s.intermediate_size)
    count, inner = p.s.n_routed_experts, p.s.moe_intermediate_size
    routing = Routing(
        is_sigmoid=True,
        bias=p.tensors.floats(f"{name}.gate.e_score_correction_bias", (count,)),
        groups=p.s.n_group,
        chosen_groups=p.s.topk_group,
        gain=p.s.routed_scaling_factor,
    )
    shared = p.feed_forward(f"{name}.shared_experts", inner * p.s.n_shared_experts)
    return p.mixture(name, count, inner)._replace(routing=routing, shared=shared)


def _layer(p: Parts, name: str, number: int) -> list[Block]:
    norms = p.head_norms(f"{name}.self_attn") if p.s.use_qk_norm else {}
    attention = p.attention(f"{name}.self_attn", p.s.attention_bias, False, **norms)
    return p.layer(name, attention, mlp(p, f"{name}.mlp", number >= p.s.first_k_dense_replace))


def _mixture(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    return {
        "first_k_dense_replace": keys.count("leading_dense_block_count", 0, least=0),
        "n_shared_experts": keys.count("expert_shared_count"),
        "n_group": keys.count("expert_group_count", 1),
        "topk_group": keys.count("expert_group_used_count", 1),
    }


def _head_norms(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    return {"use_qk_norm": "blk.0.attn_q_norm.weight" in tensors}


def mixture_keys(s: Settings, shapes: Shapes) -> Keys:
    return sigmoid_keys(s, shapes) | {
        "expert_weights_norm": s.norm_topk_prob,
        "expert_weights_scale": float(s.routed_scaling_factor),
    }


GGUF_GROUPS = (
    groups.dense,
    groups.experts("n_routed_experts", "moe_intermediate_size", False),
    groups.sigmoid_routing,
    _mixture,
)
GGUF_NAMES = (
    NAMES
    | {f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")}
    | {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}
)
FAMILY = Family(
    "glm4_moe",
    SETTINGS
    | {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "partial_rotary_factor": 0.5,
        "use_qk_norm": False,
    },
    lambda p: p.model(_layer),
    Conversion(
        "glm4moe",
        (*GGUF_GROUPS, groups.partial_rotary, groups.attention_bias, _head_norms),
        names=GGUF_NAMES | {"post_attention_layernorm": "post_attention_norm"},
        keys=(usual_rotary_keys, mixture_keys),
    ),
)
