"""Groups of a file's settings, each as fields of a transformers config.

A group gets the architecture's keys, the file's tensors, and the fields that are known so far.
"""

from collections.abc import Callable
from typing import Any

from .container import Stored
from .metadata import REQUIRED, Metadata

Fields = dict[str, Any]
Tensors = dict[str, Stored]
Group = Callable[[Metadata, Tensors, Fields], Fields]
MAX_EXPERTS, MAX_HEADS, MAX_HEAD_WIDTH = 2**14, 2**12, 2**12


def _width(keys: Metadata, key: str, tensors: Tensors, down: str) -> int:
    """Older files leave some widths to the tensors."""
    stored = tensors.get(f"blk.0.{down}.weight")
    return keys.count(key, stored.shape[-1] if stored else REQUIRED)


def dense(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    return {"intermediate_size": keys.count("feed_forward_length")}


def attention_bias(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    return {"attention_bias": "blk.0.attn_q.bias" in tensors}


def qkv_bias(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    return {"qkv_bias": "blk.0.attn_q.bias" in tensors}


def mlp_bias(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    return {"mlp_bias": "blk.0.ffn_up.bias" in tensors}


def window(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    return {"sliding_window": keys.count("attention.sliding_window", 0, least=0) or None}


def alternating_window(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    return {"sliding_window": keys.count("attention.sliding_window")}


def clipping(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    key = "attention.clamp_kqv"
    return {"clip_qkv": keys.positive(key) if keys.get(key, 0) else None}


def multipliers(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    # Granite's files say with this key whether there are rotary embeddings at all.
    if not keys.flag("rope.scaling.finetuned", True):
        raise keys.refusal("rope.scaling.finetuned")
    return {
        "attention_multiplier": keys.positive("attention.scale", known["head_dim"] ** -0.5),
        "embedding_multiplier": keys.positive("embedding_scale", 1.0),
        "residual_multiplier": keys.positive("residual_scale", 1.0),
        "logits_scaling": keys.positive("logit_scale", 1.0),
    }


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


def shared_expert(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    width = _width(keys, "expert_shared_feed_forward_length", tensors, "ffn_down_shexp")
    return {"shared_expert_intermediate_size": width}


def linear_attention(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    groups = keys.count("ssm.group_count", most=MAX_HEADS)
    heads, width = keys.count("ssm.time_step_rank", most=MAX_HEADS), keys.count("ssm.inner_size")
    if heads % groups or width % heads:
        raise keys.invalid("ssm.time_step_rank", f"a multiple of {groups} that divides {width}")
    layers, interval = known["num_hidden_layers"], keys.count("full_attention_interval", 4)
    is_linear = [(layer + 1) % interval != 0 for layer in range(layers)]
    if (key := "attention.recurrent_layers") in keys:
        is_linear = keys.array(key, bool, keys.count("block_count"))[:layers]
    return {
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in is_linear],
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": keys.count("ssm.state_size", most=MAX_HEAD_WIDTH),
        "linear_value_head_dim": width // heads,
        "linear_num_key_heads": groups,
        "linear_num_value_heads": heads,
    }


def partial_rotary(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    width = keys.count("rope.dimension_count", most=known["head_dim"])
    if int(known["head_dim"] * (share := width / known["head_dim"])) != width or width % 2:
        raise keys.refusal("rope.dimension_count")
    rotary = {
        "partial_rotary_factor": share,
        "mrope_section": keys.array("rope.dimension_sections", int, 4)[:3],
        "mrope_interleaved": True,
    }
    return {"partial_rotary_factor": share, "rope_parameters": known["rope_parameters"] | rotary}
