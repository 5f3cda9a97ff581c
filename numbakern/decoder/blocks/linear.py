"""Linear layers. Those that read the same activations run side by side, in the same loops."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit, prange
from torch import Tensor
from torch.nn import functional

from ...codegen import (
    Bytes,
    Floats,
    Pointer,
    Table,
    Typed,
    View,
    inline,
    pointer,
    records_in,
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
from ...runtime.tensors import FLOAT_DTYPES, check, floats_of
from ..kernels.elements import gather
from ..planning import Planner, Room
from ..step import Step


class Linear(NamedTuple):
    """`weight` [out, in] is a `QuantizedWeight`, which also says how its inputs are rounded, or a
    float tensor. Layers that differ only in `rows` are parts of a fused one, and share its product.
    """

    weight: Tensor
    bias: Tensor | None = None
    low_rank: LowRank | None = None  # an adapter, unmerged
    rows: tuple[range, ...] = ()  # those that it gives, in this order, if not all

    @property
    def spans(self) -> tuple[range, ...]:
        return self.rows or (range(len(self.weight)),)

    @property
    def width(self) -> int:
        return sum(map(len, self.spans))

    def reference(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        y = functional.linear(x, self.weight.to(x.dtype), bias)
        if self.low_rank:
            a, b = (factor.to(x.dtype) for factor in self.low_rank)
            y = y + x @ a.T @ b
        return y[..., [row for span in self.rows for row in span]] if self.rows else y

    def of_expert(self, e: int) -> "Linear":
        """Of a stack."""
        weight, bias, term, _ = self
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
        elif weight.is_transposed:
            raise ValueError(f"{name}.weight is transposed; give it as [out, in]")
        orders = (getattr(weight, key, None) for key in ("row_order", "column_order"))
        if (self.rows or any(o is not None for o in orders)) and (
            len(shape) > 2 or not may_reorder
        ):
            raise ValueError(f"{name}.weight must have all its rows and columns, in order")
        if len(found := weight.shape) != len(shape) or 0 in found:
            raise ValueError(f"{name}.weight has shape {list(found)}, but needs {len(shape)} sizes")
        if self.rows:
            ends = (
                [end for span in self.rows for end in (span[0], span[-1])]
                if all(self.rows)
                else [-1]
            )
            if min(ends) < 0 or max(ends) >= found[0] or shape[0] not in (None, self.width):
                raise ValueError(f"{name}.rows must be {shape[0] or 'some'} of its {found[0]} rows")
            shape = None, shape[1]
        sizes = tuple(wanted or own for wanted, own in zip(shape, found, strict=True))
        check_stored((f"{name}.weight", f"{name}.scales", f"{name}.bias"), self.stored, sizes)
        if self.low_rank:
            check_low_rank(f"{name}.low_rank", self.low_rank, sizes)
        return (self.width, sizes[1]) if self.rows else sizes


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


def _order(weight: Tensor, name: str) -> np.ndarray | None:
    return None if (order := getattr(weight, name, None)) is None else order.numpy().copy()


def _project_whole(planner: Planner, x: Room, layers: list[tuple[Linear, Room]]) -> None:
    products: dict[Room, list[Projection]] = {}  # by their input
    packed: dict[tuple[Room, Form], Room] = {}
    reorders, terms, batches = [], [], one_matrix(rows := planner.rows)
    for layer, out in layers:
        weights, rounding, source, product = layer.stored, layer.rounding(planner), x, out
        width, channels = weights.shape
        if (order := _order(layer.weight, "column_order")) is not None:
            source = planner.room(channels)
            gather(planner, x, channels, order.argsort(), source, Typed())
        if packs := (key := (source, rounding.form(weights.format))) not in packed:
            packed[key] = planner.bytes(rows * key[1].row_bytes(channels))
        if (order := _order(layer.weight, "row_order")) is not None:
            weights, product = weights._replace(bias=None), planner.room(width)
            reorders.append((product, width, order, out, floats_of(layer.bias)))
        if layer.low_rank:
            term = Term.of(layer.low_rank).planned(planner.arena, rows)
            terms.append(Adapter(term, planner.floats(out)))
        [views] = for_products([weights], rounding, rows, dense_batches(rows))
        own = Projection(views, packs, packed[key], planner.floats(product))
        products.setdefault(source, []).append(own)
    for source, some in products.items():
        job = Projections(planner.floats(source), rows, batches, planner.table(*some), len(some))
        planner.call(projections, job)
    for reorder in reorders:
        gather(planner, *reorder)
    if terms:
        table = planner.table(*terms)
        planner.call(adapters, Adapters(planner.floats(x), batches, table, len(terms)))


def project(planner: Planner, x: Room, layers: Sequence[Linear], outs: Sequence[Room]) -> None:
    """Plan out = layer(x) for each."""
    wholes: dict[tuple[int, ...], tuple[Linear, Room]] = {}
    parts = []
    for layer, out in zip(layers, outs, strict=True):
        key, width = tuple(map(id, layer[:3])), len(layer.weight)
        if key not in wholes:
            wholes[key] = layer, planner.room(width) if layer.rows else out
        if wholes[key][1] is not out:
            order = np.concatenate([np.arange(r.start, r.stop, r.step) for r in layer.spans])
            parts.append((wholes[key][1], width, order, out, Typed()))
    _project_whole(planner, x, [*wholes.values()])
    for part in parts:
        gather(planner, *part)


def look_up(planner: Planner, embedding: Tensor, ids: Room, out: Room, count: int) -> None:
    """Plan out = embedding[ids], for ids that are known to be within it."""
    weights = Linear(embedding).stored
    rows = Matrices(*map(planner.keep, viewed(weights)))
    planner.each(expand_kernel(weights.format), ExpandJob(rows, ids, planner.floats(out)), count)
