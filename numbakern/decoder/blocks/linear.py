"""Linear layers. Those that read the same activations run side by side, in the same loops."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit, prange
from torch import Tensor
from torch.nn import functional

from ...codegen import (
    LANES,
    Bytes,
    Floats,
    Integers,
    Pointer,
    Singles,
    Table,
    Typed,
    View,
    exists,
    inline,
    kernel,
    load,
    pointer,
    records_in,
    store,
    threaded,
)
from ...quantized.formats import FLOAT_FORMATS, INT8
from ...quantized.kernels.expand import ExpandJob, expand_kernel
from ...quantized.kernels.low_rank import Rows
from ...quantized.kernels.products import Matrices, Slots, Weights
from ...quantized.low_rank import LowRank, Term, check_low_rank
from ...quantized.planning import Form, Rounding, dense_batches, for_products, one_matrix, viewed
from ...quantized.stored import Stored, check_stored
from ...quantized.tasks import (
    add_term,
    dense_slots,
    matrices,
    multiply,
    pack,
    packing_tasks,
    product_tasks,
)
from ...quantized.tensor import QuantizedWeight
from ...quantized.weights import is_int8
from ...runtime.tensors import FLOAT_DTYPES, FORMATS, check, floats_of
from ..planning import Logits, Planner, Room
from ..step import Step


class Linear(NamedTuple):
    """`weight` [out, in] is a `QuantizedWeight`, which also says how its inputs are rounded, or a
    float tensor.
    """

    weight: Tensor
    bias: Tensor | None = None
    low_rank: LowRank | None = None  # an adapter, unmerged

    def reference(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        y = functional.linear(x, self.weight.to(x.dtype), bias)
        if self.low_rank:
            a, b = (factor.to(x.dtype) for factor in self.low_rank)
            y = y + x @ a.T @ b
        return y

    def of_expert(self, e: int) -> "Linear":
        """Of a stack."""
        weight, bias, term = self
        term = term and LowRank(term.a[e], term.b[e])
        return Linear(weight[e], None if bias is None else bias[e], term)

    @property
    def stored(self) -> Stored:
        if isinstance(self.weight, QuantizedWeight):
            return self.weight.stored._replace(bias=self.bias)
        return Stored(FLOAT_FORMATS[self.weight.dtype], (self.weight,), bias=self.bias)

    def rounding(self, planner: Planner) -> Rounding:
        wish = getattr(self.weight, "activation_dtype", None)
        return Rounding(planner.dtype.itemsize, is_int8(wish, self.stored.format is not INT8))

    def check(self, name: str, *shape: int | None, may_reorder: bool = True) -> tuple[int, ...]:
        """Returns its shape. None stands for any size."""
        weight = self.weight
        if not isinstance(weight, QuantizedWeight):
            check(f"{name}.weight", weight, FLOAT_DTYPES)
        elif weight.is_transposed or weight.column_order is not None:
            raise ValueError(f"{name}.weight is transposed, or its columns are in another order")
        elif weight.row_order is not None and not may_reorder:
            raise ValueError(f"{name}.weight must have its rows in order")
        if len(found := weight.shape) != len(shape) or 0 in found:
            raise ValueError(f"{name}.weight has shape {list(found)}, but needs {len(shape)} sizes")
        sizes = tuple(wanted or own for wanted, own in zip(shape, found, strict=True))
        check_stored((f"{name}.weight", f"{name}.scales", f"{name}.bias"), self.stored, sizes)
        if self.low_rank:
            check_low_rank(f"{name}.low_rank", self.low_rank, sizes)
        return sizes


class Projection(NamedTuple):
    weights: Weights
    packs: bool  # unless an earlier one has packed the same form
    packed: Bytes
    out: Floats


class Projections(NamedTuple):
    x: Floats
    rows: int
    batches: Table
    layers: Table  # each a `Projection`
    layer_count: int


@inline
def _multiply(layers: Pointer, slots: Slots, task: int) -> None:
    """The layers' tasks are numbered through."""
    while task >= product_tasks(matrices(layers[0].weights), slots):
        task, layers = task - product_tasks(matrices(layers[0].weights), slots), layers + 1
    multiply(matrices(layers[0].weights), slots, layers[0].packed, layers[0].out, task)


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def projections(_: int, job_at: int) -> int:
    x, rows, batches, table, count = pointer(job_at, Projections)[0]
    layers, slots, tasks = records_in(table, Projection), dense_slots(batches), 0
    for number in range(count):
        w, packed = matrices(layers[number].weights), layers[number].packed
        for task in prange(packing_tasks(w, rows) * layers[number].packs):
            pack(x, w, packed, task)
        tasks += product_tasks(w, slots)
    for task in prange(tasks):
        _multiply(layers, slots, task)
    return 0


