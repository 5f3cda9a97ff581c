"""`fuse`, which turns an optimizer that someone else built into one of ours."""

from typing import Any, TypeVar, Unpack

from ._compat import change_class, is_schedulers_wrapper, is_wrapper
from .base import FusedOptimizer
from .options import Options, chosen, guard
from .rules.adagrad import FusedAdagrad
from .rules.adam import FusedAdam, FusedAdamW
from .rules.rmsprop import FusedRMSprop
from .rules.sgd import FusedSGD
from .rules.sparse_adam import FusedSparseAdam

Optimizer = TypeVar("Optimizer")
FUSED_CLASSES: dict[type, Any] = {
    ours._torch_class: ours
    for ours in (FusedAdam, FusedAdamW, FusedSGD, FusedAdagrad, FusedRMSprop, FusedSparseAdam)
}


def unwrap(optimizer: Any) -> Any:
    """The optimizer inside any wrappers of accelerate, Lightning and Fabric."""
    while is_wrapper(optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def fuse(optimizer: Optimizer, **options: Unpack[Options]) -> Optimizer:
    """Turn torch's Adam, AdamW, SparseAdam, SGD, Adagrad or RMSprop into the fused one, in place.

    It is returned, and its state, groups, hooks and schedulers carry on. `options` are those of
    `FusedAdam`, and replace any that it has. Any other optimizer, a subclass of those too, raises
    TypeError.

    >>> import torch
    >>> type(fuse(torch.optim.AdamW(torch.nn.Linear(2, 2).parameters()))).__name__
    'FusedAdamW'
    """
    inner = unwrap(optimizer)
    if not isinstance(inner, FusedOptimizer) and type(inner) not in FUSED_CLASSES:
        raise TypeError(
            f"cannot fuse {type(inner).__name__}: only torch.optim's own Adam, AdamW, SparseAdam, "
            "SGD, Adagrad and RMSprop have a fused update; keep using it as it is, or write its "
            "rule with numbakern.lang"
        )
    patched = vars(inner).get("step")
    if patched and type(inner) in FUSED_CLASSES and not is_schedulers_wrapper(patched):
        raise TypeError("something has replaced this optimizer's step; call fuse before it does")
    chosen(options)
    guard([{**group, **options} for group in inner.param_groups])
    rule = FUSED_CLASSES.get(type(inner), type(inner))._new_rule()
    for group in inner.param_groups:
        rule.update({**group, **options})  # it may refuse an option

    if type(inner) in FUSED_CLASSES:
        change_class(inner, FUSED_CLASSES[type(inner)], optimizer)
    for values in (inner.defaults, *inner.param_groups):
        for name in options:
            values.pop(name, None)
    inner._adopt(options)
    return optimizer
