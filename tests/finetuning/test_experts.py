"""LoRA on quantised experts is the float model's, and expands none of them."""

import copy
import pickle

import peft
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import numbakern
from numbakern.integrations.transformers import quantize_model
from numbakern.integrations.transformers.experts import is_installed
from synthetic.gguf_files import original, tiny_gguf
from synthetic.models import TOKENS
from tests.finetuning.pairs import FORMS, error, logits, losses, pair, trainable
from tests.finetuning.recipes import adapt

pytestmark = pytest.mark.filterwarnings("ignore")
BOTH = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ON_ALL = BOTH | {"target_modules": ["q_proj", "k_proj"], "init_lora_weights": False, "r": 3}
ASKING = [
    ("qwen3_moe", {"target_modules": "all-linear"}),
    ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj"], "use_rslora": True}),
    ("qwen2_moe", {"target_modules": r".*\.(q|down)_proj"}),
    ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
    ("granitemoe", ON_ALL),
    ("gpt_oss", ON_ALL),
    ("qwen3_5_moe_text", ON_ALL | {"target_modules": ["in_proj_qkv", "out_proj"], "lora_alpha": 1}),
]
CLOSE = 5e-4


def has_quantised_experts(model):
    return any(map(is_installed, model.modules()))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("family", "options"), ASKING)
def test_it_trains_like_the_float_model_and_their_files_are_alike(family, options, form, tmp_path):
    untied = {"tie_word_embeddings": False}
    ours, theirs = models = [adapt(m, **options) for m in pair(form, tmp_path, family, **untied)]
    assert has_quantised_experts(ours)
    assert trainable(ours) == trainable(theirs)
    assert any("experts" in name for name in trainable(ours))
    assert losses(ours) == pytest.approx(losses(theirs), abs=CLOSE / 5)
    expected = logits(theirs)
    for number, model in enumerate(models):
        model.save_pretrained(folder := tmp_path / str(number))
        other = pair(form, tmp_path, family, **untied)[1 - number]
        assert error(logits(peft.PeftModel.from_pretrained(other, folder)), expected) < CLOSE
    (base := pair(form, tmp_path, family, **untied)[0]).load_adapter(str(folder))
    assert error(logits(base), expected) < CLOSE


@pytest.mark.parametrize("form", FORMS)
def test_several_adapters_are_switched_summed_and_turned_off(form, tmp_path):
    found = []
    for base in pair(form, tmp_path, "mixtral"):
        model = adapt(base, **ON_ALL)
        model.add_adapter("other", peft.LoraConfig(**ON_ALL | {"r": 5}))
        results = [logits(model)]
        for names in (["other"], ["default", "other"]):
            model.base_model.set_adapter(names)
            results.append(logits(model))
        with model.disable_adapter():
            results.append(logits(model))
        with peft.helpers.rescale_adapter_scale(model, 0.3):
            results.append(logits(model))
        results += [logits(copy.deepcopy(model)), logits(pickle.loads(pickle.dumps(model)))]
        model.delete_adapter("other")
        found.append([*results, logits(model), logits(model.unload())])
    assert max(map(error, *found)) < CLOSE


def test_checkpointing_autocast_and_compiling_give_the_same_gradients(tmp_path):
    def gradients(model):
        model.zero_grad()
        model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    model = adapt(pair("int8", tmp_path, "mixtral", num_experts_per_tok=4)[0], **ON_ALL).train()
    expected = gradients(model)
    assert error(gradients(torch.compile(model, backend="aot_eager")), expected) < 1e-5
    with torch.autocast("cpu"):
        assert error(gradients(model), expected) < 0.05
    model.gradient_checkpointing_enable()
    assert error(gradients(model), expected) < 1e-5


def test_biases_of_experts_that_get_an_adapter_make_them_float(tmp_path):
    options = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj_bias"]}
    ours, theirs = (adapt(model, **options) for model in pair("int8", tmp_path, "gpt_oss"))
    assert not has_quantised_experts(ours)
    assert losses(ours) == pytest.approx(losses(theirs), abs=1e-5)


def test_experts_that_have_an_adapter_can_be_quantised_and_dequantised(tmp_path):
    expected = logits(adapt(pair("int8", tmp_path, "mixtral")[1], **ON_ALL))
    model = quantize_model(adapt(original("mixtral"), **ON_ALL))
    assert has_quantised_experts(model)
    assert error(logits(model), expected) < 1e-5
    model.get_base_model().dequantize()
    assert not has_quantised_experts(model)
    assert error(logits(model), expected) < 1e-5


def test_no_step_allocates_as_much_as_one_expert_in_float(tmp_path):
    sizes = {"intermediate_size": 1024, "num_hidden_layers": 1}
    base, _ = numbakern.load(tiny_gguf(tmp_path / "a.gguf", "mixtral", "Q4_K", wide=True, **sizes))
    model = adapt(base, **ON_ALL)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        losses(model, steps=1)
    largest = max(event.self_cpu_memory_usage for event in seen.events())
    assert 4 * TOKENS.numel() * 256 <= largest < 4 * 1024 * 256
