"""Settings that make a tiny model of each newer family use all that the family has."""

DELTA = ["linear_attention", "full_attention"]
GEMMA = {
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
    "final_logit_softcapping": 3.0,
}
GEMMA4 = GEMMA | {"global_head_dim": 64, "vocab_size_per_layer_input": 320}
GROUPS = {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
LATENT = {
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 24,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
QWEN4 = {
    "layer_types": DELTA,
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,  # so that no two groups both score zero
    "indexer_head_dim": 32,
    "indexer_budget": 4,
    "indexer_compress_ratio": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
}
NGRAMS = {
    "ple_layer_ids": [1],
    "heads_per_ngram": 1,
    "ngram_vocab_size_base": 50,
    "split_ngram_parts": 4,
    "output_gate_type": "sigmoid",
    "eos_token_id": 7,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.5, 2.0, 3.0, 4.0, 5.0, 6.0],
}
CONVOLUTION = {"layer_types": ["conv", "full_attention"]}

# A name's part before any "+" is its model type.
NEWER = {
    "qwen3_5_text": {"layer_types": DELTA},
    "qwen3_5_moe_text": {"layer_types": DELTA},
    "qwen3_next": {"layer_types": DELTA},
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 32},
    "gemma4_text": GEMMA4
    | {
        "num_hidden_layers": 4,
        "layer_types": GEMMA["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "num_experts": None,
        "moe_intermediate_size": None,
    },
    "gemma4_text+moe": GEMMA4
    | {
        "enable_moe_block": True,
        "top_k_experts": 2,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
    },
    "gemma4_unified_text": GEMMA | {"global_head_dim": 64},
    "deepseek_v3": GROUPS
    | LATENT
    | {"q_lora_rank": 32, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
    "glm4_moe": GROUPS | {"use_qk_norm": True, "attention_bias": True, "head_dim": 32},
    "glm4_moe_lite": LATENT | {"q_lora_rank": 32, "n_routed_experts": 4},
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4 | NGRAMS,
    "lfm2": CONVOLUTION | {"block_multiple_of": 32},
    "lfm2_moe": CONVOLUTION | {"num_dense_layers": 1},
    "phi3": {"original_max_position_embeddings": 8, "rope_parameters": LONGROPE},
    "smollm3": {"no_rope_layers": [1, 0]},
}
