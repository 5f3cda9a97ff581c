import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from numbakern.integrations.transformers import fuse_trainer
from numbakern.optim import FusedAdamW
from synthetic.models import TOKENS, tiny_model


def trainer(folder, kind=Trainer, **changes):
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
    return kind(args=arguments, train_dataset=data, model_init=lambda: tiny_model("llama"))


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
    partitioned = trainer(tmp_path)
    partitioned.is_deepspeed_enabled = True
    with pytest.raises(ValueError, match=r"skip_nonfinite .* pass shard_group"):
        fuse_trainer(partitioned, skip_nonfinite=True)


def test_each_run_follows_the_arguments_as_they_are_then(tmp_path):
    """A hyperparameter search sets them in the same way before each trial."""
    both = [trainer(tmp_path, save_strategy="no") for _ in range(2)]
    fuse_trainer(both[1])
    for changes in (
        {"learning_rate": 1e-2, "adam_beta1": 0.5},
        {"learning_rate": 1e-3, "max_grad_norm": 0.0},
        {"max_grad_norm": 0.01, "optim": "sgd", "learning_rate": 1.0},
    ):
        for one in both:
            vars(one.args).update(changes)
            one.train()
        assert type(both[1].optimizer.optimizer).__name__.startswith("Fused")
        assert logs(both[1]) == pytest.approx(logs(both[0]), rel=1e-4)


def test_under_fsdp1_the_wrapper_clips_since_only_it_knows_the_global_norm(tmp_path):
    class AsFsdp1(TrainerCallback):
        """FSDP1 needs a GPU, so the trainer only claims it, while the run is set up."""

        def __init__(self, claims):
            self.claims = claims

        def on_train_begin(self, *_, **__):
            ours.is_fsdp_enabled = self.claims

    def clip_with_other_ranks(params, limit):
        params = list(params)
        norm = 3 * torch.nn.utils.get_total_norm([param.grad for param in params])
        torch.nn.utils.clip_grads_with_norm_(params, limit, norm)
        return norm

    stock, ours = (trainer(tmp_path, save_strategy="no") for _ in range(2))
    ours.add_callback(AsFsdp1(True))
    fuse_trainer(ours).add_callback(AsFsdp1(False))
    for one in (stock, ours):
        one.accelerator.clip_grad_norm_ = clip_with_other_ranks
        one.train()
    assert logs(ours) == pytest.approx(logs(stock), rel=1e-4)


def test_a_trainer_that_builds_its_own_optimizer_still_clips(tmp_path):
    class Own(Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1.0)

    stock, ours = (trainer(tmp_path, Own, save_strategy="no") for _ in range(2))
    stock.train()
    fuse_trainer(ours).train()
    assert logs(ours) == pytest.approx(logs(stock), rel=1e-4)
