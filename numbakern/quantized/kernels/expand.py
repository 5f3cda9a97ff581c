"""Rows of weights in any format, as floats: an embedding's look-up, and `dequantize`."""

from typing import NamedTuple

from ...codegen import INT8, Floats, Integers, Task, specialised, stack, store
from ..formats import WeightFormat
from .products import Matrices, matrix_at
from .spans import MAX_SPAN_BYTES, SPAN, span_finder, weights_reader


class ExpandJob(NamedTuple):
    weights: Matrices
    wanted: Integers  # one for each task. The rows of all the matrices are numbered through.
    out: Floats


@specialised
def expand_kernel(format: WeightFormat) -> Task:
    span_at, weights_of = span_finder(format), weights_reader(format)

    def expand(job: ExpandJob, task: int) -> int:
        how, wanted, spare = job.weights.reading[0], job.wanted[task], stack(INT8, MAX_SPAN_BYTES)
        layout = how.layout
        if not 0 <= wanted < how.matrices * layout.rows:
            return 1 + task
        number, row = divmod(wanted, layout.rows)
        matrix = matrix_at(job.weights, number)
        for k in range(0, layout.channels, SPAN):
            span = span_at(matrix, layout, row, k, spare)
            store(job.out + (task * layout.channels + k), weights_of(span), layout.channels - k)
        return 0

    return expand
