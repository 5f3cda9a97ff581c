"""Qwen3.5's mixtures of experts."""

import torch

from ..family import Family
from ..gguf import groups
from ..gguf.conversion import NAMES, Conversion, Undo, untransposed
from ..gguf.groups import MAX_HEAD_WIDTH, MAX_HEADS, Fields, Tensors
from ..gguf.metadata import Metadata

_NAMES = NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}


def _linear_attention(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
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


def _partial_rotary(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    width = keys.count("rope.dimension_count", most=known["head_dim"])
    if int(known["head_dim"] * (share := width / known["head_dim"])) != width or width % 2:
        raise keys.refusal("rope.dimension_count")
    rotary = {
        "partial_rotary_factor": share,
        "mrope_section": keys.array("rope.dimension_sections", int, 4)[:3],
        "mrope_interleaved": True,
    }
    return {"partial_rotary_factor": share, "rope_parameters": known["rope_parameters"] | rotary}


def _undo(name: str, s: Fields) -> Undo:
    """transformers keeps the value heads of one key head together, and the file deals them out."""
    _, is_linear, part = name.partition(".linear_attn.")
    if not is_linear:
        return Undo(values=(lambda stored: stored - 1) if name.endswith("norm.weight") else None)
    key_heads, heads = s["linear_num_key_heads"], s["linear_num_value_heads"]

    def order(width: int, after: int = 0) -> torch.Tensor:
        places = untransposed(1, key_heads, heads // key_heads, width)
        return torch.cat([torch.arange(after, device="cpu"), after + places])

    match part:
        case "in_proj_qkv.weight" | "conv1d.weight":
            return Undo(order(s["linear_value_head_dim"], 2 * key_heads * s["linear_key_head_dim"]))
        case "in_proj_z.weight":
            return Undo(order(s["linear_value_head_dim"]))
        case "out_proj.weight":
            return Undo(columns=order(s["linear_value_head_dim"]))
        case "in_proj_a.weight" | "in_proj_b.weight" | "dt_bias":
            return Undo(order(1))
        case "A_log":
            return Undo(order(1), values=lambda stored: (-stored).log())
    return Undo()


FAMILY = Family(
    "qwen3_5_moe_text",
    {},
    None,
    Conversion(
        "qwen35moe",
        (
            groups.experts("num_experts", "moe_intermediate_size"),
            groups.shared_expert,
            _linear_attention,
            _partial_rotary,
        ),
        _undo,
        _NAMES,
    ),
)
