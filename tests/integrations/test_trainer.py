import pytest
from transformers import Trainer, TrainingArguments

from numbakern.integrations.transformers import fuse_trainer
from numbakern.optim import FusedAdamW
from tests.tiny_models import TOKENS, tiny_model


def trainer(folder, **changes):
    hyperparameters = {
        "learning_rate": 3e-3,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.3,
        "max_grad_norm": 0.2,
    }
    schedule = {
        "max_steps": 6,
        "save_steps": 3,
        "logging_steps": 1,
        "warmup_steps": 2,
        "per_device_train_batch_size": 2,
    }
    arguments = TrainingArguments(
        folder, use_cpu=True, report_to=[], **hyperparameters | schedule | changes
    )
    data = [{"input_ids": row, "labels": row} for row in TOKENS.view(4, 6)]
    return Trainer(tiny_model("llama"), arguments, train_dataset=data)


def logs(trained):
    return [entry[key] for entry in trained.state.log_history[:6] for key in ("loss", "grad_norm")]


def test_losses_and_norms_match_the_stock_trainer_through_a_resume(tmp_path):
    stock = trainer(tmp_path / "stock")
    stock.train()
    for resume in (None, tmp_path / "ours/checkpoint-3", tmp_path / "stock/checkpoint-3"):
        ours = fuse_trainer(trainer(tmp_path / "ours"))
        ours.train(resume_from_checkpoint=resume and str(resume))
        assert type(ours.optimizer.optimizer) is FusedAdamW
        assert logs(ours) == pytest.approx(logs(stock), rel=1e-4)


def test_what_it_cannot_honour_is_refused(tmp_path):
    with pytest.raises(ValueError, match="clipped once"):
        fuse_trainer(trainer(tmp_path), max_grad_norm=1.0)
    with pytest.raises(ValueError, match="Adafactor has no fused form"):
        fuse_trainer(trainer(tmp_path, optim="adafactor"))
