"""What `numbakern finetune` needs for 2,048 tokens at Qwen3.5-35B-A3B's shape, in Q4_K_M.

It trains random files of four and of eight layers, and carries the difference on to all forty.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from numbakern.speedtest.timing import OURS, Result
from synthetic.gguf_files import converted, write

SUITE, TOKENS, LAYERS = "Fine-tuning Qwen3.5-35B-A3B's shape, GB", 2048, 40
MEASURED = (4, 8)  # three delta nets and attention, once and twice
SIZES = {
    "vocab_size": 248_320,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_WIDER = re.compile(r"^output|\.\d*[02468]\.(ffn_down|attn_v|attn_qkv)")  # half of the layers


def _write(path, layers, sizes):
    config = AutoConfig.for_model("qwen3_5_moe_text", num_hidden_layers=layers, **sizes)
    with torch.device("meta"):
        metadata, tensors = contents = converted(AutoModelForCausalLM.from_config(config))
    for name, tensor in tensors.items():
        if tensor.dim() == 1 and "gate_inp" not in name:
            tensors[name] = torch.full(tensor.shape, -0.1 if name.endswith("ssm_a") else 1.0)
        elif "gate_inp" in name or "conv1d" in name:
            tensors[name] = torch.randn(tensor.shape) / tensor.shape[-1] ** 0.5
    fillers = range(len(metadata["tokenizer.ggml.tokens"]), config.vocab_size)
    metadata["tokenizer.ggml.tokens"] += [f"[{number}]" for number in fillers]
    metadata["tokenizer.ggml.token_type"] += [1] * len(fillers)
    return write(path, contents, lambda name: "Q6_K" if _WIDER.search(name) else "Q4_K")


def _private_peak(*arguments):
    """Of the memory that is no mapped file. The system keeps no peak of that alone."""
    child, peak = subprocess.Popen([sys.executable, "-m", "numbakern", *map(str, arguments)]), 0
    while child.poll() is None:
        found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
        peak = max(peak, 1024 * int(found[1]) if found else 0)
        time.sleep(0.005)
    if child.returncode:
        raise RuntimeError("finetune failed")
    return peak


def _measure(layers, sizes, tokens):
    """In the second step, Adam's state is there too. Every token is learned."""
    with tempfile.TemporaryDirectory() as name:
        path, data = _write(Path(name, "model.gguf"), layers, sizes), Path(name, "data.jsonl")
        data.write_text(
            json.dumps({"text": "".join(map(chr, torch.randint(33, 127, (2 * tokens,))))})
        )
        flags = "--steps", 2, "--max-tokens", tokens, "--too-long", "cut"
        return path.stat().st_size, _private_peak("finetune", path, data, Path(name, "out"), *flags)


def qwen3_5(sizes=SIZES, tokens=TOKENS):
    torch.manual_seed(0)
    found = {
        n: torch.tensor(_measure(n, sizes, tokens), dtype=torch.float64) / 1e9 for n in MEASURED
    }
    few, more = MEASURED
    each = (found[more] - found[few]) / (more - few)
    cases = {f"{n} layers": found[n] for n in MEASURED} | {"a further layer": each}
    cases[f"{LAYERS} layers"] = found[more] + (LAYERS - more) * each
    for case, parts in cases.items():
        file, private = parts.tolist()
        for name, value in {"mapped file": file, "private": private, OURS: file + private}.items():
            yield Result(SUITE, case, tokens, name, value=value)
