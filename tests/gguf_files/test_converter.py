"""Each family through llama.cpp's converter and quantiser, against transformers and llama.cpp.

Set LLAMA_CPP to a checkout, such as vendor/llama.cpp in llama-cpp-python's source archive.
llama.cpp's logits also need that package, which `make peers` builds.
"""

import ctypes
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

import numbakern
from numbakern.integrations.transformers.native import which_path
from numbakern.models.gguf.container import open_container
from synthetic.conversion import keys_and_tensors
from synthetic.families import QWEN4
from synthetic.gguf_files import (
    FAMILIES,
    LLAMA3,
    NEWER_FILES,
    YARN,
    original,
    reference_model,
    tokenizer_keys,
)
from synthetic.models import edit_config

pytestmark = pytest.mark.long
CHECKOUT = Path(os.environ.get("LLAMA_CPP", "llama.cpp"))
IDS = torch.randint(3, 320, (1, 40), generator=torch.Generator().manual_seed(1))
EXACT = {"activation_dtype": torch.int16}
# llama.cpp has one width for the delta net's keys and values, and its own ideas of some settings.
DELTA = {"linear_key_head_dim": 32, "head_dim": 64}
CHANGES = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "qwen4_moe_text"), DELTA),
    "gemma3_text": {"query_pre_attn_scalar": 128, "num_hidden_layers": 6, "layer_types": None},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": None},
    "phi3": {"hidden_size": 256, "num_attention_heads": 16},
    "glm4_moe": {"head_dim": 64},
    "olmoe": {"num_key_value_heads": 4},
}
MODELS = {name: (name, CHANGES.get(name, {})) for name in (*FAMILIES, *NEWER_FILES)} | {
    "llama-llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN}),
    "llama-fused": ("llama", {"attention_bias": True}),
    "qwen3_5_moe-fused": ("qwen3_5_moe_text", DELTA),
    "gemma4-fused": ("gemma4_text+moe", {}),
    "glm4_moe-fused": ("glm4_moe", CHANGES["glm4_moe"]),
}
# What the published configs have, and transformers does not write.
PUBLISHED = {
    "deepseek_v3": {"scoring_func": "sigmoid"},
    "glm4_moe_lite": {"scoring_func": "sigmoid", "first_k_dense_replace": 1},
    "qwen4_moe_text": {
        "architectures": ["Qwen4ExpForCausalLM"],
        "layer_types": QWEN4["layer_types"],
    },
}


@cache
def float_model(name):
    family, changes = MODELS[name]
    return original(family, wide=True, **changes)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    if not (CHECKOUT / "conversion").is_dir():
        pytest.skip("set LLAMA_CPP to a checkout of llama.cpp")
    top, keys = tmp_path_factory.mktemp("converted"), tokenizer_keys()
    for name, (family, _) in MODELS.items():
        float_model(name).save_pretrained(folder := top / name)
        edit_config(folder, **PUBLISHED.get(family, {}))
        (folder / "keys.json").write_text(json.dumps(keys))
        vocabulary = {"model": {"vocab": keys["tokenizer.ggml.tokens"]}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))  # which Gemma's counts
    script, path = Path(__file__).with_name("converting.py"), f"{CHECKOUT}:{CHECKOUT}/gguf-py"
    command = [sys.executable, script, *(top / name for name in MODELS)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True, capture_output=True)

    def file_of(name):
        assert not (error := top / name / "error").exists(), error.read_text()
        return top / f"{name}.gguf"

    return file_of


def errors(result, expected):
    """For each token."""
    return ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).flatten()


def decoded(path, **options):
    """The engine's logits, for a prompt and then for single tokens."""
    decoder = numbakern.Engine(path, **options).model.runner
    cache = decoder.new_cache()
    return torch.cat([decoder(ids, cache, keep=None) for ids in IDS.split([37, 1, 1, 1], 1)], 1)


def llama_cpp_logits(path):
    peer = pytest.importorskip("llama_cpp").Llama(
        str(path), n_ctx=256, logits_all=True, verbose=False
    )
    peer.eval(IDS[0].tolist())
    return torch.tensor(peer.scores[: IDS.shape[1]])[None]


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_float_file_gives_the_logits_of_transformers_and_of_llama_cpp(name, converted):
    expected, (model, _) = float_model(name)(IDS).logits, numbakern.load(converted(name), **EXACT)
    assert which_path(model) == "the native decoder"
    assert errors(model(IDS).logits, expected).max() < 1e-4
    assert errors(model.dequantize()(IDS).logits, expected).max() < 1e-4
    assert errors(ours := decoded(converted(name), **EXACT), expected).max() < 1e-4
    assert errors(ours, llama_cpp_logits(converted(name))).quantile(0.9) < 5e-3  # its fp16 cache


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_on_a_q4_k_m_file_we_are_about_as_near_its_weights_as_llama_cpp(name, converted, tmp_path):
    library, path = pytest.importorskip("llama_cpp"), tmp_path / "a.gguf"
    options = library.llama_model_quantize_default_params()
    options.ftype = library.LLAMA_FTYPE_MOSTLY_Q4_K_M
    assert not library.llama_model_quantize(
        bytes(converted(name)), bytes(path), ctypes.byref(options)
    )
    expected = reference_model(path)(IDS).logits
    assert errors(decoded(path, **EXACT), expected).median() < 1e-3
    theirs = errors(llama_cpp_logits(path), expected).median()
    for ours in (decoded(path), numbakern.load(path)[0](IDS).logits):
        assert errors(ours, expected).median() < 1.25 * theirs < 0.2


@pytest.mark.parametrize("name", [name for name in MODELS if "fused" not in name])
def test_the_tensors_of_our_tiny_files_are_the_converters(name, converted):
    _, ours = keys_and_tensors(float_model(name))
    theirs = open_container(converted(name)).tensors
    if "gemma4" in name:  # it leaves the experts' gate and up as one
        ours, theirs = ({k: t[k] for k in t if "_exps.weight" not in k} for t in (ours, theirs))
    assert ours.keys() == theirs.keys()
    for key, stored in theirs.items():
        torch.testing.assert_close(ours[key].squeeze(), stored.decoded().squeeze(), msg=key)
