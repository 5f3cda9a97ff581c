"""Merging keeps the adapter's effect and the model's size, and can be undone."""

import copy
import pickle

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import numbakern
from numbakern.integrations.transformers import floats
from tests.finetuning.pairs import FORMS, error, logits, losses, pair
from tests.finetuning.recipes import adapt
from tests.finetuning.test_experts import ON_ALL

pytestmark = pytest.mark.filterwarnings("ignore")
ROUNDING = 2.5e-2
EVERY_EXPERT = {"num_experts_per_tok": 4}  # so that rounding changes no route


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_merged_experts_stay_quantised_and_are_saved(family, form, tmp_path):
    model = adapt(pair(form, tmp_path, family, **EVERY_EXPERT)[0], **ON_ALL)
    expected, was_tied = logits(model), model.config.tie_word_embeddings
    merged = model.merge_and_unload()
    assert error(logits(merged), expected) < ROUNDING
    assert floats.is_quantized(merged.model.layers[0].self_attn.q_proj)
    assert merged.config.tie_word_embeddings == was_tied
    merged.save_pretrained(tmp_path / "saved")
    again, _ = numbakern.load(tmp_path / "saved")
    assert torch.equal(logits(again), logits(merged))
    assert error(logits(merged.dequantize()), expected) < ROUNDING


def test_a_block_format_says_that_it_becomes_int8(tmp_path):
    with pytest.warns(UserWarning, match="merging turns Q8_0 weights into int8"):
        merged = adapt(pair("gguf", tmp_path)[0], init_lora_weights=False).merge_and_unload()
    attention = merged.model.layers[0].self_attn
    assert [str(m.weight.stored.format) for m in (attention.q_proj, attention.k_proj)] == [
        "int8",
        "Q8_0",
    ]


@pytest.mark.parametrize("form", FORMS)
def test_unmerging_puts_back_the_same_bits(form, tmp_path):
    model = adapt(pair(form, tmp_path, "mixtral")[0], **ON_ALL)
    before = logits(model)
    with model.disable_adapter():
        bare = logits(model)
    model.merge_adapter()
    assert not torch.equal(logits(model), before)
    model.unmerge_adapter()
    assert torch.equal(logits(model), before)
    model.merge_adapter()
    with model.disable_adapter():
        assert error(logits(model), bare) < 1e-3  # its modules unmerge in this call
        assert torch.equal(logits(model), bare)


def test_an_adapter_far_below_one_step_of_the_codes_survives(tmp_path):
    model = adapt(pair("int8", tmp_path, wide=True)[0], init_lora_weights=False, lora_alpha=0.03)
    layer = model.model.model.layers[0].self_attn.q_proj
    before, change = layer.weight.dequantize(), layer.get_delta_weight("default").detach()
    assert change.std() < 0.1 * layer.base_layer.scales.mean()
    after = model.merge_and_unload().model.layers[0].self_attn.q_proj.weight.dequantize()
    assert ((after - before) * change).sum() / change.square().sum() == pytest.approx(1, abs=0.1)


def test_a_new_adapter_changes_no_bit(tmp_path):
    model = adapt(pair("gguf", tmp_path, "mixtral")[0], **ON_ALL | {"init_lora_weights": True})
    before = logits(model)
    assert torch.equal(logits(model.merge_and_unload()), before)


def test_a_change_to_the_last_row_alone_is_merged(tmp_path):
    model = adapt(pair("int8", tmp_path)[0], target_modules=["lm_head"])
    model.lm_head.lora_B["default"].weight.data[-1] = 1
    expected = logits(model)[..., -1]
    assert error(logits(model.merge_and_unload())[..., -1], expected) < 2.5e-2


@pytest.mark.parametrize("where", ["q_proj", "experts"])
def test_a_broken_adapter_is_refused_and_stays_unmerged(where, tmp_path):
    model = adapt(pair("int8", tmp_path, "mixtral")[0], **ON_ALL)
    layer = next(module for name, module in model.named_modules() if name.endswith(where))
    before = {key: value.clone() for key, value in layer.get_base_layer().state_dict().items()}
    torch.nn.init.constant_(layer.lora_B.default.weight, torch.nan)
    with pytest.raises(ValueError, match="the merged weight holds inf or NaN"):
        layer.merge()
    assert not layer.merged
    torch.testing.assert_close(dict(layer.get_base_layer().state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["lm_head"]}, {"target_modules": ["embed_tokens"]}],
    ids=["head", "embedding"],
)
def test_a_tie_that_merging_breaks_stays_broken(options, form, tmp_path):
    base, _ = pair(form, tmp_path, tie_word_embeddings=True)
    model = adapt(base, init_lora_weights=False, **options)
    expected, merged = logits(model), model.merge_and_unload()
    merged.save_pretrained(tmp_path / "saved")
    for one in (numbakern.load(tmp_path / "saved")[0], merged.dequantize()):
        assert error(logits(one), expected) < ROUNDING


def test_conv1d_layers_merge(tmp_path):
    model = adapt(
        pair("int8", tmp_path, "gpt2")[0], target_modules=["c_fc"], init_lora_weights=False
    )
    expected = logits(model)
    assert error(logits(model.merge_and_unload()), expected) < ROUNDING


@pytest.mark.parametrize("form", FORMS)
def test_dequantize_keeps_what_was_merged_into_a_tied_head(form, tmp_path):
    base, _ = pair(form, tmp_path, tie_word_embeddings=True)
    model = adapt(base, init_lora_weights=False, target_modules=["lm_head"])
    expected = logits(model)
    model.merge_adapter()
    model.dequantize()
    assert error(logits(model), expected) < ROUNDING


@pytest.mark.parametrize("method", ["merge_and_unload", "dequantize"])
def test_the_decoder_keeps_no_replaced_weight(method, tmp_path):
    model = adapt(pair("int8", tmp_path, "mixtral")[0], **ON_ALL).eval()
    logits(model)
    held = model.model.model.layers[0].mlp.experts.get_base_layer().int8
    codes = StorageWeakRef(held.w2.untyped_storage())
    del held
    getattr(model, method)()
    assert codes.expired()


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_an_adapted_model_runs_and_merges(copied, tmp_path):
    model = adapt(pair("int8", tmp_path, "mixtral")[0], **ON_ALL)
    losses(model, steps=1)
    other = copied(model)
    assert torch.equal(logits(other), logits(model))
    assert torch.equal(logits(other.merge_and_unload()), logits(model.merge_and_unload()))


def test_dequantize_gives_back_the_libraries_own_classes(tmp_path):
    ours, theirs = (adapt(base, **ON_ALL) for base in pair("int8", tmp_path, "mixtral"))
    ours.dequantize()
    assert {*map(type, ours.model.modules())} == {*map(type, theirs.model.modules())}
