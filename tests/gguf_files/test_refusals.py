"""A well-formed file whose model cannot be built faithfully is refused, by name."""

import copy
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numbakern.models.gguf.errors import GGUFError
from synthetic.gguf_files import FAMILIES, converted, original, read, write

ABSURD = 2**40


@cache
def _contents(family):
    return converted(original(family))


def changed(path, family, keys=(), tensors=()):
    """None removes an entry. A key that starts with a dot is the architecture's."""
    contents = copy.deepcopy(_contents(family))
    prefix = contents.metadata["general.architecture"]
    for table, changes in zip(contents, (dict(keys), dict(tensors)), strict=True):
        for name, value in changes.items():
            name = prefix + name if name.startswith(".") else name
            table[name] = value
            if value is None:
                del table[name]
    return write(path, contents)


def refusal(path):
    with pytest.raises(GGUFError) as caught:
        read(path)
    assert str(caught.value).startswith(str(path))
    return str(caught.value)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "general.architecture", "mamba"),
        ("llama", "general.type", "adapter"),
        ("llama", "prism.hadamard.version", 1),
        ("llama", ".block_count", ABSURD),
        ("llama", ".block_count", 1000),
        ("llama", ".block_count", 0),
        ("llama", ".block_count", "two"),
        ("llama", ".embedding_length", None),
        ("llama", ".vocab_size", ABSURD),
        ("llama", ".feed_forward_length", [96, 64]),
        ("llama", ".attention.head_count_kv", 3),
        ("llama", ".attention.value_length", 8),
        ("llama", ".attention.causal", False),
        ("llama", ".attention.layer_norm_rms_epsilon", float("nan")),
        ("llama", ".rope.dimension_count", 8),
        ("llama", ".rope.scaling.type", "longrope"),
        ("llama", ".final_logit_softcapping", 30.0),
        ("llama", "tokenizer.ggml.eos_token_id", 320),
        ("llama", "tokenizer.ggml.token_type", [1, 1]),
        ("qwen2", ".attention.sliding_window", 8),
        ("mixtral", ".expert_count", ABSURD),
        ("mixtral", ".expert_used_count", 5),
        ("mixtral", ".expert_gating_func", 2),
        ("mixtral", ".expert_weights_norm", False),
        ("granite", ".rope.scaling.finetuned", False),
        ("granitemoe", ".expert_shared_feed_forward_length", 32),
        ("gpt_oss", ".rope.scaling.yarn_attn_factor", 0.9),
        ("gpt_oss", ".rope.scaling.yarn_log_multiplier", 0.1),
        ("qwen3_5_moe_text", ".ssm.time_step_rank", 7),
    ],
)
def test_a_bad_setting_is_named(family, key, value, tmp_path):
    assert key.lstrip(".") in refusal(changed(tmp_path / "a.gguf", family, {key: value}))


@pytest.mark.parametrize(
    ("family", "name", "value", "cause"),
    [
        ("llama", "blk.1.attn_k.weight", None, "missing"),
        ("llama", "blk.1.attn_k.bias", torch.ones(64), "no place"),
        ("llama", "blk.2.attn_norm.weight", torch.ones(64), "no place"),
        ("llama", "blk.0.ffn_up.weight", torch.ones(64, 96), "call for [96, 64]"),
        ("llama", "token_embd.weight", torch.ones(321, 64), "call for [320, 64]"),
        ("llama", "output_norm.weight", torch.full([64], torch.inf), "not finite"),
        ("llama", "rope_freqs.weight", torch.zeros(16), "positive"),
        ("llama", "rope_freqs.weight", torch.ones(3), "not [16]"),
        ("gpt_oss", "rope_freqs.weight", torch.ones(16), "cannot be combined"),
        ("gpt_oss", "blk.1.ffn_up_exps.bias", None, "missing"),
        ("mixtral", "blk.1.ffn_up_exps.weight", torch.ones(3, 96, 64), "call for [4, 96, 64]"),
        ("qwen3_5_moe_text", "blk.0.ssm_a", torch.ones(8), "not finite"),
    ],
)
def test_a_bad_tensor_is_named(family, name, value, cause, tmp_path):
    message = refusal(changed(tmp_path / "a.gguf", family, tensors={name: value}))
    assert name in message
    assert cause in message


def test_the_experts_of_one_projection_share_a_type(tmp_path):
    contents = converted(original("mixtral"))
    for expert, matrix in enumerate(contents.tensors.pop("blk.0.ffn_up_exps.weight")):
        contents.tensors[f"blk.0.ffn_up.{expert}.weight"] = matrix
    path = write(tmp_path / "a.gguf", contents, lambda name: "F16" if "up.2" in name else "Q8_0")
    assert "blk.0.ffn_up mix F16 and Q8_0" in refusal(path)


VALUES = st.one_of(
    st.sampled_from([None, True, "x", ["x"], [1, 2], -1, 0, 1, 3, 4096, 2**20, ABSURD]),
    st.floats(width=32),
)


@given(st.sampled_from(FAMILIES), st.data())
def test_any_value_of_a_setting_loads_or_is_refused(tmp_path, family, data):
    keys = [key for key in _contents(family).metadata if key != "general.architecture"]
    changes = data.draw(st.dictionaries(st.sampled_from(keys), VALUES, min_size=1, max_size=2))
    path = changed(tmp_path / "a.gguf", family, changes)
    try:
        model = read(path)
    except GGUFError as error:
        assert str(error).startswith(str(path))
    else:
        assert model.get_input_embeddings().weight.shape == (320, 64)
