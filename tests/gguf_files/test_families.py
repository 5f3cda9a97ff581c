"""A file gives back the model that it was made from."""

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from numbakern.models.gguf.container import can_decode, decode, open_container
from synthetic.gguf_files import (
    FAMILIES,
    LLAMA3,
    YARN,
    converted,
    original,
    read,
    reference_model,
    tiny_gguf,
    worst_error,
    write,
)

ROUNDING = 1e-5  # of fp32, over two layers
VARIANTS = {
    "llama3": ("llama", {"rope_parameters": LLAMA3}),
    "other divisors": ("llama", {"rope_parameters": LLAMA3 | {"high_freq_factor": 64.0}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.5}}),
    "yarn": ("qwen3", {"rope_parameters": YARN | {"beta_fast": 64.0, "beta_slow": 2.0}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("qwen2", {"tie_word_embeddings": True}),
    "window": ("mistral", {"sliding_window": 4}),
    "clipping": ("olmoe", {"clip_qkv": 0.5}),
}
CASES = {family: (family, {}) for family in FAMILIES} | VARIANTS


@pytest.mark.parametrize("case", CASES)
def test_logits_are_the_originals_also_after_saving(case, tmp_path):
    family, changes = CASES[case]
    expected = original(family, **changes)
    model = reference_model(write(tmp_path / "a.gguf", converted(expected)))
    assert worst_error(model, expected) < ROUNDING
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    # A short text hardly shows the slow frequencies.
    frequencies = [each.model.rotary_emb.inv_freq for each in (model, expected)]
    torch.testing.assert_close(*frequencies, rtol=ROUNDING, atol=0)
    model.save_pretrained(tmp_path)
    assert worst_error(AutoModelForCausalLM.from_pretrained(tmp_path), expected) < ROUNDING


def test_llama3_scaling_gets_its_usual_settings(tmp_path):
    path = tiny_gguf(tmp_path / "a.gguf", rope_parameters=LLAMA3)
    assert read(path).config.rope_parameters == LLAMA3


def test_no_output_tensor_means_a_tied_head(tmp_path):
    model = read(tiny_gguf(tmp_path / "a.gguf", tie_word_embeddings=True))
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("layout", ["a tensor for each expert", "gate and up in one"])
def test_other_layouts_of_experts(layout, tmp_path):
    expected = original("mixtral")
    _, tensors = contents = converted(expected)
    for stem in ("blk.0.ffn", "blk.1.ffn"):
        if layout == "gate and up in one":
            halves = [tensors.pop(f"{stem}_{part}_exps.weight") for part in ("gate", "up")]
            tensors[f"{stem}_gate_up_exps.weight"] = torch.cat(halves, dim=1)
            continue
        for part in ("gate", "up", "down"):
            for expert, matrix in enumerate(tensors.pop(f"{stem}_{part}_exps.weight")):
                tensors[f"{stem}_{part}.{expert}.weight"] = matrix
    assert worst_error(read(write(tmp_path / "a.gguf", contents)).dequantize(), expected) < ROUNDING


def test_each_kind_of_weight_is_described(tmp_path):
    def types(name):
        return "Q8_0" if "down" in name else "MXFP4" if "exps" in name else "Q5_0"

    model = read(tiny_gguf(tmp_path / "a.gguf", "gpt_oss", types))
    mlp = model.model.layers[0].mlp
    w1, w2, w3, _, _, _, *biases = mlp.experts.int8.tensors()
    assert [(str(w.stored.format), w.shape, w.codes0.shape) for w in (w1, w3, w2)] == [
        ("MXFP4", (4, 96, 64), (4, 96, 2 * 17)),
        ("MXFP4", (4, 96, 64), (4, 96, 2 * 17)),
        ("Q8_0", (4, 64, 96), (4, 64, 3 * 34)),
    ]
    assert [bias.shape for bias in biases] == [(4, 96), (4, 64), (4, 96)]
    assert (str(model.lm_head.weight.stored.format), mlp.router.weight.dtype) == (
        "Q5_0",
        torch.float,
    )


@pytest.mark.parametrize("kind", [k.name for k in gguf.GGMLQuantizationType if can_decode(k)])
def test_every_type_is_found_where_the_gguf_package_finds_it(kind, tmp_path):
    path = tiny_gguf(tmp_path / "a.gguf", "qwen2", kind, wide=True, num_hidden_layers=1)
    stored = open_container(path).tensors[name := "blk.0.ffn_down.weight"]
    (expected,) = [tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == name]
    assert (stored.type, stored.shape) == (kind, (256, 768))
    assert stored.data.numpy().tobytes() == expected.data.tobytes()
    assert 0.5 < decode(kind, stored.data).std() * 256**0.5 < 2


def test_a_model_is_built_on_the_cpu_whatever_the_default_device(tmp_path):
    path = tiny_gguf(tmp_path / "a.gguf", "qwen3_5_moe_text")
    with torch.device("meta"):
        model = read(path)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {"cpu"}


def test_blocks_that_only_draft_are_left_out_with_a_warning(tmp_path):
    expected = original("qwen3_5_moe_text")
    metadata, tensors = contents = converted(expected)
    metadata |= {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1}
    metadata["qwen35moe.attention.recurrent_layers"].append(False)
    tensors["blk.2.nextn.enorm.weight"] = torch.ones(64)
    with pytest.warns(UserWarning, match=r"blk\.2\.\* only drafts"):
        model = read(write(tmp_path / "a.gguf", contents))
    assert worst_error(model.dequantize(), expected) < ROUNDING


def test_recommended_sampling_is_kept_and_can_be_saved(tmp_path):
    contents = converted(original("llama"))
    contents.metadata.update({"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    read(write(tmp_path / "a.gguf", contents)).generation_config.save_pretrained(tmp_path)
    saved = GenerationConfig.from_pretrained(tmp_path)
    assert (saved.do_sample, saved.temperature, saved.top_k) == (True, 0.6, 20)
