"""The families of models: their settings, their tensors' names, and what the converter changes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from . import changes
from . import settings as s
from .metadata import Metadata

# transformers' name and the file's, of a module or else of a parameter.
OUTSIDE_LAYERS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
}
_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_GRANITE_MOE = _LAYER | {"block_sparse_moe.router": "ffn_gate_inp"}
_GPT_OSS = _LAYER | {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.router": "ffn_gate_inp",
}
_QWEN3_5 = _LAYER | {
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


class Family(NamedTuple):
    model_type: str
    settings: tuple[s.Group, ...]
    undo: Callable[[str, Any], changes.Undo] = changes.unchanged
    names: Mapping[str, str] = _LAYER
    yarn_truncates: bool = True  # where the file does not say


_LOCAL_EXPERTS = s.experts("num_local_experts", "intermediate_size")
_MISTRAL = Family("mistral", (s.dense, s.window), changes.paired_rotary)
_MIXTRAL = Family("mixtral", (_LOCAL_EXPERTS, s.window), changes.paired_rotary)

# By `general.architecture`.
FAMILIES = {
    "llama": Family("llama", (s.dense, s.attention_bias, s.mlp_bias), changes.paired_rotary),
    "qwen2": Family("qwen2", (s.dense,)),
    "qwen3": Family("qwen3", (s.dense, s.attention_bias)),
    "qwen2moe": Family(
        "qwen2_moe",
        (s.experts("num_experts", "moe_intermediate_size", False), s.shared_expert, s.qkv_bias),
    ),
    "qwen3moe": Family(
        "qwen3_moe", (s.experts("num_experts", "moe_intermediate_size", True), s.attention_bias)
    ),
    "qwen35moe": Family(
        "qwen3_5_moe_text",
        (
            s.experts("num_experts", "moe_intermediate_size"),
            s.shared_expert,
            s.linear_attention,
            s.partial_rotary,
        ),
        changes.qwen3_5,
        _QWEN3_5,
    ),
    "granite": Family(
        "granite", (s.dense, s.multipliers, s.attention_bias, s.mlp_bias), changes.paired_rotary
    ),
    "granitemoe": Family(
        "granitemoe",
        (_LOCAL_EXPERTS, s.multipliers, s.attention_bias),
        changes.paired_rotary,
        _GRANITE_MOE,
    ),
    "olmoe": Family(
        "olmoe",
        (s.experts("num_experts", "intermediate_size", False), s.attention_bias, s.clipping),
    ),
    "gpt-oss": Family(
        "gpt_oss",
        (_LOCAL_EXPERTS, s.alternating_window, s.attention_bias),
        names=_GPT_OSS,
        yarn_truncates=False,
    ),
}


def read_family(metadata: Metadata) -> Family:
    if metadata.text("general.type", "model") != "model":
        raise metadata.refusal("general.type", "so it is no whole model")
    if (key := "prism.hadamard.version") in metadata:
        raise metadata.refusal(key, "so its weights expect rotated inputs")
    if (name := metadata.text("general.architecture")) not in FAMILIES:
        raise metadata.refusal("general.architecture", f"not one of {', '.join(FAMILIES)}")
    # Mistral and Mixtral are filed as Llama. Without a window, Mistral is Llama.
    if name == "llama" and metadata.get("llama.expert_count", 0):
        return _MIXTRAL
    if name == "llama" and metadata.get("llama.attention.sliding_window", 0):
        return _MISTRAL
    return FAMILIES[name]
