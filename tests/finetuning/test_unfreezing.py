"""What someone asks to train, or brings float weights for, becomes float."""

import pickle

import peft
import pytest
import torch
from torch import nn

from numbakern.integrations.transformers import floats, quantize_model
from numbakern.integrations.transformers.native import which_path
from synthetic.gguf_files import original
from tests.finetuning.pairs import FORMS, error, logits, losses, pair, trainable
from tests.finetuning.recipes import adapt

pytestmark = pytest.mark.filterwarnings("ignore")
CLOSE = 5e-4
ON_Q = {"target_modules": ["q_proj"]}


def each_parameter(model):
    for param in model.lm_head.parameters():
        param.requires_grad = True


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "ask",
    [
        each_parameter,
        lambda model: model.lm_head.requires_grad_(),
        lambda model: model.lm_head.weight.requires_grad_(),
        lambda model: model.model.layers[-1].requires_grad_(True),
        lambda model: model.model.layers[0].mlp.experts.requires_grad_(),
    ],
)
def test_a_part_that_is_asked_for_trains_and_is_saved(ask, form, tmp_path):
    ours, theirs = models = pair(form, tmp_path, "gpt_oss")
    logits(ours)  # so that the decoder has seen it as it was
    for model in models:
        ask(model.requires_grad_(False))
    assert trainable(ours) == trainable(theirs)
    assert floats.holds_quantized(ours)
    assert losses(ours) == pytest.approx(losses(theirs), abs=CLOSE / 5)
    assert error(logits(ours), logits(theirs)) < CLOSE
    ours.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(type(ours).from_pretrained(tmp_path / "saved")), logits(ours))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_trained_head_that_was_tied_is_saved(is_replaced, form, tmp_path):
    model, _ = pair(form, tmp_path, tie_word_embeddings=True)
    if is_replaced:
        model.lm_head.weight = nn.Parameter(model.lm_head.weight * 2)
    model.requires_grad_(False).lm_head.requires_grad_()
    losses(model)
    model.save_pretrained(tmp_path / "saved")
    expected = logits(model)
    assert error(logits(type(model).from_pretrained(tmp_path / "saved")), expected) < CLOSE
    assert error(logits(model.dequantize()), expected) < CLOSE


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "part", [lambda m: m, lambda m: m.model, adapt, lambda m: adapt(m).base_model]
)
def test_a_whole_model_stays_quantised_and_says_so(part, form, tmp_path):
    model = pair(form, tmp_path, "mixtral")[0].requires_grad_(False)
    whole, footprint = part(model).eval(), model.get_memory_footprint()
    with pytest.warns(UserWarning, match="leaves its quantised weights frozen"):
        whole.requires_grad_()
    assert model.get_memory_footprint() == footprint
    assert which_path(model) == "the native decoder"
    assert model.model.norm.weight.requires_grad
    assert all(param.requires_grad for param in model.dequantize().requires_grad_().parameters())


@pytest.mark.parametrize("form", FORMS)
def test_float_weights_that_are_assigned_or_loaded_take_effect(form, tmp_path):
    ours, theirs = models = pair(form, tmp_path, "mixtral")
    state = {k: v * 0.5 for k, v in theirs.state_dict().items() if ".1." in k and "proj" in k}
    head = torch.randn(theirs.lm_head.weight.shape)
    for model in models:
        assert not model.load_state_dict(state, strict=False).unexpected_keys
        model.lm_head.weight = nn.Parameter(head.clone())
    assert error(logits(ours), logits(theirs)) < CLOSE


@pytest.mark.parametrize("form", FORMS)
def test_a_write_in_place_is_named(form, tmp_path):
    model, _ = pair(form, tmp_path)
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"by aten.mul_.*requires_grad_\(\)"):
        model.lm_head.weight.data.mul_(2)


@pytest.mark.parametrize("form", FORMS)
def test_a_resized_vocabulary_goes_into_the_adapters_file(form, tmp_path):
    bases = pair(form, tmp_path)
    for base in bases:
        base.resize_token_embeddings(400)
    (model := adapt(bases[0])).save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(bases[1], tmp_path / "adapter")
    assert torch.equal(again.lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize("form", FORMS)
def test_what_changes_nothing_thaws_nothing_under_an_adapter(form, tmp_path):
    model = adapt(pair(form, tmp_path, "mixtral", tie_word_embeddings=True)[0], **ON_Q)
    kinds = [type(param) for param in model.parameters()]
    for owner in (model, model.get_decoder()):
        owner.resize_token_embeddings(320)
        owner.resize_token_embeddings(pad_to_multiple_of=64)
    model.tie_weights()
    model.set_input_embeddings(model.get_input_embeddings())
    model.load_state_dict(model.state_dict())
    for param in model.parameters():
        param.data, param.requires_grad = param.data, param.requires_grad
    assert [type(param) for param in model.parameters()] == kinds
    model.save_pretrained(tmp_path / "adapter")
    assert all("lora_" in key for key in peft.load_peft_weights(tmp_path / "adapter"))


def test_a_bfloat16_model_is_prepared_for_k_bit_training(tmp_path):
    for model in (pair("gguf", tmp_path)[0], quantize_model(original("llama"))):
        expected = logits(model)
        model = peft.prepare_model_for_kbit_training(nn.Module.bfloat16(model))
        assert {param.dtype for param in model.parameters()} == {torch.float32}
        assert floats.is_quantized(model.lm_head)
        assert error(logits(model), expected) < 0.02


@pytest.mark.parametrize("name", ["lm_head", "experts"])
def test_what_turns_float_after_k_bit_preparation_is_float32_too(name):
    model = quantize_model(original("mixtral").bfloat16())
    model = adapt(peft.prepare_model_for_kbit_training(model), modules_to_save=[name], **ON_Q)
    assert {param.dtype for param in model.parameters()} == {torch.float32}
    first, *_, last = losses(model)
    assert last < first


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("end", ["lm_head", "embed_tokens"])
def test_dequantize_ties_a_head_again_under_an_adapter(end, form, tmp_path):
    bases = pair(form, tmp_path, tie_word_embeddings=True)
    ours, theirs = (adapt(base, target_modules=[end], init_lora_weights=False) for base in bases)
    ours.dequantize()
    assert ours.lm_head.weight is ours.get_input_embeddings().weight
    assert error(logits(ours), logits(theirs)) < CLOSE


def test_a_model_that_was_pickled_with_the_hooks_older_name_unfreezes():
    model = quantize_model(original("mixtral"))
    for fields in map(vars, model.modules()):
        if "on_unfreeze" in fields:
            fields["on_thaw"] = fields.pop("on_unfreeze")
    layer = pickle.loads(pickle.dumps(model)).model.layers[0].requires_grad_()
    assert not floats.holds_quantized(layer)
    assert all(param.requires_grad for param in layer.parameters())
