"""Rows of weights in any format, as floats: an embedding's look-up, and `dequantize`."""

from typing import NamedTuple

from ...codegen import INT8, Floats, Integers, Task, specialised, stack, store
from ..formats import WeightFormat
from .products import Matrices
from .spans import MAX_SPAN_BYTES, SPAN, span_finder, weights_reader


class ExpandJob(NamedTuple):
    weights: Matrices
    total_rows: int  # of all the matrices, which are numbered through
    wanted: Integers  # one for each task
    out: Floats


@specialised
def expand_kernel(format: WeightFormat) -> Task:
    span_at, weights_of = span_finder(format), weights_reader(format)

    def expand(job: ExpandJob, task: int) -> int:
        layout, wanted, spare = job.weights.layout, job.wanted[task], stack(INT8, MAX_SPAN_BYTES)
        if not 0 <= wanted < job.total_rows:
            return 1 + task
        matrix, row = divmod(wanted, layout.rows)
        for k in range(0, layout.channels, SPAN):
            span = span_at(job.weights.each[matrix], layout, row, k, spare)
            store(job.out + (task * layout.channels + k), weights_of(span), layout.channels - k)
        return 0

    return expand
