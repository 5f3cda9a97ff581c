"""Inside transformers, the decoder gives what the model's own modules give, or stands aside."""

import copy
import pickle
import weakref
from contextlib import contextmanager

import peft
import pytest
import torch
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as ATTENTION
from transformers.models.llama import modeling_llama

import numbakern
from numbakern import decoder
from numbakern.integrations.transformers import quantize_model
from numbakern.integrations.transformers.native import which_path
from numbakern.runtime.fingerprints import fingerprinter
from synthetic.gguf_files import converted, original, write
from synthetic.models import TOKENS, tiny_model
from tests.safetensors_files.publishers import publish
from tests.support import worst_error

WINDOWED = {"sliding_window": 5}
LISTED = WINDOWED | {
    "use_sliding_window": True,
    "layer_types": ["sliding_attention", "full_attention"],
}
GAINS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0}
SHORT = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 8}
LLAMA3 = SHORT | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    "mistral": WINDOWED,
    "mixtral": WINDOWED,
    "qwen2": LISTED,
    "qwen2_moe": LISTED | {"mlp_only_layers": [0]},
    "qwen3": LISTED
    | {"rope_parameters": SHORT | {"rope_type": "yarn"}, "max_position_embeddings": 32},
    "qwen3_moe": WINDOWED | {"use_sliding_window": True, "norm_topk_prob": True},
    "granite": GAINS | {"attention_multiplier": 0.3},
    "granitemoe": GAINS | {"attention_multiplier": 0.3, "tie_word_embeddings": True},
    "olmoe": {},
    "gpt_oss": WINDOWED,
}
MASK = torch.arange(12) >= torch.tensor([[4], [0]])
pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@contextmanager
def turned_off():
    decoder.set_enabled(False)
    try:
        yield
    finally:
        decoder.set_enabled(True)


def both_ways(function):
    with turned_off():
        expected = function()
    return function(), expected


def assert_close(result, expected):
    assert worst_error(result, expected.double()) < 1e-4


def quantised(family="mistral", dtype=torch.float32, **changes):
    model = tiny_model(family, dtype, num_key_value_heads=2, **FAMILIES.get(family, {}) | changes)
    for name, param in model.named_parameters():
        if "norm" in name or name.endswith("sinks"):
            param.data.uniform_(0.5, 1.5)
    return quantize_model(model)


