"""An unmerged adapter runs in the native decoder, which notices each change to it."""

import peft
import pytest
import torch
from peft.utils.hotswap import hotswap_adapter

from numbakern.integrations.transformers.native import which_path
from numbakern.optim import FusedSGD
from synthetic.models import TOKENS
from tests.finetuning.pairs import FORMS, error, logits, pair
from tests.finetuning.recipes import adapt
from tests.finetuning.test_experts import ON_ALL

pytestmark = pytest.mark.filterwarnings("ignore")
NATIVE, CLOSE = "the native decoder", 5e-4
RANDOM = {"init_lora_weights": False}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear", "lora_dropout": 0.1}),
        ("llama", {"target_modules": ["lm_head", "k_proj"], "modules_to_save": ["norm"]}),
        ("qwen2_moe", {"target_modules": "all-linear"}),
        ("granitemoe", ON_ALL | {"modules_to_save": ["lm_head"]}),
        ("gpt_oss", ON_ALL),
    ],
)
def test_prompts_and_single_tokens_match_the_float_model(family, options, form, tmp_path):
    ours, theirs = (
        adapt(model, **RANDOM | options).eval()
        for model in pair(form, tmp_path, family, tie_word_embeddings=False)
    )
    assert which_path(ours) == NATIVE
    with torch.no_grad():
        first = ours(input_ids=TOKENS[:, :-1])
        last = ours(input_ids=TOKENS[:, -1:], past_key_values=first.past_key_values)
    assert error(torch.cat([first.logits, last.logits], 1), logits(theirs)) < CLOSE


def factors(model):
    return [param for name, param in model.named_parameters() if "lora_" in name]


def step(model, _):
    for param in factors(model):
        param.grad = torch.ones_like(param)
    FusedSGD(factors(model), lr=0.02).step()


def negate_unseen(model, _):
    for param in factors(model)[1::2]:
        param.data.neg_()


def swap(model, folder):
    model.save_pretrained(folder)
    negate_unseen(model, None)
    logits(model)
    hotswap_adapter(model, str(folder), "default", "cpu")


def add_another(model, _):
    torch.manual_seed(1)
    model.add_adapter("other", peft.LoraConfig(**ON_ALL))
    model.base_model.set_adapter(["default", "other"])


def scale(model, _):
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("default", 0.2)


def turn_off(model, _):
    model.base_model.disable_adapter_layers()


@pytest.mark.parametrize("change", [step, negate_unseen, swap, add_another, scale, turn_off])
def test_a_change_takes_effect(change, tmp_path):
    ours, theirs = (adapt(model, **ON_ALL).eval() for model in pair("int8", tmp_path, "mixtral"))
    for model in (ours, theirs):
        logits(model)
        change(model, tmp_path)
    assert error(logits(ours), logits(theirs)) < 1e-5
    assert which_path(ours) == NATIVE


def swap_rows_unseen(model, _):
    """Which leaves every sum over them as it was."""
    for param in factors(model)[1::2]:
        param.data.copy_(param.data.flip(0))


@pytest.mark.parametrize("change", [step, negate_unseen, swap_rows_unseen])
def test_a_change_takes_effect_in_the_middle_of_a_sequence(change, tmp_path):
    found = []
    for base in pair("int8", tmp_path, "mixtral"):
        model = adapt(base, **ON_ALL).eval()
        with torch.no_grad():
            cache = model(input_ids=TOKENS).past_key_values
        change(model, None)
        found.append(logits(model, past_key_values=cache))
    assert error(*found) < 1e-5


def test_merging_into_a_float_layer_is_noticed(tmp_path):
    options = RANDOM | {"target_modules": [], "target_parameters": ["gate.weight"]}
    model = adapt(pair("int8", tmp_path, "mixtral")[0], **options).eval()
    before = logits(model)
    model.merge_adapter()
    assert error(logits(model), before) < 1e-5


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "a variant of LoRA"),
        ({"lora_bias": True}, "a variant of LoRA"),
        ({"target_modules": ["embed_tokens"]}, "not plain LoRA"),
        ({"kind": peft.IA3Config, "feedforward_modules": []}, "not plain LoRA"),
    ],
)
def test_other_adapters_go_through_their_own_modules(options, reason, tmp_path):
    assert reason in which_path(adapt(pair("int8", tmp_path)[0], **options).eval())


def test_a_hook_on_a_factor_is_called(tmp_path):
    model, calls = adapt(pair("int8", tmp_path)[0]).eval(), []
    logits(model)
    factor = model.model.model.layers[1].self_attn.q_proj.lora_B.default
    factor.register_forward_hook(lambda *_: calls.append(1))
    logits(model)
    assert calls == [1]
