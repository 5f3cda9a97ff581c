"""accelerate saves and offloads a quantised model without expanding it."""

import accelerate
import pytest
import torch
from accelerate.state import AcceleratorState

from numbakern import QuantizedWeight
from tests.finetuning.pairs import FORMS, error, logits, losses, pair
from tests.finetuning.recipes import adapt
from tests.finetuning.test_experts import ON_ALL
from tests.tiny_models import TOKENS

PLACES = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.rotary_emb"], "cpu")
PLACES |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "disk")
OFFLOADS = {
    "cpu": lambda model, _: accelerate.cpu_offload(model),
    "disk": accelerate.disk_offload,
    "buffers": lambda model, folder: accelerate.disk_offload(model, folder, offload_buffers=True),
    "dispatch": lambda model, folder: accelerate.dispatch_model(model, PLACES, offload_dir=folder),
}


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(True)  # which outlives a trainer, with its precision
    return accelerate.Accelerator(cpu=True)


@pytest.mark.parametrize("form", FORMS)
def test_its_state_is_saved_and_restored(form, accelerator, tmp_path):
    model = accelerator.prepare(adapt(pair(form, tmp_path, "mixtral")[0], **ON_ALL))
    accelerator.save_state(str(tmp_path / "state"))
    expected = losses(model)
    accelerator.load_state(str(tmp_path / "state"))
    assert losses(model) == expected


@pytest.mark.parametrize(("form", "shard"), [("int8", "10GB"), ("gguf", "10GB"), ("gguf", "200KB")])
def test_a_saved_model_is_restored(form, shard, accelerator, tmp_path, monkeypatch, recwarn):
    model, fresh = (adapt(pair(form, tmp_path, "mixtral")[0], **ON_ALL) for _ in range(2))
    monkeypatch.delattr(QuantizedWeight, "dequantize")
    losses(model, steps=1)
    accelerator.save_model(model, tmp_path / "saved", shard)
    assert any("pytorch_model.bin" in str(w.message) for w in recwarn) == (form == "gguf")
    accelerate.load_checkpoint_in_model(fresh, str(tmp_path / "saved"))
    assert torch.equal(logits(fresh), logits(model))


@pytest.mark.parametrize("offload", OFFLOADS)
@pytest.mark.parametrize("form", FORMS)
def test_offloading_moves_only_the_floats(form, offload, tmp_path, monkeypatch):
    def generated():
        return model.generate(TOKENS[:1], max_new_tokens=3, do_sample=False)

    model = pair(form, tmp_path, "mixtral", tie_word_embeddings=True)[0]
    expected, tokens = logits(model), generated()
    monkeypatch.delattr(QuantizedWeight, "dequantize")
    OFFLOADS[offload](model, tmp_path / "offloaded")
    assert model.model.norm.weight.is_meta
    assert error(logits(model), expected) < 5e-4
    assert torch.equal(generated(), tokens)
