"""Every native family trains LoRA on all its matrices, with the float model's gradients."""

import copy
import pickle

import pytest
import torch

from numbakern.integrations.subclassing import own_class
from numbakern.integrations.transformers import delta_net
from numbakern.integrations.transformers.experts import holds_experts, is_installed
from synthetic.families import NEWER
from synthetic.gguf_files import FAMILIES, NEWER_FILES, tiny_gguf
from tests.finetuning.pairs import FORMS, error, pair
from tests.finetuning.recipes import adapt

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.randint(3, 160, (2, 20), generator=torch.Generator().manual_seed(1))
MASK = torch.arange(20) < torch.tensor([[20], [15]])
CLOSE = 1e-4
CASES = [("int8", family) for family in NEWER] + [("gguf", family) for family in NEWER_FILES]
CASES += [  # which the other tests here train too
    pytest.param(form, family, marks=pytest.mark.long)
    for form in FORMS
    for family in FAMILIES
    if family not in NEWER
]


def adapted(ours, theirs):
    stacks = [
        f"{name}.{part}"
        for name, module in theirs.named_modules()
        if holds_experts(module)
        for part in ("gate_up_proj", "down_proj")
    ]
    options = {"target_modules": "all-linear", "target_parameters": stacks or None, "r": 3}
    return [adapt(model, init_lora_weights=False, **options).train() for model in (ours, theirs)]


def gradients(model, **inputs):
    model.zero_grad()
    labels = IDS.masked_fill(~MASK, -100)
    model(input_ids=IDS, attention_mask=MASK, labels=labels, **inputs).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    errors = {name: error(found[name], grad) for name, grad in expected.items() if grad.any()}
    assert {name: size for name, size in errors.items() if not size < CLOSE} == {}
    assert len(errors) >= 8


@pytest.fixture
def rule_calls(monkeypatch):
    calls, rule = [], delta_net.gated_delta_rule
    monkeypatch.setattr(delta_net, "gated_delta_rule", lambda *x: calls.append(1) or rule(*x))
    return calls


@pytest.mark.parametrize(("form", "family"), CASES)
def test_each_gradient_is_the_float_models(form, family, tmp_path, rule_calls):
    """F32 in a file takes the same way as any format, and rounds no activation."""
    if form == "gguf":
        tiny_gguf(tmp_path / "model.gguf", family, "F32")
    ours, theirs = adapted(*pair(form, tmp_path, family))
    expected = gradients(theirs)
    assert not rule_calls
    assert_same(gradients(ours), expected)
    experts = sum(map(holds_experts, theirs.modules()))
    assert sum(map(is_installed, ours.modules())) == experts
    assert sum("experts." in name and "shared" not in name for name in expected) == 4 * experts
    assert len(rule_calls) == family.startswith(("qwen3_5", "qwen3_next", "qwen4"))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_delta_net_trains_under_gradient_checkpointing(is_reentrant, tmp_path, rule_calls):
    ours, theirs = adapted(*pair("int8", tmp_path, "qwen3_5_text"))
    ours.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert_same(gradients(ours), gradients(theirs))
    assert len(rule_calls) == 2


def test_a_delta_net_goes_on_from_a_cache_and_trains_its_own_numbers(tmp_path, rule_calls):
    found, kept = [], []
    for model in pair("int8", tmp_path, "qwen3_next"):
        with torch.no_grad():
            cache = model.model(IDS[:, :7]).past_key_values
        if found:  # transformers' own rule saves the state that the cache then overwrites
            cache.update_recurrent_state = lambda state, _: kept.append(state)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(name.endswith(("A_log", "dt_bias", "conv1d.weight")))
        wanted = [parameter for parameter in model.parameters() if parameter.requires_grad]
        loss = model(IDS[:, 7:], labels=IDS[:, 7:], past_key_values=cache).loss
        state = kept[0] if kept else cache.layers[0].recurrent_states[0]
        found.append([*torch.autograd.grad(loss, wanted), state.detach()])
    assert max(map(error, *found)) < CLOSE
    assert len(rule_calls) == 1


def test_copies_keep_our_rule_and_a_float_model_gets_its_own_back(tmp_path, rule_calls):
    model, _ = pair("int8", tmp_path, "qwen3_5_text")
    net, x = model.model.layers[0].linear_attn, torch.randn(1, 3, model.config.hidden_size)
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        assert torch.equal(twin(x), net(x))
    assert len(rule_calls) == 4
    model.dequantize()
    assert type(net) is own_class(net)


def test_a_rule_that_the_user_has_put_in_is_the_one_that_runs(tmp_path, rule_calls, monkeypatch):
    model, _ = pair("int8", tmp_path, "qwen3_5_text")
    net, x = model.model.layers[0].linear_attn, torch.randn(1, 3, model.config.hidden_size)
    name = f"{type(net).__module__}.torch_chunk_gated_delta_rule"
    monkeypatch.setattr(name, lambda q, k, v, **_: (0 * v, None))
    assert not net(x).any()
    assert not rule_calls
