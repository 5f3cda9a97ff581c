"""Each private name that the integrations use is still there, and its loss is never silent."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, initialization

from numbakern.integrations.transformers import Int8Config, _compat, quantize_model
from numbakern.integrations.transformers.adapters import _compat as peft_compat
from synthetic.models import tiny_model


def test_transformers_marks_the_tensors_that_it_loads(tmp_path):
    (model := tiny_model("llama")).save_pretrained(tmp_path)
    assert not any(map(_compat.is_loaded, model.parameters()))
    assert all(map(_compat.is_loaded, AutoModelForCausalLM.from_pretrained(tmp_path).parameters()))


def test_a_renamed_mark_is_an_error(tmp_path, monkeypatch):
    tiny_model("llama").save_pretrained(tmp_path)
    monkeypatch.setattr(initialization, "zeros_", torch.nn.init.zeros_)  # which ignores it
    with pytest.raises(RuntimeError, match="no longer has _is_hf_initialized"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=Int8Config())


def test_transformers_has_its_settings():
    model = tiny_model("deepseek_v3")
    assert "e_score_correction_bias" in _compat.kept_in_float32(model)
    assert not _compat.never_saved(model)
    assert not _compat.may_be_missing(model)
    assert callable(_compat.gate_function(model.model.layers[1].mlp.experts))
    assert _compat.with_experts(model.config, "eager") is not model.config


@pytest.mark.parametrize(
    "use",
    [
        _compat.never_saved,
        _compat.may_be_missing,
        lambda model: _compat.ignore_unexpected(model, "name"),
        lambda model: _compat.untie(model, "name"),
        lambda model: _compat.with_experts(model, "eager"),
    ],
)
def test_a_lost_setting_is_an_error(use):
    with pytest.raises(RuntimeError, match="no longer has _"):
        use(torch.nn.Module())


def test_transformers_keeps_its_conversions_and_its_flag_where_we_reset_them(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model._weight_conversions
    assert quantize_model(model).config._is_quantized


def test_the_trainer_clips_where_we_step_in():
    assert _compat.replace_clipping(Trainer.__new__(Trainer), torch.zeros)
    assert not _compat.replace_clipping(torch.nn.Module(), torch.zeros)


def test_an_empty_model_gets_the_buffers_and_dtypes_of_a_loaded_one(tmp_path):
    tiny_model("gpt_oss").save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(loaded.config, dtype=torch.float16)
    _compat.widen_what_needs_float32(empty, torch.float16)
    _compat.compute_buffers(empty)
    assert [p.dtype for p in empty.parameters()] == [p.dtype for p in loaded.parameters()]
    torch.testing.assert_close(dict(empty.named_buffers()), dict(loaded.named_buffers()))


def test_a_name_that_peft_has_lost_is_announced(monkeypatch):
    monkeypatch.delattr(peft.utils, "ModulesToSaveWrapper")
    with pytest.warns(UserWarning, match="no utils.ModulesToSaveWrapper.update"):
        peft_compat.wrap("utils.ModulesToSaveWrapper", "update", lambda function: function)
