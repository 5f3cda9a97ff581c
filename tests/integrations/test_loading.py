"""Checkpoints that are incomplete, or are loaded otherwise than they were saved."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

import numbakern
from numbakern.integrations.transformers import Int8Config, quantize_model
from synthetic.gguf_files import original
from synthetic.models import edit_tensors, outputs, tiny_config, tiny_model
from tests.finetuning.pairs import pair

load = AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize("auto", [AutoModelForCausalLM, AutoModel])
def test_a_shard_copied_over_another_is_refused(auto, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size="100KB")
    shutil.copy(*sorted(tmp_path.glob("*.safetensors"))[:2])
    with pytest.raises(ValueError, match=r"is missing model\.layers\."):
        auto.from_pretrained(tmp_path, quantization_config=Int8Config())


@pytest.mark.parametrize("auto", [AutoModelForCausalLM, AutoModel])
@pytest.mark.parametrize(
    "key",
    ["embed_tokens.weight", "layers.1.mlp.experts.down_proj", "layers.0.self_attn.q_proj.weight"],
)
def test_missing_weights_are_never_quantised_in_silence(auto, key, tmp_path):
    tiny_model("gpt_oss").save_pretrained(tmp_path)
    edit_tensors(tmp_path, {f"model.{key}": None})
    with pytest.raises(ValueError, match=f"is missing .*{key}"):
        auto.from_pretrained(tmp_path, quantization_config=Int8Config())
    if key.startswith("layers"):
        with pytest.warns(UserWarning, match=f"{key}, which did not come from"):
            quantize_model(auto.from_pretrained(tmp_path))


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_text_part_of_a_model_with_a_vision_tower_loads(model_type, tied, tmp_path):
    text = tiny_config(model_type, layer_types=["full_attention"] * 2, tie_word_embeddings=tied)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text.to_dict(),
        vision_config=vision | {"out_hidden_size": 64},
        tie_word_embeddings=tied,
    )
    whole = quantize_model(transformers.AutoModelForImageTextToText.from_config(config).eval())
    whole.save_pretrained(tmp_path / "whole")
    model, report = load(tmp_path / "whole", output_loading_info=True)
    assert not report["missing_keys"]
    model.save_pretrained(tmp_path / "text")
    numbakern.decoder.set_enabled(False)  # it takes the text part, but not the whole
    try:
        assert torch.equal(outputs(model), outputs(whole))
        assert torch.equal(outputs(load(tmp_path / "text")), outputs(whole))
    finally:
        numbakern.decoder.set_enabled(True)


def test_a_saved_model_loads_with_another_head_but_not_without_its_layers(tmp_path):
    model = quantize_model(tiny_model("mixtral"))
    model.save_pretrained(tmp_path)
    assert torch.equal(outputs(AutoModel.from_pretrained(tmp_path)), outputs(model.model))
    classifier = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert torch.equal(outputs(classifier.model), outputs(model.model))
    with pytest.raises(ValueError, match=r"is missing layers\.2\."):
        AutoModel.from_pretrained(tmp_path, num_hidden_layers=3)


@pytest.mark.parametrize("model_type", ["llama", "bert"])
@pytest.mark.parametrize("is_saved_in_int8", [False, True])
def test_a_head_of_another_size_is_made_anew_only_if_asked(model_type, is_saved_in_int8, tmp_path):
    auto, options = AutoModelForSequenceClassification, {"quantization_config": Int8Config()}
    model = auto.from_config(tiny_config(model_type, num_labels=2)).eval()
    (quantize_model(model) if is_saved_in_int8 else model).save_pretrained(tmp_path)
    expected = outputs(auto.from_pretrained(tmp_path, **options).base_model)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        auto.from_pretrained(tmp_path, num_labels=5, **options)
    model = auto.from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True, **options)
    head = [*model.children()][-1]
    assert (head.weight.shape, head.weight.requires_grad) == ((5, 64), True)
    assert 0.01 < head.weight.std() < 0.03
    assert torch.equal(outputs(model.base_model), expected)


def test_a_state_dict_in_memory_loads():
    floats, ours = tiny_model("mixtral"), quantize_model(tiny_model("mixtral"))
    for model in (floats, ours):
        state = model.state_dict()
        options = {"config": model.config, "quantization_config": Int8Config()}
        again = type(model).from_pretrained(None, state_dict=state, **options)
        assert torch.equal(outputs(again), outputs(ours))
        state = {key: tensor for key, tensor in state.items() if "1.self_attn.q_proj" not in key}
        with pytest.raises(ValueError, match=r"is missing model\.layers\.1\.self_attn\.q_proj"):
            type(model).from_pretrained(None, state_dict=state, **options)


def test_unexpected_tensors_are_reported(tmp_path):
    quantize_model(tiny_model("llama")).save_pretrained(tmp_path)
    extra = {"stray.weight", "model.extra.layers.0.self_attn.q_proj.weight"}
    edit_tensors(tmp_path, {key: torch.ones(3) for key in extra})
    assert set(load(tmp_path, output_loading_info=True)[1]["unexpected_keys"]) == extra


@pytest.mark.parametrize("form", ["float", "int8", "gguf"])
def test_renamed_keys_load_through_key_mapping_and_are_refused_without(form, tmp_path):
    model = original("qwen3_moe") if form == "float" else pair(form, tmp_path, "qwen3_moe")[0]
    model.save_pretrained(folder := tmp_path / "saved")
    options = {"quantization_config": Int8Config()}
    expected, tensors = outputs(load(folder, **options)), load_file(folder / "model.safetensors")
    renamed = {key.replace("layers.", "blocks."): tensor.clone() for key, tensor in tensors.items()}
    edit_tensors(folder, dict.fromkeys(tensors) | renamed)
    options |= {"output_loading_info": True}
    again, report = load(folder, key_mapping={r"blocks\.": "layers."}, **options)
    assert torch.equal(outputs(again), expected)
    assert not any(report.values())
    with pytest.raises(ValueError, match=r"missing|has no place"):
        load(folder, **options)
