"""Checking numpy arguments. Types are checked while Numba types a call, so that a wrong one costs
no compiling, and values in the compiled code.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload, register_jitable

from ..codegen import address_of, elements, inline

Array = np.ndarray
_ARRAYS = ("param", "grad", "exp_avg", "exp_avg_sq")
FLOATS = (types.float32, types.float64)


def check_array(name: str, kind: Any, dtypes: Sequence[Any], dims: int | None = None) -> None:
    if not isinstance(kind, types.Array):
        raise TypeError(f"{name} must be a numpy array, but is {kind}")
    if kind.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} has dtype {kind.dtype}; convert it to {wanted}")
    if dims not in (None, kind.ndim):
        raise ValueError(f"{name} has {kind.ndim} dimensions, but must have {dims}")


def check_number(name: str, kind: Any, is_whole: bool = False) -> None:
    if not isinstance(kind, types.Integer if is_whole else (types.Integer, types.Float)):
        raise TypeError(f"{name} must be {'an integer' if is_whole else 'a number'}, but is {kind}")


def check_adam(*arguments: Any) -> None:
    """In compiled code only."""


@overload(check_adam, strict=False, jit_options={"fastmath": False})
def _check_adam(param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, decay, decoupled):  # type: ignore[no-untyped-def]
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


def check_moe(*arguments: Any) -> None:
    """In compiled code only."""


@overload(check_moe, strict=False)
def _check_moe(x, gate, w1, w2, w3, scales1, scales2, scales3, top_k):  # type: ignore[no-untyped-def]
    floats = {"x": x, "gate": gate, "scales1": scales1, "scales2": scales2, "scales3": scales3}
    for name, kind in floats.items():
        check_array(name, kind, FLOATS, dims=2)
    for name, kind in {"w1": w1, "w2": w2, "w3": w3}.items():
        check_array(name, kind, [types.int8], dims=3)
    check_number("top_k", top_k, is_whole=True)

    def check_values(x, gate, w1, w2, w3, scales1, scales2, scales3, top_k):  # type: ignore[no-untyped-def]
        experts, inner, dim = w1.shape
        if w1.size == 0:
            raise ValueError("w1 must be [experts, inner, dim], each at least 1")
        if w3.shape != w1.shape or w2.shape != (experts, dim, inner):
            raise ValueError(
                "w1 and w3 must be [experts, inner, dim], and w2 [experts, dim, inner]"
            )
        if scales1.shape != (experts, inner) or scales3.shape != (experts, inner):
            raise ValueError("scales1 and scales3 must be [experts, inner], to go with w1")
        if scales2.shape != (experts, dim):
            raise ValueError("scales2 must be [experts, dim], to go with w2")
        if gate.shape != (experts, dim):
            raise ValueError("gate must be [experts, dim], to go with w1")
        if x.shape[1] != dim:
            raise ValueError("x must be [tokens, dim], to go with w1")
        if not 1 <= top_k <= experts:
            raise ValueError("top_k must be from 1 to the number of experts")
        if not (_has_rows(w1) and _has_rows(w2) and _has_rows(w3)):
            raise ValueError("w1, w2 and w3 are read in place, so each row must be contiguous")
        if not (_has_rows(scales1) and _has_rows(scales2) and _has_rows(scales3)):
            raise ValueError(
                "scales1, scales2 and scales3 are read in place, so each row must be contiguous"
            )
        if not gate.flags.c_contiguous:
            raise ValueError("gate is read in place; store np.ascontiguousarray(gate)")

    return check_values


@inline
def _has_rows(array: Array) -> bool:
    return array.shape[-1] == 1 or array.strides[-1] == array.itemsize
