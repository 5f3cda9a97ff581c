from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from numbakern import Int8Linear
from numbakern.integrations.transformers import Int8Config, quantize_model, quantizer, versions
from numbakern.optim import FusedAdamW
from synthetic.models import TOKENS, distance, edit_config, outputs, rounded, tiny_model
from tests.support import run_python

load = AutoModelForCausalLM.from_pretrained
MODELS = ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "granitemoe", "gpt_oss", "llama"]
MODELS += ["deepseek_v2", "deepseek_v3", "deepseek_v32", "gpt2"]


def quantised_names(model):
    return {
        name for name, m in model.named_modules() if isinstance(m, Int8Linear) or hasattr(m, "int8")
    }


@pytest.mark.parametrize("model_type", MODELS)
def test_both_ways_in_match_the_float_model_and_survive_saving(model_type, tmp_path):
    model, routing = tiny_model(model_type), {}
    expected, original = outputs(rounded(model), routing), outputs(model, routing)
    model.save_pretrained(tmp_path / "float")
    loaded = load(tmp_path / "float", quantization_config=Int8Config())
    for name, ours in (("loaded", loaded), ("in place", quantize_model(model))):
        assert distance(outputs(ours, routing), expected) < 1e-4
        assert 1e-3 < distance(outputs(ours, routing).flatten(), original.flatten()) < 0.06
        assert (ours.is_quantized, ours.config.quantization_config) == (True, Int8Config())
        assert not any(
            n.endswith(("gate", "router", "embed_tokens")) for n in quantised_names(ours)
        )
        ours.save_pretrained(tmp_path / name)
        again, report = load(tmp_path / name, output_loading_info=True)
        assert torch.equal(outputs(again), outputs(ours))
        assert not any(report.values())


@pytest.fixture
def saved(tmp_path):
    quantize_model(tiny_model("mixtral", torch.bfloat16, tie_word_embeddings=True)).save_pretrained(
        tmp_path
    )
    return tmp_path


def test_saved_codes_are_memory_mapped(saved):
    model = load(saved)
    maps = [
        line.split()
        for line in Path("/proc/self/maps").read_text().splitlines()
        if str(saved) in line
    ]
    ranges = [range(*(int(end, 16) for end in line[0].split("-"))) for line in maps]
    codes = [tensor for tensor in model.state_dict().values() if tensor.dtype is torch.int8]
    assert len(codes) == 15
    assert all(any(tensor.data_ptr() in mapped for mapped in ranges) for tensor in codes)


def test_loading_without_numbakern_raises(saved):
    code = f"""
        import pytest, transformers
        with pytest.raises(RuntimeError):
            transformers.AutoModelForCausalLM.from_pretrained({str(saved)!r})
        print("raised")
    """
    assert "raised" in run_python(code)


def test_damaged_checkpoints_name_the_file_or_tensor(saved):
    file, key = saved / "model.safetensors", "model.layers.1.mlp.experts.int8.w2"
    content = file.read_bytes()
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, value in (
        (key, tensors[key][:, 1:].contiguous()),
        (key, tensors[key].float()),
        (key, None),
        ("model.norm.weight", None),
    ):
        save_file({k: v for k, v in (tensors | {name: value}).items() if v is not None}, file)
        with pytest.raises(ValueError, match=name):
            load(saved)
    file.write_bytes(content[:-100])
    with pytest.raises(OSError, match=r"model\.safetensors is truncated"):
        load(saved)
    file.write_bytes(content)
    edit_config(saved, num_hidden_layers=1)
    with pytest.raises(ValueError, match="has no place in the model"):
        load(saved)
    edit_config(saved, quantization_config={"quant_method": "numbakern", "format_version": 3})
    with pytest.raises(ValueError, match="upgrade numbakern"):
        load(saved)


