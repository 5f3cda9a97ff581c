"""What `numbakern.load` gives is an ordinary model, which saves and opens again."""

import copy
import json
import pickle

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

import numbakern
from numbakern import QuantizedWeight
from numbakern.integrations.transformers import Int8Config, quantize_model
from numbakern.integrations.transformers.assembly import assemble, empty_model
from synthetic.gguf_files import FAMILIES, reference_model, tiny_gguf
from synthetic.models import tiny_model
from tests.safetensors_files.publishers import publish
from tests.support import run_python, worst_error

TOKENS = torch.arange(10, 250, 20)[None]
BOUND = 1e-3  # a dozen products in a row, each on activations of 16 bits


def logits(model):
    with torch.inference_mode():
        return model(TOKENS).logits


def exactly(path):
    return numbakern.load(path, activation_dtype=torch.int16)[0], reference_model(path)


def follow_routes(model, leader):
    """`leader` must run first. A near tie could otherwise send a token to another expert."""
    routes = {}
    for name, module in leader.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, a, n=name: routes.update({n: a[1:]}))
            follower = model.get_submodule(name)
            follower.register_forward_pre_hook(lambda _, a, n=name: (a[0], *routes[n]))


def stored(model):
    """Every byte of its state, and each format's name."""
    found = {}
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, QuantizedWeight):
            found |= {(name, tensor.stored.format.name, k): v for k, v in tensor.parts().items()}
        else:
            found[name] = tensor
    return {
        key: (t.dtype, t.contiguous().view(torch.uint8).numpy().tobytes())
        for key, t in found.items()
    }


def map_of(weight):
    """The line of /proc/self/maps that holds its codes."""
    with open("/proc/self/maps") as lines:
        for line in lines:
            start, stop = (int(end, 16) for end in line.split()[0].split("-"))
            if start <= weight.codes0.data_ptr() < stop:
                return line
    return ""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    file = tmp_path_factory.mktemp("models") / "a.gguf"
    return tiny_gguf(file, "granitemoe", "Q8_0", tie_word_embeddings=True)


@pytest.fixture
def model(path):
    return numbakern.load(path, activation_dtype=torch.int16)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_computes_what_its_file_holds(family, tmp_path):
    model, reference = exactly(tiny_gguf(tmp_path / "a.gguf", family, "Q8_0"))
    assert model.num_parameters() == reference.num_parameters()
    follow_routes(model, reference)
    expected = logits(reference)
    assert worst_error(logits(model), expected) < BOUND


def test_other_types_are_converted_and_floats_are_not(tmp_path):
    def types(name):
        return "BF16" if "embd" in name else "TQ2_0" if "down" in name else "Q8_0"

    with pytest.warns(UserWarning, match=r"TQ2_0 .* converted to Q8_0, which takes [\d.]+ MB"):
        model, reference = exactly(tiny_gguf(tmp_path / "a.gguf", "mixtral", types, wide=True))
    assert model.model.embed_tokens.weight.stored.format.name == "BF16"
    assert "a.gguf" in map_of(model.model.embed_tokens.weight)
    ours, theirs = (each.model.layers[0].mlp.experts for each in (model, reference))
    assert ours.int8.w2.stored.format.name == "Q8_0"
    assert worst_error(ours.int8.w2.dequantize(), theirs.down_proj) < 2**-11  # the fp16 scale's


def test_modules_are_ordinary_and_nothing_is_expanded(model, monkeypatch):
    monkeypatch.setattr(QuantizedWeight, "dequantize", lambda _: pytest.fail("it was expanded"))
    assert (type(model.lm_head), type(model.model.embed_tokens)) == (nn.Linear, nn.Embedding)
    assert "a.gguf" in map_of(model.lm_head.weight)
    expected = logits(model)
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.lm_head.weight is twin.model.embed_tokens.weight
        assert torch.equal(logits(twin), expected)
    assert model.generate(TOKENS, max_new_tokens=2)[0, -2] == expected[0, -1].argmax()
    assert logits(model.to(torch.bfloat16)).dtype is torch.bfloat16
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_no_plain_tensor_lies_in_the_read_only_map(model, tmp_path):
    model.save_pretrained(tmp_path)
    for each in (model, numbakern.load(tmp_path)[0]):
        each.share_memory().load_state_dict(each.state_dict())
        plain = [t for t in each.state_dict().values() if not isinstance(t, QuantizedWeight)]
        assert not any(tensor.zero_().any() for tensor in plain)


def test_it_compiles_to_one_graph(model):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert worst_error(compiled(TOKENS).logits, logits(model)) < BOUND


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "qwen3_5_moe_text"])
def test_dequantize_gives_the_reference(family, tmp_path):
    model, reference = exactly(
        tiny_gguf(tmp_path / "a.gguf", family, "Q8_0", tie_word_embeddings=True)
    )
    model = model.dequantize()
    assert stored(model) == stored(reference)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_lora_on_attention_gets_the_float_models_gradients(path):
    grads = []
    for model in exactly(path):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(model, config)
        adapted(TOKENS, labels=TOKENS).loss.backward()
        grads.append(torch.cat([p.grad.flatten() for p in adapted.parameters() if p.requires_grad]))
    assert worst_error(*grads) < BOUND


