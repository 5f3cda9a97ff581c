"""Groups of a file's settings, each as fields of a config.json.

A group gets the architecture's keys, the file's tensors, and the fields that are known so far.
"""

from collections.abc import Callable
from typing import Any

from .metadata import REQUIRED, Metadata

Fields = dict[str, Any]
Tensors = dict[str, Any]  # the container's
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