def generated(model, ids=TOKENS, **options):
    options = {"attention_mask": MASK, "max_new_tokens": 9, "do_sample": False} | options
    output = model.generate(
        ids, output_logits=True, return_dict_in_generate=True, eos_token_id=None, **options
    )
    return output.sequences, torch.stack(output.logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_across_its_windows_and_rotary_thresholds(family, native_calls):
    model = quantised(family)
    assert which_path(model) == "the native decoder"
    ours, theirs = both_ways(lambda: model(TOKENS))
    assert (type(ours), ours.keys()) == (type(theirs), theirs.keys())
    assert_close(ours.logits, theirs.logits)
    for own, other in zip(ours[1].layers, theirs[1].layers, strict=True):
        assert_close(torch.cat([own.keys, own.values]), torch.cat([other.keys, other.values]))
    ours, theirs = both_ways(lambda: generated(model))
    assert torch.equal(ours[0], theirs[0])
    assert_close(ours[1], theirs[1])
    assert len(native_calls) == 10


def test_a_bfloat16_model_is_closer_to_float32_than_its_own_modules(native_calls):
    model = quantised("llama", torch.bfloat16)
    exact = torch.nn.Module.float(copy.deepcopy(model))(TOKENS).logits.double()
    ours, theirs = both_ways(lambda: model(TOKENS))
    assert ours.logits.dtype is ours[1].layers[0].keys.dtype is torch.bfloat16
    assert worst_error(ours.logits, exact) < worst_error(theirs.logits, exact) < 0.05
    assert len(native_calls) == 2


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("way", ["beams", "assisted", "lookup", "no cache", "static"])
def test_other_ways_of_generating(family, way, native_calls):
    model, one = quantised(family), {"ids": TOKENS[:1], "attention_mask": None}
    options = {
        "beams": {"num_beams": 3},
        "assisted": one | {"assistant_model": quantised(family, rms_norm_eps=0.1)},
        "lookup": one | {"prompt_lookup_num_tokens": 3, "ids": TOKENS[:1, :4].repeat(1, 3)},
        "no cache": {"use_cache": False},
        "static": {"cache_implementation": "static"},
    }[way]
    ours, theirs = both_ways(lambda: generated(model, **options))
    assert torch.equal(ours[0], theirs[0])
    assert bool(native_calls) == (way != "static")


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_cache_that_is_kept_cropped_copied_and_shared_with_the_other_path(family, monkeypatch):
    monkeypatch.setattr(decoder.states.keys, "SPARE_TOKENS", 0)
    model, ids = quantised(family), torch.randint(160, (2, 40))
    with turned_off():
        expected = model(ids).logits

    def feed(cache, stop):
        start = cache.get_seq_length()
        for at in range(start, stop):
            assert_close(model(ids[:, [at]], past_key_values=cache).logits, expected[:, [at]])

    feed(cache := model(ids[:, :3])[1], 4)
    old_keys = cache.layers[0].keys
    before, twin, fork = old_keys.clone(), copy.deepcopy(cache), copy.copy(cache)
    fork.layers = [copy.copy(layer) for layer in cache.layers]
    model(ids[:, 20:22], past_key_values=fork)
    cache.crop(-2)
    model(ids[:, 30:32], past_key_values=cache)
    assert torch.equal(old_keys, before)
    feed(twin, 20)
    with turned_off():
        feed(twin, 22)
    feed(pickle.loads(pickle.dumps(twin)), 40)
    feed(DynamicCache(), 15)


def double_output(module):
    module.register_forward_hook(lambda _, __, out: 2 * out)


def see_all(**_):
    return torch.ones(2, 1, 12, 12, dtype=torch.bool)


def own_value(_, query, *__, **___):
    return query.transpose(1, 2), None


def negated(embedding, ids):
    return -embedding.weight[ids]


EDITS = {
    "hook": (lambda m, _: double_output(m.model.layers[1].mlp), "has a hook"),
    "forward": (lambda m, _: setattr(m.model.norm, "forward", torch.tanh), "forward of its own"),
    "module": (lambda m, _: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.Tanh()), "is a Tanh"),
    "class": (
        lambda _, p: p.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda _, x: x),
        "does not know",
    ),
    "function": (
        lambda _, p: p.setattr(modeling_llama, "rotate_half", torch.nn.functional.relu),
        "rotate_half has been replaced",
    ),
    "mask": (lambda _, p: p.setattr(modeling_llama, "create_causal_mask", see_all), "replaced"),
    "attention": (lambda _, p: p.setitem(ATTENTION._global_mapping, "sdpa", own_value), "replaced"),
    "embedding": (lambda _, p: p.setattr(torch.nn.Embedding, "forward", negated), "does not know"),
    "setting": (lambda m, _: setattr(m.config, "is_causal", False), "setting is_causal"),
    "adapter": (lambda m, _: peft.inject_adapter_in_model(LORA, m).eval(), None),
    "number": (
        lambda m, _: setattr(m.model.layers[1].self_attn, "scaling", 2.0),
        "other scaling",
    ),
    "values": (lambda m, _: m.lm_head.scales[:80].neg_(), None),
    "data": (lambda m, _: setattr(m.model.norm.weight, "data", torch.randn(64)), None),
    "layers": (lambda m, _: setattr(m.config, "num_hidden_layers", 1), "the child 1"),
}
LORA = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_after_the_first_call_takes_effect(edit, monkeypatch, native_calls):
    model, (change, reason) = quantised("llama"), EDITS[edit]
    before = model(TOKENS).logits
    change(model, monkeypatch)
    ours, theirs = both_ways(lambda: model(TOKENS).logits)
    assert worst_error(theirs, before.double()) > 1e-3
    assert_close(ours, theirs)
    assert (reason or "the native decoder") in which_path(model)
    assert len(native_calls) == (1 if reason else 2)


