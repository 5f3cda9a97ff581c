"""TRL, `Trainer` and data parallelism train a quantised model as they do a float one."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import trl
from datasets import Dataset

from numbakern import QuantizedWeight
from numbakern.integrations.transformers import fuse_trainer
from synthetic.models import TOKENS, tiny_tokenizer
from tests.finetuning.pairs import FORMS, error, logits, pair
from tests.finetuning.recipes import adapt
from tests.finetuning.test_experts import ON_ALL

pytestmark = pytest.mark.filterwarnings("ignore")


def sft(model, folder, **changes):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "w2", "pad_token": "w1"})
    options = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-3}
    options |= {"bf16": False, "per_device_train_batch_size": 2, "adam_epsilon": 1e-4}
    return trl.SFTTrainer(
        adapt(model, **ON_ALL, task_type="CAUSAL_LM"),
        trl.SFTConfig(folder, use_cpu=True, report_to=[], **options | changes),
        train_dataset=Dataset.from_dict({"input_ids": TOKENS.view(4, 6).tolist()}),
        processing_class=tokenizer,
    )


def logged(trainer):
    return [entry[key] for entry in trainer.state.log_history[:4] for key in ("loss", "grad_norm")]


@pytest.mark.parametrize("form", FORMS)
def test_sft_matches_the_float_run_through_a_resume_and_expands_nothing(
    form, tmp_path, monkeypatch
):
    (theirs := sft(pair(form, tmp_path, "qwen3_moe")[1], tmp_path / "float")).train()
    models = [pair(form, tmp_path, "qwen3_moe")[0] for _ in range(3)]
    monkeypatch.delattr(QuantizedWeight, "dequantize")
    for resume in (None, tmp_path / "ours/checkpoint-2", tmp_path / "float/checkpoint-2"):
        ours = fuse_trainer(sft(models.pop(), tmp_path / "ours"))
        ours.train(resume and str(resume))
        assert logged(ours) == pytest.approx(logged(theirs), rel=1e-3)
        assert error(logits(ours.model.eval()), logits(theirs.model.eval())) < 1e-3


def test_sft_in_mixed_precision_expands_nothing(tmp_path, monkeypatch):
    model, twin = pair("gguf", tmp_path, "mixtral")
    (exact := sft(twin, tmp_path / "float")).train()
    monkeypatch.delattr(QuantizedWeight, "dequantize")
    (mixed := sft(model, tmp_path / "ours", bf16=True)).train()
    assert logged(mixed)[::2] == pytest.approx(logged(exact)[::2], rel=0.02)


@pytest.mark.long
def test_sft_with_torch_compile_matches_the_eager_run(tmp_path):
    def run(**options):
        model = pair("gguf", tmp_path, "mixtral", num_hidden_layers=1)[0]
        (trainer := sft(model, tmp_path / "run", max_steps=2, **options)).train()
        return logits(model.eval()), trainer.state.log_history[1]["grad_norm"]

    expected, norm = run()
    with mock.patch.dict(os.environ):  # where the Trainer may leave its backend
        result, compiled_norm = run(torch_compile=True, torch_compile_backend="aot_eager")
    assert compiled_norm == pytest.approx(norm, rel=1e-3)
    assert error(result, expected) < 1e-3


def test_data_parallelism_neither_sends_nor_writes_frozen_weights(tmp_path, monkeypatch):
    model = adapt(pair("gguf", tmp_path, "mixtral")[0], **ON_ALL)
    monkeypatch.delattr(QuantizedWeight, "dequantize")
    dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        wrapped(input_ids=TOKENS, labels=TOKENS).loss.backward()
        # Were it the group's last holder, it would keep the GIL from the threads that it waits for.
        del wrapped
    finally:
        dist.destroy_process_group()
    assert all(param.grad.any() for param in model.parameters() if param.requires_grad)
