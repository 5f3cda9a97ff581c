"""What llama.cpp's converter makes of a model. It shares nothing with numbakern.

Names come from the `gguf` package, and a long test compares the result with the real converter's.
"""

import math
import re

import gguf
import torch

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "olmoe": "olmoe",
    "gpt_oss": "gpt-oss",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "qwen4_moe_text": "qwen4exp",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "deepseek_v3": "deepseek2",
    "glm4_moe": "glm4moe",
    "glm4_moe_lite": "deepseek2",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
    "phi3": "phi3",
    "smollm3": "smollm3",
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.clamp_kqv": "clip_qkv",
    "attention.scale": "attention_multiplier",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "leading_dense_block_count": "first_k_dense_replace num_dense_layers",
    "expert_count": "num_experts num_local_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_shared_count": "n_shared_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "rope.freq_base": "rope_theta",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_SCALING_KEYS = {
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# Parts of transformers' names, and those that the `gguf` package knows.
_ALIASES = {
    "dt_bias": "dt_proj.bias",
    "sinks": "sinks.weight",
    "block_sparse_moe.router": "mlp.gate",
    "e_score_correction_bias": "e_score_correction.bias",
    "expert_bias": "expert_bias.bias",
    "layer_scalar": "layer_scalar.weight",
}
# And those that it does not know.
_OWN_NAMES = {
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"model\.hyper_connection_mixer": "output_hc",
    r"attn_hyper_connection": "hc_attn",
    r"mlp_hyper_connection": "hc_ffn",
    r"\.(hc_|input_mix_weight_|block_)(norm|down|up|inject)(_weight)?\.": r"_\2.",
    r"self_attn\.indexer\.(.)_(proj|layer(?=norm))": r"indexer.\1_\2",
    r"indexer\.(.)_layer": r"indexer.\1_",
    r".*ngram_embedding": "per_layer_token_embd",
    r"ple\.(key|value|norm_\w+|conv1d)(_proj)?": r"ple_\1",
}


def _of_a_delta_net(f, state):
    keys = {
        "ssm.inner_size": f["linear_num_value_heads"] * f["linear_value_head_dim"],
        "attention.recurrent_layers": (linear := ["linear" in kind for kind in f["layer_types"]]),
    }
    if f["model_type"] != "qwen3_next":
        keys["rope.dimension_sections"] = [11, 11, 10, 0]
    if "hc_count" in f:
        keys["attention.compress_ratios"] = [f["indexer_compress_ratio"] * (not n) for n in linear]
    for layer in f.get("ple_layer_ids") or ():
        own = f"model.layers.{layer - 1}.ple.ple_embedding"
        keys |= {
            "ple.layers": [layer - 1],
            "ple.ngram_size": f["ngram_size"],
            "ple.heads_per_ngram": f["heads_per_ngram"],
            "ple.conv_kernel": f["ple_conv_kernel_size"],
            "ple.eos_token_id": f["eos_token_id"],
            "embedding_length_per_layer_input": state[f"{own}.ngram_embedding.weight"].shape[1],
            "ple.layer_multipliers": state.pop(f"{own}.layer_multipliers").tolist(),
            "ple.head_offsets": state.pop(f"{own}.ngram_heads_offsets").tolist(),
            "ple.head_vocab_sizes": state.pop(f"{own}.ngram_heads_vocab_sizes").tolist(),
        }
    return keys