@pytest.mark.parametrize(
    "arguments",
    [
        {"output_hidden_states": True},
        {"labels": TOKENS},
        {"attention_mask": torch.ones(2, 1, 12, 12, dtype=torch.bool)},
        {"position_ids": torch.arange(12)[None] % 6, "use_cache": False},
        {"logits_to_keep": torch.tensor([1, 5])},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_a_call_that_it_cannot_honour_goes_the_other_way(arguments, native_calls):
    model = quantised("llama")
    ours, theirs = both_ways(lambda: model(TOKENS, **arguments))
    assert (ours.keys(), native_calls) == (theirs.keys(), [])
    assert torch.equal(ours.logits, theirs.logits)


def test_gradients_and_what_it_does_not_know(native_calls):
    with torch.enable_grad():
        assert quantised()(TOKENS).logits.requires_grad
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    for model, reason in (
        (quantised("llama", rope_parameters=dynamic), "rotary positions of the type dynamic"),
        (quantised("olmoe", clip_qkv=0.1), "clip_qkv is set"),
        (quantised("llama", unheard_of=1), "the setting unheard_of"),
        (quantised("gemma"), "the family gemma"),
    ):
        model(TOKENS)
        assert reason in which_path(model)
    assert native_calls == []


def test_copies_and_pickles_use_their_own_weights(native_calls):
    model = quantised("llama")
    expected = model(TOKENS).logits
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.lm_head.scales.zero_()
    assert all(torch.equal(other(TOKENS).logits, expected) for other in copies)
    assert len(native_calls) == 3
    with pytest.raises(IndexError, match="ids holds 160"):
        model(torch.tensor([[5, 160]]))


def test_the_model_is_still_an_ordinary_object(native_calls):
    model = quantised("llama")
    model(TOKENS, output_hidden_states=True)  # which leaves hooks of transformers' own behind
    model(TOKENS)
    shallow = copy.copy(model)
    shallow._modules = shallow._modules | {"lm_head": torch.nn.Linear(64, 7)}
    assert (shallow(TOKENS).logits.shape[-1], model(TOKENS).logits.shape[-1]) == (7, 160)
    assert (len(native_calls), model.forward.__self__) == (2, model)
    alive = weakref.ref(model)
    del model
    assert alive() is None


@pytest.mark.parametrize("rows", [100, 5000])
def test_a_head_that_is_resized_in_place(rows):
    model = quantize_model(tiny_model("llama"), modules_to_not_convert=["lm_head"])
    model(TOKENS)
    model.lm_head.weight.data = torch.randn(rows, 64)
    assert_close(*both_ways(lambda: model(TOKENS).logits))


def test_edits_that_replace_no_parameter():
    model = quantised("llama").requires_grad_(False)

    def with_other_keys():
        cache = model(TOKENS)[1]
        cache.layers[0].keys.data = -cache.layers[0].keys
        return model(TOKENS[:, :1], past_key_values=cache).logits

    assert_close(*both_ways(with_other_keys))
    weight = model.model.norm.weight
    del model.model.norm.weight
    with torch.enable_grad():
        model.model.norm.weight = weight * torch.ones(64, requires_grad=True)
        assert model(TOKENS).logits.requires_grad


def test_a_compiled_call_that_raised_does_not_spoil_the_next():
    fingerprinter.cache_clear()  # so that the decoder has yet to set itself up
    torch.compiler.reset()
    compiled = torch.compile(model := quantised("llama"), backend="eager")
    compiled(TOKENS)
    with pytest.raises(ValueError, match="exactly one"):
        compiled(input_ids=TOKENS, inputs_embeds=torch.ones(2, 12, 64))
    for ids in (TOKENS, TOKENS[:, :5]):
        assert_close(compiled(ids).logits, model(ids).logits)
    torch.compiler.reset()


@pytest.mark.parametrize("bias", ["attn_v", "attn_k"])
def test_a_bias_beyond_float16_gives_the_right_logits(bias, tmp_path, native_calls):
    contents = converted(original("qwen2"))
    contents.tensors[f"blk.0.{bias}.bias"][3] = 70_000
    model, _ = numbakern.load(write(tmp_path / "a.gguf", contents))
    with turned_off():
        expected, theirs = model(TOKENS).logits.double(), model(TOKENS[:, :-1]).past_key_values
    ours = model(TOKENS[:, :-1]).past_key_values
    assert [layer.keys.dtype for layer in ours.layers] == [torch.float32, torch.float16]
    for cache in (ours, theirs):
        logits = model(TOKENS[:, -1:], past_key_values=cache).logits
        assert worst_error(logits, expected[:, -1:]) < 2 * torch.finfo(torch.float16).eps
    assert len(native_calls) == 3


@pytest.mark.parametrize("scheme", ["fp8", "W4A16_32", "int8_32 packed"])
def test_only_a_gguf_model_has_a_cache_narrower_than_itself(scheme, tmp_path, native_calls):
    publish(tiny_model("llama", intermediate_size=64), scheme, tmp_path)
    model, _ = numbakern.load(tmp_path, dtype=torch.float32)
    assert model(TOKENS).past_key_values.layers[0].keys.dtype is torch.float32
    assert native_calls == [1]
