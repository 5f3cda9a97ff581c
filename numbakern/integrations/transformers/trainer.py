"""Our optimizers inside transformers' `Trainer`."""

from typing import Any, TypeVar, Unpack

import torch

from ...optim.convert import FUSED_CLASSES
from ...optim.options import Options, chosen

AnyTrainer = TypeVar("AnyTrainer")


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

    norm = torch.zeros(())  # the Trainer takes this before a step, and logs it after
    clips = (
        bool(inner.args.max_grad_norm)
        and inner.args.max_grad_norm > 0
        and hasattr(inner, "_clip_grad_norm")
    )
    if clips:
        options["max_grad_norm"] = inner.args.max_grad_norm
        inner._clip_grad_norm = lambda _: norm

    def after_step(optimizer: Any, *_: Any) -> None:
        norm.copy_(optimizer.grad_norm)

    def after_load(optimizer: Any) -> None:  # the arguments decide, as they do in a stock Trainer
        for group in optimizer.param_groups:
            group["max_grad_norm"] = options.get("max_grad_norm")

    def build(params: Any, **arguments: Any) -> Any:
        optimizer = FUSED_CLASSES[kind](params, **arguments, **options)
        optimizer.register_load_state_dict_post_hook(after_load)
        if clips:
            optimizer.register_step_post_hook(after_step)
        return optimizer

    inner.optimizer_cls_and_kwargs = build, dict(arguments)
    return trainer