def _of_gemma4(f, state):
    slides, layers = ["sliding" in kind for kind in f["layer_types"]], range(f["num_hidden_layers"])
    wide = f | [*f["per_layer_config"].values()][-1]
    turned = int(wide["head_dim"] * f["partial_rotary_factor"] / 2)
    state["rope_freqs.weight"] = torch.where(torch.arange(wide["head_dim"] // 2) < turned, 1, 1e30)
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        **dict.fromkeys(sizes, wide["head_dim"]),
        **{f"{key}_swa": f["head_dim"] for key in sizes},
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": [(f if own else wide)["num_key_value_heads"] for own in slides],
        "attention.shared_kv_layers": f["num_kv_shared_layers"],
        "embedding_length_per_layer_input": f["hidden_size_per_layer_input"],
        "feed_forward_length": [len(state[f"model.layers.{n}.mlp.up_proj.weight"]) for n in layers],
    }


def _of_latent_attention(f):
    latent, turned = f["kv_lora_rank"], f["qk_rope_head_dim"]
    keys = {
        "attention.head_count_kv": 1,
        "attention.key_length": latent + turned,
        "attention.value_length": latent,
        "attention.key_length_mla": f["qk_nope_head_dim"] + turned,
        "attention.value_length_mla": f["v_head_dim"],
        "rope.dimension_count": turned,
        "leading_dense_block_count": f.get("first_k_dense_replace", 1),
    }
    if "mscale_all_dim" in f:
        keys["rope.scaling.yarn_log_multiplier"] = f["mscale_all_dim"] / 10
    return keys


def _settings(f, state):
    """It also moves what belongs there from the keys to the tensors, and back."""
    architecture = ARCHITECTURES[f["model_type"]]
    names = _KEYS | (_SCALING_KEYS if f["rope_type"] in ("linear", "yarn") else {})
    keys = {key: f[name] for key in names for name in names[key].split() if f.get(name)}
    width = f.get("head_dim") or f["hidden_size"] // f["num_attention_heads"]
    if "partial_rotary_factor" in f:
        keys["rope.dimension_count"] = int(width * f["partial_rotary_factor"])
    if "routed_scaling_factor" in f:
        keys["expert_gating_func"] = 2
    if "n_routed_experts" in f:
        keys["expert_weights_scale"] = f["routed_scaling_factor"]
        keys["expert_weights_norm"] = f["norm_topk_prob"]
    if "conv_L_cache" in f:
        count = f["num_key_value_heads"]
        keys["attention.head_count_kv"] = [count * (kind != "conv") for kind in f["layer_types"]]
        keys["feed_forward_length"] = len(state["model.layers.0.feed_forward.w1.weight"])
    if "gemma" in architecture:
        keys["rope.freq_base_swa"] = f["rope_parameters"]["sliding_attention"]["rope_theta"]
        keys["attention.sliding_window_pattern"] = ["sliding" in kind for kind in f["layer_types"]]
    if "no_rope_layers" in f:
        keys["attention.rope_pattern"] = [*map(bool, f["no_rope_layers"])]
    if architecture == "phi3":
        context = keys["rope.scaling.original_context_length"] = f[
            "original_max_position_embeddings"
        ]
        keys["attention.sliding_window"] = f["sliding_window"] or 0
    if architecture == "phi3" and "long_factor" in f:
        gain = math.sqrt(1 + math.log(f["max_position_embeddings"] / context, context))
        keys["rope.scaling.attn_factor"] = gain
        state |= {
            f"rope_factors_{n}.weight": torch.tensor(f[f"{n}_factor"]) for n in ("long", "short")
        }
    keys |= _of_a_delta_net(f, state) if "linear_num_key_heads" in f else {}
    keys |= _of_gemma4(f, state) if architecture == "gemma4" else {}
    return keys | (_of_latent_attention(f) if "kv_lora_rank" in f else {})


def _experts(stem, kind, weight, alternates):
    """As [E, out, in], with gate and up each by itself."""
    suffix = "bias" if "bias" in kind else "weight"
    if alternates and suffix == "weight":
        weight = weight.mT
    parts = {"down": weight}
    if kind.startswith("gate_up"):
        gate, up = (weight[:, ::2], weight[:, 1::2]) if alternates else weight.chunk(2, dim=1)
        parts = {"gate": gate, "up": up}
    layer = ".".join(stem.split(".")[:3])
    return {f"{layer}.ffn_{part}_exps.{suffix}": value for part, value in parts.items()}


def _apart(name, weight, f):
    layer, (stem, is_experts, kind) = ".".join(name.split(".")[:3]), name.partition(".experts.")
    if is_experts:
        return _experts(stem, kind, weight, f["model_type"] == "gpt_oss")
    if "kv_b_proj" in name:
        by_head = weight.unflatten(0, (f["num_attention_heads"], -1))
        keys, values = by_head.tensor_split([f["qk_nope_head_dim"]], 1)
        return {f"{layer}.attn_k_b.weight": keys.mT, f"{layer}.attn_v_b.weight": values}
    if "in_proj_qkvz" in name:
        heads, key = f["linear_num_key_heads"], f["linear_key_head_dim"]
        value = len(weight) // heads // 2 - key
        *mixed, gate = (
            t.flatten(0, 1)
            for t in weight.unflatten(0, (heads, -1)).split([key, key, value, value], 1)
        )
        return {f"{layer}.attn_qkv.weight": torch.cat(mixed), f"{layer}.attn_gate.weight": gate}
    if "index_qk_proj" in name:
        parts = weight.tensor_split([-f["indexer_head_dim"]])
        return {name.replace("index_qk", n): part for n, part in zip("qk", parts, strict=True)}
    return {name: weight}


def _changed(name, weight, f):
    architecture = ARCHITECTURES[f["model_type"]]
    weight = weight.squeeze(1) if "conv1d.w" in name or "conv.conv.w" in name else weight
    if architecture in ("llama", "granite", "granitemoe", "smollm3"):
        heads = f["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        if "q_proj" in name or "k_proj" in name:
            return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if "linear_num_key_heads" not in f and architecture != "gemma3":
        return weight
    if "linear_attn" not in name:
        return weight + 1 if "norm" in name else weight
    groups, heads = f["linear_num_key_heads"], f["linear_num_value_heads"]
    weight = -weight.exp() if "A_log" in name else weight
    if "norm" in name or architecture == "qwen3next":
        return weight

    def dealt(rows):
        return rows.unflatten(0, (groups, heads // groups, -1)).transpose(0, 1).flatten(0, 2)

    if "qkv" in name or "conv1d" in name:
        values = heads * f["linear_value_head_dim"]
        return torch.cat([weight[:-values], dealt(weight[-values:])])
    return dealt(weight.T).T if "out_proj" in name else dealt(weight)


def _merged(tensors, whole, *parts):
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], whole)] = torch.cat(pieces)


def keys_and_tensors(model):
    """The keys have no prefix."""
    f = model.config.to_dict()
    f |= (rotary := f["rope_parameters"]).get("full_attention", rotary)
    architecture, tensors = ARCHITECTURES[f["model_type"]], {}
    state = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    keys, like = _settings(f, state), "qwen35moe" if architecture == "qwen4exp" else architecture
    (known,) = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == like]
    names = gguf.get_tensor_name_map(known, f["num_hidden_layers"])
    for parameter, whole in state.items():
        for name, weight in _apart(parameter, whole, f).items():
            alias = own = name
            for old, new in _ALIASES.items():
                alias = alias.replace(old, new)
            for pattern, new in _OWN_NAMES.items():
                own = re.sub(pattern, new, own)
            target = names.get_name(alias, try_suffixes=(".weight", ".bias"))
            tensors[target or own.replace("model.layers", "blk")] = _changed(name, weight, f)
    if architecture in ("qwen35", "qwen4exp"):
        _merged(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
        _merged(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
        for stem in ("hc_attn", "hc_ffn"):
            _merged(tensors, f"{stem}_down_inject", f"{stem}_down", f"{stem}_inject")
    if f["rope_type"] == "llama3":
        steps = torch.arange(0, f["head_dim"], 2) / f["head_dim"]
        divisors = f["rope_theta"] ** -steps / model.model.rotary_emb.inv_freq
        tensors["rope_freqs.weight"] = divisors.clamp(1, f["factor"])
    return keys, tensors
