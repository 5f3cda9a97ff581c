"""accelerate saves and offloads a quantised model without expanding it."""

import accelerate
import pytest
import torch
from accelerate.state import AcceleratorState

from numbakern import Int8Linear, QuantizedWeight
from synthetic.models import TOKENS
from tests.finetuning.pairs import FORMS, error, logits, losses, pair
from tests.finetuning.recipes import adapt
from tests.finetuning.test_experts import ON_ALL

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
    accelerator.save_state(str(tmp_path / "state"), safe_serialization=form == "int8")
    expected = losses(model)
    accelerator.load_state(str(tmp_path / "state"))
    assert losses(model) == expected


@pytest.mark.parametrize(("form", "shard"), [("int8", "10GB"), ("gguf", "10GB"), ("gguf", "200KB")])
def test_a_saved_model_is_restored(form, shard, accelerator, tmp_path, monkeypatch):
    model, fresh = (adapt(pair(form, tmp_path, "mixtral")[0], **ON_ALL) for _ in range(2))
    monkeypatch.delattr(QuantizedWeight, "dequantize")
    losses(model, steps=1)
    accelerator.save_model(model, tmp_path / "saved", shard, safe_serialization=form == "int8")
    accelerate.load_checkpoint_in_model(fresh, str(tmp_path / "saved"))
    assert torch.equal(logits(fresh), logits(model))


def test_what_would_lose_or_expand_weights_is_refused(accelerator, tmp_path):
    model, floats = pair("gguf", tmp_path)
    with pytest.raises(RuntimeError, match="pass safe_serialization=False"):
        accelerator.save_model(model, tmp_path / "saved")
    accelerator.prepare(model)
    with pytest.raises(RuntimeError, match="pass safe_serialization=False"):
        accelerator.save_state(str(tmp_path / "state"))
    accelerator.save_model(floats, tmp_path / "floats")
    with pytest.raises(TypeError, match="load without a device_map"):
        accelerate.load_checkpoint_in_model(model, str(tmp_path / "floats"), {"": "cpu"})
    for dtype in (torch.float32, torch.bfloat16):
        with pytest.raises(RuntimeError, match="is read from its file"):
            accelerate.disk_offload(torch.nn.Module.to(model, dtype), tmp_path / "offloaded")


def test_codes_never_come_back_as_floats():
    model = torch.nn.Sequential(Int8Linear.from_float(torch.nn.Linear(8, 8)))
    accelerate.cpu_offload(model, preload_module_classes=["Sequential"])
    with pytest.raises(TypeError, match="no preload_module_classes"):
        model(torch.ones(8))


@pytest.mark.parametrize(
    ("form", "offload"), [*(("int8", offload) for offload in OFFLOADS), ("gguf", "cpu")]
)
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
