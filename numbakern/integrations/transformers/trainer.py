"""Our optimizers inside transformers' `Trainer`."""

from functools import partial
from typing import Any, TypeVar, Unpack

import torch
from transformers import TrainerCallback

from ...optim.convert import FUSED_CLASSES, fuse, unwrap
from ...optim.options import Options, chosen
from . import _compat

AnyTrainer = TypeVar("AnyTrainer")


def _fused(kind: Any, arguments: dict[str, Any], options: Options) -> tuple[Any, dict[str, Any]]:
    if kind not in FUSED_CLASSES:
        raise ValueError(
            f"{kind.__name__} has no fused form; set optim to adamw_torch, sgd, adagrad or rmsprop"
        )
    return FUSED_CLASSES[kind], {**arguments, **options}


def _from_arguments(stock: Any, options: Options, *args: Any, **kwargs: Any) -> Any:
    kind, arguments = stock(*args, **kwargs)
    return _fused(kind, arguments, options)


def _shows_only_its_shards(trainer: Any) -> bool:
    """Such wrappers give the optimizer plain tensors, whose norm is one rank's alone."""
    is_fsdp1 = trainer.is_fsdp_enabled and not getattr(trainer.accelerator, "is_fsdp2", False)
    return bool(is_fsdp1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_xla_enabled)


class _Clipping(TrainerCallback):
    """Moves clipping into the optimizer, for each run in which that gives the same result."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.norm = torch.zeros(())  # the Trainer takes this before a step, and logs it after

    def on_train_begin(self, args: Any, *_: Any, optimizer: Any, **__: Any) -> None:
        is_fused = type(unwrap(optimizer)) in FUSED_CLASSES.values()
        wanted = is_fused and (args.max_grad_norm or 0) > 0
        stand_in = self.clip if wanted and not _shows_only_its_shards(self.trainer) else None
        has_moved = _compat.replace_clipping(self.trainer, stand_in)
        if is_fused:  # the arguments decide, not a resumed checkpoint
            fuse(optimizer, max_grad_norm=args.max_grad_norm if has_moved else None)

    def clip(self, *_: Any) -> torch.Tensor:
        return self.norm

    def on_optimizer_step(self, *_: Any, optimizer: Any, **__: Any) -> None:
        if (norm := getattr(unwrap(optimizer), "grad_norm", None)) is not None:
            self.norm.copy_(norm)


def fuse_trainer(trainer: AnyTrainer, **options: Unpack[Options]) -> AnyTrainer:
    """Make a `Trainer` use the fused form of the optimizer that its arguments name, and return it.

    Learning rate, betas, epsilon, decay and `max_grad_norm` come from its `TrainingArguments`, as
    they are when a run starts. Clipping moves into the optimizer, except under FSDP1 and DeepSpeed.
    `options` are the other ones of `FusedAdam`.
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
    hides_its_ranks = inner.is_deepspeed_enabled or inner.is_fsdp_xla_enabled
    if hides_its_ranks and options.get("skip_nonfinite") and options.get("shard_group") is None:
        raise ValueError(
            "skip_nonfinite would see only this rank's gradients under DeepSpeed and XLA's FSDP; "
            "pass shard_group, the process group that they are split over"
        )
    if inner.optimizer_cls_and_kwargs:
        kind, arguments = inner.optimizer_cls_and_kwargs
        inner.optimizer_cls_and_kwargs = _fused(kind, arguments, options)
    else:
        # The Trainer asks for each run, so changed arguments and a search's trials are followed.
        fused = partial(_from_arguments, inner.get_optimizer_cls_and_kwargs, options)
        fused(inner.args, inner.model)
        inner.get_optimizer_cls_and_kwargs = fused
    inner.add_callback(_Clipping(inner))
    return trainer
