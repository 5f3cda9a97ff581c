"""Groups of a file's settings, each as fields of a config.json.

A group gets the architecture's keys, the file's tensors, and the fields that are known so far.
"""

from collections.abc import Callable
from typing import Any

from .errors import damaged
from .metadata import REQUIRED, Metadata
from .rotary import read_rotary

Fields = dict[str, Any]
Tensors = dict[str, Any]  # the container's
Group = Callable[[Metadata, Tensors, Fields], Fields]
MAX_EXPERTS, MAX_HEADS, MAX_HEAD_WIDTH = 2**14, 2**12, 2**12
SIGMOID = 2  # as `expert_gating_func`


def _width(keys: Metadata, key: str, tensors: Tensors, down: str) -> int:
    """Older files leave some widths to the tensors."""
    stored = tensors.get(f"blk.0.{down}.weight")
    return keys.count(key, stored.shape[-1] if stored else REQUIRED)


def counts(**keys_by_field: str) -> Group:
    """Sizes that are only named otherwise."""
    return lambda keys, *_: {field: keys.count(key) for field, key in keys_by_field.items()}


def heads(keys: Metadata, known: Fields, key_heads: int | None = None) -> Fields:
    count = keys.count("attention.head_count", most=MAX_HEADS)
    groups = key_heads or keys.count("attention.head_count_kv", count)
    if count % groups:
        raise keys.invalid("attention.head_count_kv", f"a divisor of the {count} heads")
    width = keys.count("attention.key_length", known["hidden_size"] // count, most=MAX_HEAD_WIDTH)
    if width % 2:
        raise damaged(keys.path, f"its heads are {width} wide, which is odd")
    if keys.count("attention.value_length", width) != width:
        raise keys.refusal("attention.value_length", f"and keys are {width} wide")
    return {"num_attention_heads": count, "num_key_value_heads": groups, "head_dim": width}


def attention(
    keys: Metadata, tensors: Tensors, known: Fields, yarn_truncates: bool = True
) -> Fields:
    """`yarn_truncates` holds where the file does not say."""
    fields, context = heads(keys, known), known["max_position_embeddings"]
    rotary = read_rotary(keys, tensors, fields["head_dim"], context, yarn_truncates)
    return fields | {"rope_parameters": rotary}


def partial_rotary(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    width = keys.count("rope.dimension_count", most=known["head_dim"])
    if int(known["head_dim"] * (share := width / known["head_dim"])) != width or width % 2:
        raise keys.refusal("rope.dimension_count")
    rotary = known["rope_parameters"] | {"partial_rotary_factor": share}
    return {"partial_rotary_factor": share, "rope_parameters": rotary}


def _has_bias(tensors: Tensors) -> bool:
    return any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in tensors)


def dense(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    return {"intermediate_size": keys.count("feed_forward_length")}


def attention_bias(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    return {"attention_bias": _has_bias(tensors)}


def qkv_bias(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    return {"qkv_bias": _has_bias(tensors)}


def mlp_bias(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    return {"mlp_bias": "blk.0.ffn_up.bias" in tensors}


def window(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    return {"sliding_window": keys.count("attention.sliding_window", 0, least=0) or None}


def experts(count_field: str, width_field: str, normalises: bool | None = None) -> Group:
    """`normalises` is the default of `norm_topk_prob`; None for a family that always does."""

    def group(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
        count = keys.count("expert_count", most=MAX_EXPERTS)
        down = "ffn_down.0" if "blk.0.ffn_down.0.weight" in tensors else "ffn_down_exps"
        keys.get("feed_forward_length", None)  # of dense layers, and these families have none
        fields: Fields = {
            count_field: count,
            width_field: _width(keys, "expert_feed_forward_length", tensors, down),
            "num_experts_per_tok": keys.count("expert_used_count", most=count),
        }
        if normalises is not None:
            fields["norm_topk_prob"] = keys.flag("expert_weights_norm", normalises)
        return fields

    return group


def sigmoid_routing(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    """Some converters leave the function out, and only the sigmoid comes with a bias."""
    has_bias = any(name.endswith("exp_probs_b.bias") for name in tensors)
    if keys.count(key := "expert_gating_func", SIGMOID if has_bias else 1) != SIGMOID:
        raise keys.refusal(key, "and this family routes by a sigmoid")
    return {"routed_scaling_factor": keys.positive("expert_weights_scale", 1.0)}


def shared_expert(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    width = _width(keys, "expert_shared_feed_forward_length", tensors, "ffn_down_shexp")
    return {"shared_expert_intermediate_size": width}
