"""One parameter at a time, through copies of whatever the kernel cannot use as it lies.

It is right for any layout and overlap.
"""

import torch

from ...runtime.tensors import is_dense
from ..sparse import gradients
from ..sparse.tables import Tables, compile_for_tables
from ..state.layout import same_order
from .batch import Batch, Numbers, compile_for
from .members import KernelWork


def prepare(work: KernelWork) -> None:
    """Do now whatever could fail."""
    if work.variant.is_sparse:
        gradients.rows_of(work.member.name, work.grad)
        gradients.check_indices(work.member.name, work.grad)
        compile_for_tables(work.variant)
    else:
        compile_for(work.variant)


def update(work: KernelWork, numbers: Numbers) -> None:
    param, grad, state = work.param.detach(), work.grad.detach(), work.state
    if work.needs_rows:
        param = param.resolve_neg().contiguous()
        state = {key: tensor.contiguous() for key, tensor in state.items()}
    elif not is_dense(param) or param.is_neg():
        param = torch.empty_like(param).copy_(param)

    if work.variant.is_sparse:
        tables = Tables(work.variant, [work.entry(param, grad, state)])
        indices, values = gradients.rows_of(work.member.name, grad)
        tables.take([gradients.Rows(indices.clone(), values.clone())])  # they may be the weights
        tables.update(numbers)
    else:
        is_aliased = grad.untyped_storage().data_ptr() == param.untyped_storage().data_ptr()
        if not same_order(param, grad) or grad.is_neg() or is_aliased:
            grad = torch.empty_like(param, dtype=grad.dtype).copy_(grad)
        Batch(work.variant, [work.entry(param, grad, state)]).update(numbers)

    for original, used in zip(
        (work.param, *work.state.values()), (param, *state.values()), strict=True
    ):
        if used.data_ptr() != original.data_ptr():
            original.detach().copy_(used)
