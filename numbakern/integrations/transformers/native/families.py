"""The models whose code we have read, and the settings whose meaning we know."""

from typing import Any, NamedTuple

from ...native import Unsupported


class Family(NamedTuple):
    prefix: str  # of its classes' names
    windows: str = "none"  # which layers `sliding_window` applies to: "none", "all" or "listed"
    is_granite: bool = False  # with gains on the embedding, the blocks and the logits


FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral", windows="all"),
    "mixtral": Family("Mixtral", windows="all"),
    "qwen2": Family("Qwen2", windows="listed"),
    "qwen2_moe": Family("Qwen2Moe", windows="listed"),
    "qwen3": Family("Qwen3", windows="listed"),
    "qwen3_moe": Family("Qwen3Moe", windows="all"),
    "granite": Family("Granite", is_granite=True),
    "granitemoe": Family("GraniteMoe", is_granite=True),
    "olmoe": Family("Olmoe"),
    "gpt_oss": Family("GptOss", windows="listed"),
}

_KNOWN = """
    vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim
    num_key_value_heads hidden_act rms_norm_eps max_position_embeddings tie_word_embeddings
    attention_bias mlp_bias qkv_bias rope_parameters sliding_window use_sliding_window layer_types
    max_window_layers num_experts num_local_experts num_experts_per_tok experts_per_token
    norm_topk_prob moe_intermediate_size shared_expert_intermediate_size decoder_sparse_step
    mlp_only_layers embedding_multiplier logits_scaling residual_multiplier attention_multiplier
    swiglu_alpha swiglu_limit use_cache return_dict quantization_config dtype
"""
# These play no part in a forward pass for inference.
_IDLE = """
    transformers_version architectures model_type id2label label2id problem_type initializer_range
    pad_token_id bos_token_id eos_token_id attention_dropout router_aux_loss_coef pretraining_tp
    router_jitter_noise chunk_size_feed_forward is_encoder_decoder initial_context_length
    is_llama_config rope_interleaved transformers.js_config unsloth_fixed unsloth_version
    auto_map tokenizer_class model_max_length
"""
SETTINGS = frozenset((_KNOWN + _IDLE).split())
# These are fine while they are off.
SWITCHES = ("output_hidden_states", "output_attentions", "output_router_logits", "clip_qkv")
ROTARY_TYPES = ("default", "linear", "llama3", "yarn")  # the others change with the length


def window_of(config: Any, number: int) -> int | None:
    windows = FAMILIES[config.model_type].windows
    kind = config.layer_types[number] if windows == "listed" else "sliding_attention"
    if kind not in ("sliding_attention", "full_attention"):
        raise Unsupported(f"layer {number} has {kind}")
    return config.sliding_window if windows != "none" and kind == "sliding_attention" else None
