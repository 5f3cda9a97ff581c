"""Q4_K_M files with a few random layers of each family's real widths.

The vocabulary is cut in proportion, so the head has its real share. Set SHAPES_FOLDER to keep the
files, which take up to 4 GB each.
"""

import os
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM

from synthetic.gguf_files import converted, tokenizer_keys, write


class Shape(NamedTuple):
    family: str
    layers: int
    vocabulary: int
    changes: dict  # to the family's default config


def _dense(dim, inner, heads, key_heads, **more):
    sizes = {"hidden_size": dim, "intermediate_size": inner, "num_attention_heads": heads}
    return sizes | {"num_key_value_heads": key_heads} | more


def _sliding(period, layers):
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    return {"layer_types": kinds * (layers // period), "final_logit_softcapping": 30.0}


_CONVOLUTIONS = {"layer_types": ["conv", "conv", "full_attention", "conv"] * 2}
_TIED = {"tie_word_embeddings": True}
SHAPES = {
    "Llama 3 8B": Shape("llama", 2, 8016, _dense(4096, 14336, 32, 8)),
    "Mixtral-8x7B": Shape("mixtral", 2, 2000, {}),
    "Qwen3-30B-A3B": Shape("qwen3_moe", 6, 18992, {"head_dim": 128, "norm_topk_prob": True}),
    "Qwen3.5-35B-A3B": Shape("qwen3_5_moe_text", 4, 24832, {}),
    "Qwen3.5-4B": Shape("qwen3_5_text", 4, 31040, _dense(2560, 9216, 16, 4, **_TIED)),
    "Qwen3-Next-80B-A3B": Shape("qwen3_next", 4, 12664, {}),
    "Qwen4 MoE": Shape(
        "qwen4_moe_text",
        4,
        24832,
        {
            "ple_layer_ids": [2],
            "ngram_vocab_size_base": 20_000,
            "eos_token_id": 0,
            "output_gate_type": "sigmoid",
            "partial_rotary_factor": 0.25,
        },
    ),
    "Gemma 3 4B": Shape("gemma3_text", 6, 46272, _dense(2560, 10240, 8, 4, sliding_window=1024)),
    "Gemma 4 E2B": Shape(
        "gemma4_text",
        10,
        74896,
        _dense(1536, 6144, 8, 1, num_kv_shared_layers=5, use_double_wide_mlp=True)
        | _sliding(5, 10)
        | {"vocab_size_per_layer_input": 74896},
    ),
    "Gemma 4 26B-A4B": Shape(
        "gemma4_text",
        6,
        52424,
        _dense(2816, 2112, 16, 8, num_global_key_value_heads=2, attention_k_eq_v=True)
        | _sliding(6, 6)
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
        | {"moe_intermediate_size": 704, "hidden_size_per_layer_input": 0, "sliding_window": 1024},
    ),
    "DeepSeek V3, 128 experts": Shape(
        "deepseek_v3", 1, 2120, {"first_k_dense_replace": 0, "n_routed_experts": 128}
    ),
    "GLM-4.5-Air": Shape(
        "glm4_moe", 2, 6592, {"first_k_dense_replace": 0, "head_dim": 128, "attention_bias": True}
    ),
    "GLM-4.7-Flash": Shape("glm4_moe_lite", 6, 19776, {}),
    "LFM2-1.2B": Shape("lfm2", 8, 32768, _dense(2048, 12288, 32, 8, **_CONVOLUTIONS)),
    "LFM2-8B-A1B": Shape("lfm2_moe", 8, 21848, _CONVOLUTIONS | {"num_dense_layers": 1}),
    "Phi-4-mini": Shape(
        "phi3", 4, 25008, _dense(3072, 8192, 24, 8, partial_rotary_factor=0.75, **_TIED)
    ),
    "SmolLM3-3B": Shape("smollm3", 4, 14248, {}),
}
MAIN = ("Qwen3.5-35B-A3B", "Qwen3-30B-A3B", "Mixtral-8x7B", "Llama 3 8B")


def _type_of(name, tensors, has_eight_experts):
    """As llama.cpp's quantiser, which gives more bits to some matrices in half of the layers."""
    is_head = name == ("output.weight" if "output.weight" in tensors else "token_embd.weight")
    has_more = re.match(r"blk\.\d*[13579]\.(ffn_down|attn_v\.|attn_qkv)", name)
    if re.search("per_layer_model_proj|indexer", name):
        return "BF16"
    if has_eight_experts and re.search(r"attn_([kv]|output)\.", name):
        return "Q5_K" if "output" in name else "Q8_0"
    usual, narrow = ("Q6_K", "Q8_0") if is_head or has_more else ("Q4_K", "Q5_0")
    return narrow if tensors[name].shape[-1] % 256 else usual


def written(path, shape):
    """The embedding outweighs the layers, so that other tokens go to other experts."""
    ends = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    sizes = {"num_hidden_layers": shape.layers, "vocab_size": shape.vocabulary}
    config = AutoConfig.for_model(shape.family, **ends | sizes | shape.changes)
    config.max_position_embeddings = 32768
    with init_empty_weights():
        metadata, tensors = contents = converted(AutoModelForCausalLM.from_config(config))
    keys = tokenizer_keys()
    spare = [f"<{n}>" for n in range(len(keys["tokenizer.ggml.tokens"]), shape.vocabulary)]
    metadata["tokenizer.ggml.tokens"] += spare
    metadata["tokenizer.ggml.token_type"] += [1] * len(spare)
    for name, tensor in tensors.items():
        if not tensor.is_meta:
            continue
        if re.search(r"gate_inp.*weight|conv1d|\.conv\.", name):
            tensors[name] = torch.randn(tensor.shape) / tensor.shape[-1] ** 0.5
        elif tensor.dim() == 1:
            value = -0.1 if "ssm_a" in name else 0.0 if "bias" in name else 1.0
            tensors[name] = torch.full(tensor.shape, value)
    spreads = {"token_embd.weight": 1.0 if "gemma" in shape.family else 4.0}
    has_eight = getattr(config, "num_local_experts", 0) == 8
    return write(path, contents, lambda name: _type_of(name, tensors, has_eight), spreads=spreads)


@contextmanager
def file_of(name):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(os.environ.get("SHAPES_FOLDER", scratch), re.sub(r"\W", "_", name) + ".gguf")
        torch.manual_seed(0)
        with (path if path.exists() else written(path, SHAPES[name])).open("rb") as file:
            while file.read(1 << 24):  # so that nobody waits for the disk
                pass
        yield path