class Adapter(NamedTuple):
    term: Term
    out: Floats


class Adapters(NamedTuple):
    x: Floats
    batches: Table
    terms: Table  # each an `Adapter`
    term_count: int


@inline
def _adapt(x: Floats, adapter: Adapter, slots: Slots, scratch: View, batch: int) -> None:
    term, out = adapter
    add_term(term, slots, Rows(x, term.a.width), Rows(out, term.b.width), scratch, batch)


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def adapters(step_at: int, job_at: int) -> int:
    x, batches, table, count = pointer(job_at, Adapters)[0]
    terms, slots = records_in(table, Adapter), dense_slots(batches)
    scratch = pointer(step_at, Step)[0].scratch
    for task in prange(count * slots.batch_count):
        _adapt(x, terms[task % count], slots, scratch, task // count)
    return 0


class ReorderJob(NamedTuple):
    """out = source[:, order] + bias"""

    source: Singles  # [rows, width]
    order: Integers
    bias: Floats  # or null
    out: Singles
    width: int


@kernel
def reorder_kernel(job: ReorderJob, row: int) -> None:
    source, out = job.source + row * job.width, job.out + row * job.width
    for i in range(job.width):
        out[i] = source[job.order[i]]
    for k in range(0, job.width if exists(job.bias) else 0, LANES):
        left = job.width - k
        store(out + k, load(out + k, left) + load(job.bias + k, left), left)


def _floats(planner: Planner, out: Room) -> Typed:
    return Typed(out, FORMATS[planner.dtype]) if isinstance(out, Logits) else out.floats


def project(
    planner: Planner, x: Room, layers: Sequence[Linear], outs: Sequence[Room], rows: int = 0
) -> None:
    """Plan out = layer(x) for each, on the first `rows` of x, which by default are all."""
    rows, products, reorders, terms = rows or planner.rows, [], [], []
    packed: dict[Form, Room] = {}
    for layer, out in zip(layers, outs, strict=True):
        weights, rounding, product = layer.stored, layer.rounding(planner), out
        width, channels = weights.shape
        if packs := (form := rounding.form(weights.format)) not in packed:
            packed[form] = planner.bytes(rows * form.row_bytes(channels))
        if (order := getattr(layer.weight, "row_order", None)) is not None:
            weights, product = weights._replace(bias=None), planner.room(width, rows)
            places = planner.keep(np.array(order.numpy(), np.int64))
            reorders.append(ReorderJob(product, places, floats_of(layer.bias), out, width))
        if layer.low_rank:
            term = Term.of(layer.low_rank).planned(planner.arena, rows)
            terms.append(Adapter(term, _floats(planner, out)))
        [views] = for_products([weights], rounding, rows, dense_batches(rows))
        products.append(Projection(views, packs, packed[form], _floats(planner, product)))
    batches = one_matrix(rows)
    table = planner.table(*products)
    planner.call(projections, Projections(x.floats, rows, batches, table, len(products)))
    for job in reorders:
        planner.each(reorder_kernel, job, rows)
    if terms:
        planner.call(adapters, Adapters(x.floats, batches, planner.table(*terms), len(terms)))


def look_up(planner: Planner, embedding: Tensor, ids: Room, out: Room) -> None:
    """Plan out = embedding[ids], for ids that are known to be within it."""
    weights = Linear(embedding).stored
    rows = Matrices(*map(planner.keep, viewed(weights)))
    planner.each(expand_kernel(weights.format), ExpandJob(rows, ids, out.floats), planner.rows)