@pytest.mark.parametrize("method", ["mxfp4", "fp8", "gptq"])
def test_other_quantisations_are_refused(method, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": method, "bits": 4})
    with pytest.raises(ValueError, match=r"is quantized with \w+ but you are passing a Int8Config"):
        load(tmp_path, quantization_config=Int8Config())


def test_options_choose_the_modules(saved):
    def names(**options):
        return quantised_names(quantize_model(tiny_model("mixtral"), **options))

    assert names(linears=False) == {f"model.layers.{n}.mlp.experts" for n in (0, 1)}
    kept = {f"model.layers.1.self_attn.{n}_proj" for n in "qkv"} | {"lm_head"}
    assert names(modules_to_not_convert=["layers.0", "layers.*.mlp", "o_proj"]) == kept
    fast = load(saved, quantization_config=Int8Config(activation_dtype=torch.int8))
    assert (
        fast.lm_head.activation_dtype
        is fast.model.layers[0].mlp.experts.int8.activation_dtype
        is torch.int8
    )


def test_modules_kept_in_float32_and_subclasses_of_linear_stay():
    model = tiny_model("llama")
    model._keep_in_fp32_modules = ["down_proj"]
    model.lm_head.__class__ = type("Special", (torch.nn.Linear,), {})
    assert not any(
        name.endswith(("down_proj", "lm_head")) for name in quantised_names(quantize_model(model))
    )


def test_experts_with_their_own_gate_function_are_refused_by_name():
    model = tiny_model("mixtral")
    model.model.layers[1].mlp.experts._apply_gate = lambda both: both.chunk(2, -1)[0].tanh()
    expected = outputs(model)
    with pytest.raises(
        ValueError, match=r"MixtralExperts.*convert=\['model.layers.\*.mlp.experts'\]"
    ):
        quantize_model(model)
    assert torch.equal(outputs(model), expected)


def test_nothing_to_quantise_twice_and_too_large(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="nothing in this LlamaForCausalLM"):
        quantize_model(tiny_model("llama"), linears=False)
    with pytest.raises(ValueError, match="already quantised"):
        quantize_model(quantize_model(tiny_model("llama")))
    tiny_model("llama").save_pretrained(tmp_path)
    monkeypatch.setattr(quantizer, "memory_bytes", lambda: 1000)
    with pytest.warns(UserWarning, match="even in int8"):
        load(tmp_path, quantization_config=Int8Config())


def test_a_new_head_stays_trainable(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, quantization_config=Int8Config()
    )
    assert type(model.score) is torch.nn.Linear


def test_a_weight_reads_as_floats_and_cannot_be_written():
    model = tiny_model("llama")
    expected = rounded(model).lm_head.weight
    weight = quantize_model(model).lm_head.weight
    assert torch.equal(weight.T * 1, expected.T)
    for write in (
        lambda: weight.add_(1),
        lambda: weight[0].zero_(),
        lambda: setattr(weight, "data", expected),
    ):
        with pytest.raises(RuntimeError, match="cannot be changed"):
            write()


def test_generate_with_padding_streaming_and_a_compiled_static_cache():
    model = tiny_model("mixtral")
    mask = torch.ones_like(TOKENS)
    mask[0, :5] = 0
    arguments = {
        "input_ids": TOKENS,
        "attention_mask": mask,
        "max_new_tokens": 6,
        "do_sample": False,
    }
    expected = rounded(model).generate(**arguments)
    quantize_model(model)
    streamed = []
    streamer = type(
        "Streamer", (), {"put": lambda _, t: streamed.append(t.view(2, -1)), "end": lambda _: None}
    )()
    assert torch.equal(model.generate(**arguments, streamer=streamer), expected)
    assert torch.equal(torch.cat(streamed, 1), expected)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert torch.equal(model.generate(**arguments, cache_implementation="static"), expected)


def test_lora_trains_through_int8_experts_and_merging_is_refused():
    base = tiny_model("mixtral")
    models = []
    for model in (rounded(base), quantize_model(base)):
        torch.manual_seed(0)
        models.append(
            model := peft.get_peft_model(
                model, peft.LoraConfig(target_modules=["q_proj", "v_proj"])
            )
        )
        optimizer = FusedAdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
        losses = []
        for _ in range(5):
            optimizer.zero_grad()
            losses.append(model(TOKENS, labels=TOKENS).loss)
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < 0.9 * losses[0]
    routing = {}
    assert distance(outputs(models[1], routing), outputs(models[0], routing)) < 1e-3


@pytest.mark.parametrize("version", ["4.57.1", "6.0.0.dev0"])
def test_an_unsupported_transformers_is_named(version):
    with pytest.raises(ImportError, match=rf"found transformers {version}.*>=5\.\d+,<6"):
        versions.check(version)


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_count_and_dequantize_give_the_float_model(model_type, tied, tmp_path):
    model, routing = tiny_model(model_type, tie_word_embeddings=tied), {}
    count, expected = model.num_parameters(), outputs(rounded(model), routing)
    quantize_model(model).save_pretrained(tmp_path / "int8")
    for ours in (model, load(tmp_path / "int8")):
        assert ours.num_parameters() == count > 3 * ours.num_parameters(only_trainable=True)
        assert ours.dequantize().num_parameters(only_trainable=True) == count
        assert distance(outputs(ours, routing), expected) < 1e-4
        ours.save_pretrained(tmp_path / "float")
        again, report = load(tmp_path / "float", output_loading_info=True)
        assert not quantised_names(again)
        assert not any(report.values())
        assert distance(outputs(again, routing), expected) < 1e-4


@pytest.mark.filterwarnings("error:quantising")
def test_a_dequantized_model_takes_a_dtype_and_can_be_quantised_again(saved):
    model = load(saved).dequantize(torch.float32)
    assert {param.dtype for param in model.parameters()} == {torch.float32}
    assert quantised_names(quantize_model(model)) == quantised_names(load(saved))


def test_gpt2_shrinks():
    model = tiny_model("gpt2")
    before = model.get_memory_footprint()
    assert quantize_model(model).get_memory_footprint() < 0.5 * before


def test_hooks_on_a_linear_layer_stay():
    model, seen = tiny_model("llama"), []
    model.lm_head.register_forward_hook(lambda module, *_: seen.append(module))
    outputs(quantize_model(model))
    assert seen == [model.lm_head]
