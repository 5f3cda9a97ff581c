"""What `arrays.adam_step` needs beside the rule: its checks, and vectors of an array."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload, register_jitable

from ..codegen import (
    Vector,
    address_of,
    column,
    elements,
    evaluator,
    inline,
    load,
    prefetch,
    row_of,
    store,
)
from ..runtime.array_types import FLOATS, check_array, check_number
from .rules.adam import adam
from .state.keepers import WIDTH
from .state.keys import is_reserved
from .step.runs import AHEAD
from .tracing.trace import trace

__all__ = ["TASK", "WIDTH", "adam_constants", "adam_update", "check", "read", "write"]

TASK = 1 << 14  # elements
_ARRAYS = ("param", "grad", "exp_avg", "exp_avg_sq")

_ADAM = trace(adam, {"lr": 0, "betas": (0, 0), "eps": 0}, is_reserved)
_constants, _elements = evaluator(_ADAM.update.constants), evaluator(_ADAM.update.elements)


@inline
def adam_constants(
    step: int, lr: float, beta1: float, beta2: float, eps: float, decay: float, decoupled: bool
) -> Any:
    """The hyperparameters go in the order in which the rule first reads them."""
    return _constants(((beta1, beta2, decay, decoupled, lr, eps), (step, False)))[0]


@inline
def adam_update(
    p: Vector, g: Vector, m: Vector, v: Vector, constants: Any
) -> tuple[Vector, Vector, Vector]:
    p, moments = _elements((constants, p, g, column((m, v), 2)))
    return p, row_of(moments, 0), row_of(moments, 1)


@inline
def read(array: np.ndarray, i: int) -> Vector:
    prefetch(elements(array) + (i + AHEAD), WIDTH)
    return load(elements(array) + i, array.size - i, WIDTH)


@inline
def write(array: np.ndarray, i: int, values: Vector) -> None:
    store(elements(array) + i, values, array.size - i)


def check(*arguments: Any) -> None:
    """In compiled code only."""


@overload(check, strict=False, jit_options={"fastmath": False})
def _check(param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, decay, decoupled):  # type: ignore[no-untyped-def]
    for name, kind in zip(_ARRAYS, (param, grad, exp_avg, exp_avg_sq), strict=True):
        check_array(name, kind, FLOATS if name == "param" else [param.dtype])
        if not kind.ndim:
            raise ValueError(f"{name} has no dimension; pass {name}.reshape(1)")
        if kind.ndim != param.ndim:
            raise ValueError(f"{name} has {kind.ndim} dimensions, but param has {param.ndim}")
        if name != "grad" and not kind.mutable:
            raise ValueError(f"{name} is read-only, but is updated in place; pass a writable array")
    numbers = {"step": step, "lr": lr, "beta1": beta1, "beta2": beta2, "eps": eps}
    for name, kind in (numbers | {"weight_decay": decay}).items():
        check_number(name, kind)
    if not isinstance(decoupled, (types.Boolean, types.Integer)):
        raise TypeError(f"decoupled must be True or False, but is {decoupled}")

    def check_values(  # type: ignore[no-untyped-def]
        param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, decay, decoupled
    ):
        if not step >= 1:
            raise ValueError("step counts from 1")
        if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
            raise ValueError("beta1 and beta2 must be at least 0, and less than 1")
        if not (lr >= 0 and eps >= 0 and decay >= 0):
            raise ValueError("lr, eps and weight_decay must be at least 0")
        if grad.shape != param.shape:
            raise ValueError("grad must have the shape of param")
        if exp_avg.shape != param.shape or exp_avg_sq.shape != param.shape:
            raise ValueError("exp_avg and exp_avg_sq must have the shape of param")
        orders = _orders(param) & _orders(grad) & _orders(exp_avg) & _orders(exp_avg_sq)
        if not orders:
            raise ValueError(
                "param, grad, exp_avg and exp_avg_sq must all be contiguous, in the same order; "
                "keep them as np.ascontiguousarray makes them"
            )
        starts = _start(param), _start(grad), _start(exp_avg), _start(exp_avg_sq)
        for i in range(4):
            for j in range(i):
                if abs(starts[i] - starts[j]) < param.size * param.itemsize:
                    raise ValueError(
                        "param, grad, exp_avg and exp_avg_sq share memory; give each its own"
                    )

    return check_values


@register_jitable
def _orders(array: np.ndarray) -> int:
    return (
        3 if array.size == 0 else int(array.flags.c_contiguous) + 2 * int(array.flags.f_contiguous)
    )


@inline
def _start(array: np.ndarray) -> int:
    return address_of(elements(array))
