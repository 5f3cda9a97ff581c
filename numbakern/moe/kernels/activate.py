"""An activation between an expert's projections, and its derivative."""

from typing import NamedTuple

from ...codegen import (
    FLOAT32,
    LANES,
    Integers,
    Singles,
    Task,
    absolute,
    exists,
    fill,
    kernel,
    load,
    maximum,
    minimum,
    multiply_add,
    specialised,
    store,
    total,
    where,
)
from ...quantized.kernels.products import Matrices, matrix_at
from ..activations import Activation


class ActivateJob(NamedTuple):
    gate: Singles  # [rows, width], overwritten with the result
    up: Singles  # the same, or null
    width: int
    task_width: int  # a task is so much of one row
    limit: float


@specialised
def activate_kernel(activation: Activation) -> Task:
    pass_rate, shift = activation.pass_rate, activation.shift

    def activate(job: ActivateJob, task: int) -> None:
        row, part = divmod(task, (job.width + job.task_width - 1) // job.task_width)
        start = row * job.width + part * job.task_width
        stop = min(start + job.task_width, (row + 1) * job.width)
        for i in range(start, stop, LANES):
            gate = minimum(load(job.gate + i, stop - i), job.limit)
            hidden = gate * pass_rate(gate)[0]
            if exists(job.up):
                up = load(job.up + i, stop - i)
                hidden *= minimum(maximum(up, -job.limit), job.limit) + shift
            store(job.gate + i, hidden, stop - i)

    return activate


class ActivateBackJob(NamedTuple):
    gate: Singles  # [slots, I], overwritten with its gradient
    up: Singles  # the same, or null
    grad: Singles  # of the unweighted hidden values; overwritten with the weighted ones
    grad_stride: int
    slot_of: Integers  # [T, A]; a task is one choice
    weights: Singles  # [T, A]
    weight_grads: Singles  # [T, A]
    inner: int
    limit: float


@specialised
def activate_back_kernel(activation: Activation) -> Task:
    pass_rate, shift = activation.pass_rate, activation.shift

    def activate_back(job: ActivateBackJob, choice: int) -> None:
        slot, weight, weight_grad = job.slot_of[choice], job.weights[choice], fill(0.0, FLOAT32)
        for k in range(0, job.inner, LANES):
            i, count = slot * job.inner + k, job.inner - k
            grad = load(job.grad + (slot * job.grad_stride + k), count)
            raw_gate = load(job.gate + i, count)
            gate = minimum(raw_gate, job.limit)
            rate, slope = pass_rate(gate)
            hidden = gate * rate * weight
            if exists(job.up):
                up = load(job.up + i, count)
                up_grad = where(absolute(up) > job.limit, 0.0, grad * gate * rate * weight)
                store(job.up + i, up_grad, count)
                up = minimum(maximum(up, -job.limit), job.limit) + shift
                grad, hidden = grad * up, hidden * up
            store(job.grad + (slot * job.grad_stride + k), hidden, count)
            weight_grad = multiply_add(grad, gate * rate, weight_grad)
            gate_grad = grad * multiply_add(gate, slope, rate) * weight
            store(job.gate + i, where(raw_gate > job.limit, 0.0, gate_grad), count)
        job.weight_grads[choice] = total(weight_grad)

    return activate_back


class BiasBackJob(NamedTuple):
    grad: Singles  # [T, D]
    indices: Integers  # [T, A]; a task is one choice
    w2: Matrices
    weight_grads: Singles  # [T, A]
    experts: int
    chosen: int
    dim: int


@kernel
def bias_back_kernel(job: BiasBackJob, choice: int) -> None:
    """Add what the last projection's bias gives to a routing weight's gradient."""
    grad = job.grad + choice // job.chosen * job.dim
    bias = matrix_at(job.w2, job.indices[choice] % job.experts).bias
    lanes = fill(0.0, FLOAT32)
    for k in range(0, job.dim, LANES):
        lanes = multiply_add(load(grad + k, job.dim - k), load(bias + k, job.dim - k), lanes)
    job.weight_grads[choice] += total(lanes)
