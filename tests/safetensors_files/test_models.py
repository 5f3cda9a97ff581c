"""Whole models against the float ones that hold their publishers' decoded weights."""

import pytest
import torch

import numbakern
from numbakern import QuantizedWeight
from numbakern.models.checkpoint import Folder
from numbakern.models.tensors import Stacks
from synthetic.models import distance, outputs, tiny_model
from tests.safetensors_files.publishers import publish

EVEN = {"intermediate_size": 96}
RAGGED = {"hidden_size": 160, "moe_intermediate_size": 136}  # a whole FP8 block, and part of one
MANY = {"num_experts": 12}  # sorted by name, they lie at no regular stride
CASES = [
    ("gpt_oss", "mxfp4", EVEN),
    ("qwen3_moe", "fp8", RAGGED | {"num_local_experts": 12}),
    ("deepseek_v3", "fp8", RAGGED),
    ("llama", "W4A16_32", EVEN | {"tie_word_embeddings": True}),
    ("mixtral", "W4A16_32", EVEN),
    ("llama", "int8", {}),
    ("qwen2_moe", "int8", MANY),
    ("llama", "int8 packed", {"tie_word_embeddings": True}),
    ("mixtral", "int8 packed", {}),
    ("mixtral", "int8_32 packed", EVEN),
    ("mixtral", "FP8_row for a tensor", {}),
]


@pytest.mark.parametrize(("family", "scheme", "sizes"), CASES)
def test_a_model_computes_what_its_decoded_weights_do(tmp_path, family, scheme, sizes):
    floats, routing = publish(tiny_model(family, **sizes), scheme, tmp_path), {}
    model, _ = numbakern.load(tmp_path, dtype=torch.float32, activation_dtype=torch.int16)
    expected = outputs(floats, routing)
    # 16-bit activations err by about 2**-15 in each product, and a wrong weight by far more.
    assert distance(outputs(model, routing), expected) < 5e-4


def test_w8a8_asks_for_eight_bit_activations(tmp_path):
    publish(tiny_model("mixtral", layers=1), "int8", tmp_path)
    [layer] = numbakern.load(tmp_path)[0].model.layers
    assert layer.self_attn.q_proj.weight.activation_dtype is torch.int8
    assert layer.mlp.experts.int8.activation_dtype is torch.int8


@pytest.mark.parametrize("scheme", ["int8 packed", "int8_32 packed"])
def test_a_packed_w8a16_folder_loads_and_saves_every_bit(tmp_path, scheme):
    floats = publish(tiny_model("mixtral", layers=1, **EVEN), scheme, tmp_path / "packed")
    model, _ = numbakern.load(tmp_path / "packed")
    model.save_pretrained(tmp_path / "saved")
    saved, _ = numbakern.load(tmp_path / "saved")
    weight, expected = (m.model.layers[0].self_attn.q_proj.weight for m in (saved, floats))
    assert (weight.stored.format.name, weight.activation_dtype) == (scheme.split()[0], None)
    assert torch.equal(weight.dequantize(), expected)
    assert torch.equal(outputs(saved), outputs(model))


@pytest.mark.parametrize(("experts", "parts"), [(8, 1), (12, 12)])
def test_matrices_stay_in_the_file_and_the_rest_is_copied(tmp_path, experts, parts):
    publish(tiny_model("mixtral", layers=1, num_local_experts=experts), "fp8", tmp_path)
    size, (model, _) = (tmp_path / "model.safetensors").stat().st_size, numbakern.load(tmp_path)
    assert len(model.model.layers[0].mlp.experts.int8.w1.stored.codes) == parts
    for name, weight in model.named_parameters():
        if "norm" in name or name.endswith("gate.weight"):
            assert weight.untyped_storage().nbytes() == weight.nbytes
        else:
            assert isinstance(weight, QuantizedWeight)
            assert {part.untyped_storage().nbytes() for part in weight.stored.codes} == {size}


@pytest.mark.parametrize(
    ("family", "mlp"), [("gpt_oss", "mlp"), ("granitemoe", "block_sparse_moe")]
)
def test_fused_float_experts_are_split(tmp_path, family, mlp):
    model, name, is_odd = (
        tiny_model(family, layers=1),
        f"model.layers.0.{mlp}.experts",
        mlp == "mlp",
    )
    model.save_pretrained(tmp_path)
    stacks = Stacks(8, 48, 64, is_odd, True, is_odd, is_odd)
    experts, module = Folder(tmp_path).tensors().experts(name, stacks), model.get_submodule(name)
    if is_odd:
        both, down = module.gate_up_proj.mT, module.down_proj.mT
        gate, up = both[:, ::2], both[:, 1::2]
    else:
        (gate, up), down = module.gate_up_proj.chunk(2, 1), module.down_proj
    for weight, expected in zip(experts[:3], (gate, down, up), strict=True):
        assert torch.equal(weight.dequantize(), expected)
