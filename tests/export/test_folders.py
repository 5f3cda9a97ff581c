"""A folder of any native family becomes a file that gives transformers' logits."""

import json

import gguf
import pytest
import torch

import numbakern
from numbakern.integrations.transformers import quantize_model
from numbakern.models.checkpoint import GGUFFile
from synthetic.gguf_files import LLAMA3, YARN, converted, original, tiny_gguf
from synthetic.models import rounded, tiny_model
from tests.export.making import (
    FAMILIES,
    error,
    expected,
    export,
    logits,
    refusal,
    saved,
    tensors,
    types,
)

CLOSE = 2e-4
VARIANTS = [
    ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    ("llama", {"rope_parameters": LLAMA3 | {"high_freq_factor": 2.0}}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2}}),
    ("qwen3", {"rope_parameters": YARN, "tie_word_embeddings": True}),
]


@pytest.mark.parametrize(("family", "changes"), [(name, {}) for name in FAMILIES] + VARIANTS)
def test_each_family_keeps_its_logits(family, changes, tmp_path):
    model = original(family, **changes)
    out = export(saved(model, tmp_path / "model"), tmp_path / "out.gguf")
    assert error(logits(out), expected(model)) < CLOSE


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "qwen3_5_moe_text"])
def test_the_tensors_are_those_of_another_converter(family, tmp_path):
    out = export(saved(model := original(family), tmp_path / "model"), tmp_path / "out.gguf")
    theirs = converted(model).tensors
    assert tensors(out).keys() == theirs.keys()
    for name, stored in tensors(out).items():
        torch.testing.assert_close(stored.decoded(), theirs[name])


def test_floats_keep_their_type_unless_another_is_asked_for(tmp_path):
    model = original("mixtral", intermediate_size=48).bfloat16()
    folder, values = saved(model, tmp_path / "model"), converted(model.float()).tensors
    for flags, kind in (((), "BF16"), (("--type", "q4_0"), "Q4_0")):
        out = export(folder, tmp_path / f"{kind}.gguf", *flags)
        for name, stored in tensors(out).items():
            is_odd = kind == "Q4_0" and "ffn_down" in name  # its rows are no whole blocks
            own = "F32" if "norm" in name or "gate_inp" in name else "F16" if is_odd else kind
            wanted = gguf.quantize(values[name].numpy(), gguf.GGMLQuantizationType[own])
            assert (stored.type, stored.data.numpy().tobytes()) == (own, wanted.tobytes())
        label = gguf.GGUFReader(out).fields["general.file_type"].contents()
        assert gguf.LlamaFileType(label).name == f"MOSTLY_{kind}"


@pytest.mark.parametrize("family", ["llama", "granite", "qwen3_next", "gpt_oss"])
def test_an_int8_model_becomes_q8_0(family, tmp_path):
    twin = rounded(model := original(family, tie_word_embeddings=family == "granite"))
    folder = saved(quantize_model(model), tmp_path / "model")
    assert (
        error(logits(export(folder, tmp_path / "f.gguf", "--type", "F32")), expected(twin)) < CLOSE
    )
    assert types(export(folder, tmp_path / "q.gguf"))["blk.1.attn_q.weight"] == "Q8_0"


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe_text"])
def test_a_folder_that_was_saved_from_a_file_gives_its_bytes_back(family, tmp_path):
    source = tiny_gguf(tmp_path / "source.gguf", family, "IQ4_NL")
    out = export(saved(numbakern.load(source)[0], tmp_path / "model"), tmp_path / "out.gguf")
    assert types(out) == types(source)
    for name, stored in tensors(source).items():
        assert stored.type == "F32" or torch.equal(tensors(out)[name].data, stored.data)


@pytest.mark.parametrize(
    ("family", "changes", "key"),
    [
        ("mistral", {"sliding_window": 5}, "llama.attention.sliding_window"),
        (
            "qwen3",
            {"rope_parameters": YARN | {"beta_fast": 8}},
            "qwen3.rope.scaling.yarn_beta_fast",
        ),
        ("smollm3", {}, "smollm3.attention.rope_pattern"),
    ],
)
def test_a_setting_that_only_we_read_gets_a_warning(family, changes, key, tmp_path, capsys):
    out = export(saved(model := original(family, **changes), tmp_path), tmp_path / "out.gguf")
    assert f"llama.cpp does not read {key}" in capsys.readouterr().err
    assert error(logits(out), expected(model)) < CLOSE


def test_the_generation_config_carries_over(tmp_path):
    folder = saved(original("llama"), tmp_path / "model")
    given = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 1}
    given |= {"repetition_penalty": 1.1, "suppress_tokens": [9]}
    (folder / "generation_config.json").write_text(json.dumps(given | {"eos_token_id": [0, 77]}))
    found = GGUFFile(export(folder, tmp_path / "out.gguf")).generation
    assert found.items() >= given.items()
    assert {0, 77} <= {*found["eos_token_id"]}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"hidden_act": "gelu"}, "another blocks[1].body.activation"),
        ("qwen3_moe", {"norm_topk_prob": False}, "another blocks[1].body.renormalize"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "cannot hold the settings"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding_window is 4096"),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 2.0}}, "another rotary_gain"),
        ("gemma3_text", {"query_pre_attn_scalar": 7}, "scale"),
        ("deepseek_v3", {"rope_interleave": False}, "cannot hold the settings"),
        ("qwen4_text", {}, "GGUF has no form for the family qwen4_text"),
        ("gpt2", {}, "does not know the family gpt2; use llama.cpp's"),
    ],
)
def test_a_model_that_a_file_cannot_hold_is_refused(family, changes, message, tmp_path, capsys):
    folder = saved(
        tiny_model(family) if family == "gpt2" else original(family, **changes), tmp_path
    )
    before = {*tmp_path.iterdir()}
    assert message in refusal(capsys, folder, tmp_path / "out.gguf")
    assert {*tmp_path.iterdir()} == before
