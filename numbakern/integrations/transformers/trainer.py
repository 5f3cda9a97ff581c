"""Our optimizers inside transformers' `Trainer`."""

from typing import Any, TypeVar, Unpack

import torch
from transformers import TrainerCallback

from ...optim.convert import FUSED_CLASSES, unwrap
from ...optim.options import Options, chosen

AnyTrainer = TypeVar("AnyTrainer")


class _Clipping(TrainerCallback):
    def __init__(self, limit: float | None) -> None:
        self.limit = limit
        self.norm = torch.zeros(())  # the Trainer takes this before a step, and logs it after

    def on_train_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
        for group in optimizer.param_groups:  # the arguments decide, not a resumed checkpoint
            group["max_grad_norm"] = self.limit

    def on_optimizer_step(self, *_: Any, optimizer: Any, **__: Any) -> None:
        if (norm := unwrap(optimizer).grad_norm) is not None:
            self.norm.copy_(norm)


def fuse_trainer(trainer: AnyTrainer, **options: Unpack[Options]) -> AnyTrainer:
    """Make a `Trainer` use the fused form of the optimizer that its arguments name, and return it.

    Learning rate, betas, epsilon, decay and `max_grad_norm` come from its `TrainingArguments`.
    Clipping moves into the optimizer. `options` are the other ones of `FusedAdam`.
    """
    inner: Any = trainer
    if inner.optimizer is not None:
        raise ValueError(
            "this trainer has its optimizer already; call numbakern.optim.fuse on that"
        )
    if "max_grad_norm" in options:
        raise ValueError(
            "set max_grad_norm in TrainingArguments, so that gradients are clipped once"
        )
    chosen(options)
    kind, arguments = inner.optimizer_cls_and_kwargs or inner.get_optimizer_cls_and_kwargs(
        inner.args, inner.model
    )
    if kind not in FUSED_CLASSES:
        raise ValueError(
            f"{kind.__name__} has no fused form; set optim to adamw_torch, sgd or adagrad"
        )

    limit = inner.args.max_grad_norm
    if limit and limit > 0 and hasattr(inner, "_clip_grad_norm"):  # if not, the Trainer's way stays
        options["max_grad_norm"] = limit
    clipping = _Clipping(options.get("max_grad_norm"))
    if clipping.limit:
        inner._clip_grad_norm = lambda _: clipping.norm
    inner.add_callback(clipping)
    inner.optimizer_cls_and_kwargs = FUSED_CLASSES[kind], {**arguments, **options}
    return trainer
