import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers.core_model_loading import Transpose, WeightConverter

import numbakern
from numbakern.integrations.transformers import Int8Config, reading
from numbakern.models.safetensors.schemes import recognises
from synthetic.models import edit_config, edit_tensors, tiny_model
from tests.safetensors_files.publishers import publish

Q = "model.layers.0.self_attn.q_proj"


def read(folder):
    return numbakern.load(folder)[0]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    model = tiny_model("llama", layers=1, intermediate_size=64, tie_word_embeddings=True)
    publish(model, "W4A16_32", folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def test_only_other_libraries_quantisation_is_recognised():
    assert recognises({"quantization_config": {"quant_method": "gptq"}})
    assert recognises({"text_config": {"quantization_config": {"quant_method": "fp8"}}})
    assert not recognises({"quantization_config": Int8Config().to_dict()})
    assert not recognises({"quantization_config": None})


@pytest.mark.parametrize(
    ("changes", "of_weights", "message"),
    [
        ({"quant_method": "gptq"}, {}, "GPTQ"),
        ({"quant_method": "awq"}, {}, "AWQ"),
        ({"quant_method": "bitsandbytes"}, {}, "bitsandbytes"),
        ({"quant_method": None}, {}, "no quant_method"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, {}, "weight_block_size"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparsity"),
        ({"transform_config": {"config_groups": {}}}, {}, "transforms"),
        ({"kv_cache_scheme": {"num_bits": 8}}, {}, "key-value cache"),
        ({}, {"symmetric": False}, "asymmetric"),
        ({}, {"actorder": "group"}, "activation reordering"),
        ({}, {"group_size": 16}, "group_size = 16"),
        ({}, {"type": "float"}, "float weights of 4 bits"),
        ({}, {"num_bits": 16}, "int weights of 16 bits"),
        ({}, {"num_bits": 8, "type": "float", "strategy": "channel"}, "pack-quantized"),
        ({}, {"num_bits": 8, "symmetric": False}, "asymmetric"),
    ],
)
def test_a_setting_is_refused_by_name(folder, changes, of_weights, message):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    settings["config_groups"]["group_0"]["weights"] |= of_weights
    edit_config(folder, quantization_config=settings | changes)
    with pytest.raises(ValueError, match=f"config.json: .*{message}.*GGUF release"):
        read(folder)


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_local_experts", "hidden_size"])
def test_an_absurd_count_is_refused(folder, key):
    edit_config(folder, **{key: 10**12})
    with pytest.raises(ValueError, match=f"{key} is {10**12}"):
        read(folder)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{Q}.weight_g_idx", torch.arange(64), "activation reordering"),
        (f"{Q}.weight_zero_point", torch.ones(8, 2), "asymmetric"),
        (f"{Q}.weight_scale", None, "weight_scale is missing"),
        (f"{Q}.weight_scale", torch.ones(64, 4), "none of the formats"),
        (f"{Q}.weight_packed", torch.ones(64, 16, dtype=torch.int32), r"must have \[64, 8\]"),
        (f"{Q}.weight_shape", torch.tensor([64, 60]), "weight_shape is"),
        (f"{Q}.bias", torch.ones(64), "q_proj.bias has no place"),
        ("model.layers.1.input_layernorm.weight", torch.ones(64), "has no place"),
        ("model.norm.weight", None, "norm.weight is missing"),
        ("model.norm.weight", torch.ones(63), "has shape"),
        ("model.embed_tokens.weight", torch.ones(160, 64, dtype=torch.int8), "must be a float"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(folder, key, tensor, message):
    edit_tensors(folder, {key: tensor})
    with pytest.raises(ValueError, match=message):
        read(folder)


def test_input_scales_and_draft_layers_are_skipped(original, folder):
    edit_config(folder, num_nextn_predict_layers=1)
    keys = [f"{Q}.input_scale", "model.layers.1.enorm.weight", "mtp.fc.weight"]
    edit_tensors(folder, {key: torch.ones(1) for key in keys})
    assert read(folder).state_dict().keys() == read(original).state_dict().keys()


@pytest.mark.parametrize("shift", [0, 1])
def test_a_stored_head_is_tied_only_if_it_equals_the_embedding(folder, shift):
    embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"]
    edit_tensors(folder, {"lm_head.weight": embedding + shift})
    model = read(folder)
    is_tied = model.lm_head.weight is model.model.embed_tokens.weight
    assert model.config.tie_word_embeddings == is_tied == (not shift)


def test_a_tensor_that_transformers_would_rearrange_is_refused(folder, monkeypatch):
    transposing = WeightConverter("embed_tokens.weight", "embed_tokens.weight", [Transpose()])
    monkeypatch.setattr(reading, "get_model_conversion_mapping", lambda model: [transposing])
    with pytest.raises(ValueError, match=r"embed_tokens\.weight must be rearranged"):
        read(folder)
