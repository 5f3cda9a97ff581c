"""`fuse`, which turns an optimizer that someone else built into one of ours."""

import weakref
from functools import wraps
from typing import Any, TypeVar, Unpack

from .adagrad import FusedAdagrad
from .adam import FusedAdam, FusedAdamW
from .base import FusedOptimizer
from .options import Options, chosen, guard
from .sgd import FusedSGD

Optimizer = TypeVar("Optimizer")
FUSED_CLASSES = {
    ours._torch_class: ours for ours in (FusedAdam, FusedAdamW, FusedSGD, FusedAdagrad)
}


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside accelerate's wrapper."""
    while any(kind.__name__ == "AcceleratedOptimizer" for kind in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer


def _follow_class(optimizer: Any) -> None:
    """Replace a scheduler's wrapper of `step`, which is tied to the old class's."""
    reference = weakref.ref(optimizer)

    @wraps(type(optimizer).step)
    def step(*args: Any, **kwargs: Any) -> Any:
        optimizer = reference()
        assert optimizer is not None
        optimizer._opt_called = True
        return type(optimizer).step(optimizer, *args, **kwargs)

    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    optimizer.step = step


def fuse(optimizer: Optimizer, **options: Unpack[Options]) -> Optimizer:
    """Turn torch's Adam, AdamW, SGD or Adagrad into the fused one, in place, and return it.

    State, groups, hooks and schedulers carry on. `options` are those of `FusedAdam`, and replace
    any that the optimizer has. Any other optimizer, a subclass of those too, raises TypeError.

    >>> import torch
    >>> type(fuse(torch.optim.AdamW(torch.nn.Linear(2, 2).parameters()))).__name__
    'FusedAdamW'
    """
    inner = unwrap(optimizer)
    if not isinstance(inner, FusedOptimizer) and type(inner) not in FUSED_CLASSES:
        raise TypeError(
            f"cannot fuse {type(inner).__name__}: only torch.optim's own Adam, AdamW, SGD and "
            "Adagrad have a fused update, so keep using it as it is"
        )
    patched = vars(inner).get("step")
    if patched and type(inner) in FUSED_CLASSES and not hasattr(patched, "_wrapped_by_lr_sched"):
        raise TypeError("something has replaced this optimizer's step; call fuse before it does")
    chosen(options)
    guard([{**group, **options} for group in inner.param_groups])

    if type(inner) in FUSED_CLASSES:
        inner.__class__ = FUSED_CLASSES[type(inner)]
        inner._patch_step_function()
        # torch's fused=True has promised GradScaler to unscale by itself, which we leave to it.
        vars(inner).pop("_step_supports_amp_scaling", None)
        if patched:
            _follow_class(inner)
        if hasattr(optimizer, "_optimizer_patched_step_method"):  # accelerate's, under a scaler
            _rewrap_for_accelerate(optimizer, inner)
    for values in (inner.defaults, *inner.param_groups):
        for name in options:
            values.pop(name, None)
    inner._adopt(options)
    return optimizer


def _rewrap_for_accelerate(wrapper: Any, inner: Any) -> None:
    from accelerate.optimizer import patch_optimizer_step

    wrapper._optimizer_original_step_method = inner.step
    wrapper._optimizer_patched_step_method = patch_optimizer_step(wrapper, inner.step)
