"""`adam_step`: four arrays as the one tensor of a `fused_step`."""

import numpy as np
import torch
from numba import njit

from ..codegen import (
    FLOAT32,
    INT64,
    Format,
    Kernel,
    address_of,
    calls_threaded,
    elements,
    put,
    records_in,
    stack,
)
from ..codegen.records import words_in
from ..optim.loops import ENTRY_WORDS, Dense, fused_step
from ..optim.options import precision
from ..optim.rules.adam import adam
from ..optim.state.keys import is_reserved
from ..optim.state.layout import storage
from ..optim.step.batch import task_elements
from ..optim.step.kernels import update_kernel
from ..optim.step.members import variant
from ..optim.step.runs import Entry
from ..optim.tracing.trace import trace
from ..runtime.threads import team_size
from .addresses import by_dtype
from .checks import check_adam

Array = np.ndarray
_PLAN_WORDS = words_in(Dense)


def _update_kernel(format: Format) -> Kernel:
    dtype = torch.float32 if format == FLOAT32 else torch.float64
    update = trace(adam, {"lr": 0, "betas": (0, 0), "eps": 0}, is_reserved).update
    return update_kernel(variant(update, dtype, dtype, storage(dtype, precision({}))))


_update_for = by_dtype("adam", _update_kernel)


@calls_threaded
@njit(parallel=True, fastmath=True, nogil=True)
def adam_step(
    param: Array,
    grad: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    step: int,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled: bool = False,
) -> None:
    """One step of `torch.optim.Adam`, or if `decoupled` of AdamW, in place. `step` counts from 1.

    The arrays are all float32 or all float64, of one shape, contiguous in the same order, and apart
    in memory. Anything else raises TypeError or ValueError, and changes nothing.

    >>> param, m, v = np.ones(3), np.zeros(3), np.zeros(3)
    >>> adam_step(param, np.ones(3), m, v, step=1, lr=0.1)
    >>> param
    array([0.9, 0.9, 0.9])
    """
    check_adam(
        param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, weight_decay, decoupled
    )
    slots, steps_done = stack(INT64, 2), stack(FLOAT32, 1)
    slots[0], slots[1] = address_of(elements(exp_avg)), address_of(elements(exp_avg_sq))
    steps_done[0] = step - 1
    tensor, plan = np.empty(ENTRY_WORDS, np.int64), np.empty(_PLAN_WORDS, np.int64)
    entry = Entry(
        param=address_of(elements(param)),
        grad=address_of(elements(grad)),
        master=0,
        average=0,
        slots=slots,
        step=steps_done,
        size=param.size,
        width=param.size,
        is_new=False,
        noise_key=0,
        noise_start=0,
        start=0,
    )
    share = task_elements(param.size, team_size())
    dense = Dense(_update_for(param), param.itemsize, grad.itemsize, param.size, share)
    put(records_in(tensor, Entry), entry)
    put(records_in(plan, Dense), dense)
    # As `batch.numbers`: no clipping, no average, and then in the order that the rule reads.
    numbers = np.empty(8)
    numbers[0], numbers[1], numbers[2], numbers[3] = 1, 0, beta1, beta2
    numbers[4], numbers[5], numbers[6], numbers[7] = weight_decay, decoupled, lr, eps
    fused_step(tensor, numbers, plan)
