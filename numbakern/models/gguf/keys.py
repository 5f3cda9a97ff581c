"""A model's settings as a file's keys: the way back from `settings.py` and its groups.

What only one family has is in its `Conversion.keys`. Whoever writes a file reads the keys back, so
a setting that none of this covers is noticed.
"""

from collections.abc import Mapping
from typing import Any

from .. import rotary
from ..settings import Settings
from ..tensors import Shape
from .groups import SIGMOID
from .rotary import DIVISORS, llama3_divisors

Keys = dict[str, Any]  # without the architecture's prefix; one whose value is a tensor is a tensor
Shapes = Mapping[str, Shape]  # of the file's tensors

# Each key has the first of its settings that the family has, unless that is off.
_PLAIN = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "vocab_size": "vocab_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
}
_OF_EXPERTS = {
    "expert_count": "num_experts num_local_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
# A config may spell these as whole numbers, and llama.cpp insists on a key's type.
_REAL = ("epsilon", "scale", "softcapping")


def _plain(table: Mapping[str, str], s: Settings) -> Keys:
    keys = {}
    for key, names in table.items():
        if value := next((getattr(s, name) for name in names.split() if hasattr(s, name)), None):
            keys[key] = float(value) if key.endswith(_REAL) else value
    return keys


def layers_with_experts(shapes: Shapes) -> list[int]:
    return sorted(int(name.split(".")[1]) for name in shapes if "ffn_down_exps.weight" in name)


def usual_keys(s: Settings, shapes: Shapes) -> Keys:
    keys = _plain(_PLAIN | (_OF_EXPERTS if layers_with_experts(shapes) else {}), s)
    if not getattr(s, "use_sliding_window", True):
        keys.pop("attention.sliding_window", None)
    return keys


def sigmoid_keys(s: Settings, shapes: Shapes) -> Keys:
    """For experts that are chosen by a sigmoid, and follow some dense layers."""
    dense = min(layers_with_experts(shapes), default=s.num_hidden_layers)
    return {"expert_gating_func": SIGMOID, "leading_dense_block_count": dense}


def rotary_keys(parameters: Mapping[str, Any], head_dim: int, context: int) -> Keys:
    p, kind = parameters, parameters["rope_type"]
    theta, width = float(p["rope_theta"]), int(head_dim * p.get("partial_rotary_factor", 1))
    keys: Keys = {"rope.freq_base": theta, "rope.dimension_count": width}
    original = p.get("original_max_position_embeddings", context)
    factor = float(p.get("factor") or context / original)
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    if kind == "yarn":
        keys["rope.scaling.original_context_length"] = original
        keys["rope.scaling.yarn_truncate"] = bool(p.get("truncate", True))
        keys |= {
            f"rope.scaling.yarn_{n}": float(p[n]) for n in ("beta_fast", "beta_slow") if p.get(n)
        }
    if kind == "llama3":
        bounds = original, p["low_freq_factor"], p["high_freq_factor"]
        keys[DIVISORS] = llama3_divisors(theta, width, factor, bounds)
    return keys


def usual_rotary_keys(s: Settings, shapes: Shapes) -> Keys:
    """For a family with one kind of rotary positions, which turn its heads or a share of them."""
    return rotary_keys(rotary.parameters_of(s), s.head_dim, s.max_position_embeddings)