def test_an_adapter_on_the_head_saves_and_loads(path, model, tmp_path):
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(tmp_path)
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(exactly(path)[0], tmp_path)), logits(adapted)
    )


@pytest.mark.parametrize(
    ("family", "tied"), [("granitemoe", True), ("gpt_oss", False), ("qwen3_5_moe_text", False)]
)
def test_saving_keeps_every_bit_and_reopens_mapped(family, tied, tmp_path):
    def types(name):
        return "MXFP4" if "down" in name else "Q8_0"

    model = exactly(tiny_gguf(tmp_path / "a.gguf", family, types, tie_word_embeddings=tied))[0]
    model.save_pretrained(out := tmp_path / "out", max_shard_size="100KB" if tied else "1GB")
    saved = json.loads((out / "config.json").read_text())["quantization_config"]
    assert (saved["format_version"], saved["activation_dtype"]) == (2, "int16")
    other, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    for twin in (numbakern.load(out)[0], other):
        assert stored(twin) == stored(model)
        assert " r--s " in map_of(twin.lm_head.weight)
        assert (twin.lm_head.weight is twin.model.embed_tokens.weight) == tied
        assert twin.generation_config.eos_token_id == model.generation_config.eos_token_id
        twin.save_pretrained(out)  # over the files that it reads
        assert torch.equal(logits(twin), logits(model))
    assert stored(AutoModel.from_pretrained(out)) == stored(model.model)


@pytest.mark.parametrize(
    ("family", "scheme", "sizes"),
    [
        ("gpt_oss", "mxfp4", {"intermediate_size": 96}),
        ("mixtral", "fp8", {"num_local_experts": 12}),  # which lie apart
        ("mixtral", "int8", {}),
    ],
)
def test_others_safetensors_load_and_save_too(family, scheme, sizes, tmp_path):
    publish(tiny_model(family, layers=1, **sizes), scheme, tmp_path)
    model = numbakern.load(tmp_path)[0]
    model.save_pretrained(out := tmp_path / "out")
    for each in (model, numbakern.load(out)[0], AutoModelForCausalLM.from_pretrained(out)):
        assert stored(each) == stored(model)
        experts = each.model.layers[0].mlp.experts.int8
        assert experts.activation_dtype is (torch.int8 if scheme == "int8" else None)


def test_a_saved_model_never_opens_with_random_weights(model, tmp_path):
    model.save_pretrained(tmp_path)
    code = f"""
        import sys, pytest, transformers
        with pytest.raises(RuntimeError, match="mismatch"):
            transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
        print("numbakern" in sys.modules)
    """
    assert run_python(code) == "False\n"
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    for lost in (
        "0.self_attn.v_proj.weight.Q8_0.codes0",
        "0.self_attn.q_proj.weight.Q8_0.codes0",
        "0.self_attn.q_proj.weight.Q8_0.row_order",
        "1.block_sparse_moe.experts.int8.w3.Q8_0.codes0",
        "1.input_layernorm.weight",
    ):
        rest = {key: value for key, value in tensors.items() if key != f"model.layers.{lost}"}
        assert len(rest) < len(tensors)
        save_file(rest, tmp_path / "model.safetensors", {"format": "pt"})
        for opening in (numbakern.load, AutoModelForCausalLM.from_pretrained):
            with pytest.raises(ValueError, match=".".join(lost.split(".")[:3])):
                opening(tmp_path)


@pytest.mark.parametrize("family", ["granitemoe", "gpt2"])
def test_version_1_stays_and_is_mapped_with_writable_codes(family, tmp_path):
    model = quantize_model(tiny_model(family), Int8Config(activation_dtype=torch.int16))
    model.save_pretrained(tmp_path)
    assert (
        json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format_version"]
        == 1
    )
    mapped = numbakern.load(tmp_path)[0]
    assert stored(mapped) == stored(model)
    assert " rw-p " in map_of(mapped.lm_head.weight)
    assert "model.safetensors" in map_of(mapped.lm_head.weight)
    tokens = TOKENS % model.config.vocab_size
    assert torch.equal(mapped(tokens).logits, model(tokens).logits)
    mapped.lm_head.codes.zero_()
    assert not mapped(tokens).logits.any()
    assert stored(numbakern.load(tmp_path)[0]) == stored(model)


def test_assembling_uses_every_tensor_and_fills_every_weight():
    model = tiny_model("llama")
    state, name = model.state_dict(), "model.norm.weight"
    for tensors, message in (
        ({k: v for k, v in state.items() if k != name}, f"missing {name}"),
        (state | {"extra": torch.ones(1)}, "has extra, for which"),
        (state | {name: torch.ones(1)}, rf"{name} is \[1\]"),
        (state | {name: state[name].to(torch.int8)}, "with no scales"),
    ):
        with pytest.raises(ValueError, match=message):
            assemble(empty_model(model.config, torch.float32), tensors)
