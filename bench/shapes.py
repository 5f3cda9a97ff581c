"""Two random layers of large models in Q4_K_M, beside llama.cpp on the same file and the limit."""

import re
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import numbakern
from bench import decoding, llama
from numbakern.integrations.transformers.native import which_path
from numbakern.speedtest.models import generating
from numbakern.speedtest.timing import OURS, race, relative_error
from tests.tiny_gguf import VOCABULARY_SIZE, converted, write


class Shape(NamedTuple):
    family: str
    sizes: dict
    types: dict  # the matrices that Q4_K_M does not keep in Q4_K, by patterns of their names
    new_tokens: int
    prompt: int


# Q4_K_M gives more bits to half of the layers, and to the attention of a model with eight experts.
SHAPES = {
    "Qwen3-30B-A3B": Shape(
        "qwen3_moe",
        {
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "norm_topk_prob": True,
        },
        {"1.ffn_down": "Q6_K", "1.attn_v": "Q6_K"},
        new_tokens=64,
        prompt=512,
    ),
    "Mixtral-8x7B": Shape(
        "mixtral",
        {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8},
        {"1.ffn_down": "Q6_K", "attn_k": "Q8_0", "attn_v": "Q8_0", "attn_output": "Q5_K"},
        new_tokens=16,
        prompt=128,
    ),
}
_COMMON = {"num_hidden_layers": 2, "num_attention_heads": 32, "head_dim": 128}


def _write(path, shape):
    """Greedy decoding walks through the vocabulary, so that each token goes to other experts: the
    embedding outweighs the layers, and the head is the embedding moved down by one row.
    """
    config = AutoConfig.for_model(shape.family, vocab_size=VOCABULARY_SIZE, **_COMMON | shape.sizes)
    with torch.device("meta"):
        contents = converted(AutoModelForCausalLM.from_config(config))
    tensors, dim = contents.tensors, config.hidden_size
    for name, tensor in tensors.items():
        if tensor.dim() == 1:
            tensors[name] = torch.ones(tensor.shape)
        elif "gate_inp" in name:
            tensors[name] = torch.randn(tensor.shape) / dim**0.5
    words = torch.randn(VOCABULARY_SIZE, dim)
    tensors |= {"token_embd.weight": 4 * words, "output.weight": words.roll(1, 0) / dim**0.5}
    types = shape.types | {"token_embd": "Q8_0", "^output": "Q8_0"}
    return write(
        path, contents, lambda name: next((types[n] for n in types if re.search(n, name)), "Q4_K")
    )


def _race(name, shape, path):
    model, words = numbakern.load(path)[0], torch.arange(3, 3 + shape.prompt) % VOCABULARY_SIZE
    first, suite = words[None, :1], f"Two layers of {name} Q4_K_M, tokens/s"
    walk = model.generate(first, max_new_tokens=shape.new_tokens, do_sample=False)
    if len(walk.unique()) <= shape.new_tokens or which_path(model) != "the native decoder":
        raise RuntimeError(f"{name} gave {walk.tolist()}, on {which_path(model)}")

    def entrants(rows, new_tokens):
        return {OURS: partial(generating, model, rows, new_tokens)} | {
            peer: partial(decoding.theirs, path, setting, rows, new_tokens)
            for peer, setting in llama.SETTINGS.items()
        }

    decoders = entrants(first.tolist(), shape.new_tokens)
    decoders |= decoding.limits(model, 0, shape.new_tokens)
    yield from race(suite, "decode at 0", shape.new_tokens, decoders, 1.5)
    results = race(suite, f"prompt of {len(words)}", len(words), entrants([words.tolist()], 1), 1.5)
    if all(result.seconds for result in results):  # our logits, against llama.cpp's
        peer, ids = llama.Llama(path, 16, repacks=False), words[None, :16]
        expected = torch.tensor(peer.feed(ids.tolist(), keeps_all=True)).double()
        results[0].error = relative_error(model(ids).logits, expected)
    yield from results


@torch.no_grad()
def beside_llama_cpp(shapes=SHAPES):
    torch.manual_seed(0)
    for name, shape in shapes.items():
        with tempfile.TemporaryDirectory() as folder:
            yield from _race(name, shape, _write(Path(folder, "model.gguf"), shape))
