"""Qwen4's table of n-grams, whose rows each residual stream takes in through a gate."""

from math import copysign, exp, prod, sqrt
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...codegen import (
    FLOAT32,
    INT64,
    LANES,
    Integers,
    Singles,
    fill,
    kernel,
    load,
    multiply_add,
    pointer,
    store,
    total,
)
from ...quantized.stored import check_rows
from ..cache import State
from ..kernels.elements import added, apply, masked
from ..planning import Planner
from ..reference import Context
from ..states.recurrent import Recurrent, next_state, state_at
from ..step import Sequences, is_hidden
from .convolution import Convolution
from .linear import Linear, look_up, project
from .norm import Norm, Stream
from .streams import plan_sum

if TYPE_CHECKING:
    from ..description import Description

LEAST_OVERLAP = 1e-6


class LastTokens(Recurrent):
    """int64 [batch, n - 1], the oldest first. Each is its id less the end's, so 0 is an end."""

    def __init__(self, batch: int, count: int, end: int) -> None:
        super().__init__(batch, count, dtype=torch.int64)
        self.end = end


class HashJob(NamedTuple):
    sequences: Sequences
    last: int  # the state's word
    ids: Integers
    multipliers: Integers
    sizes: Integers
    starts: Integers
    out: Integers  # [rows, heads]
    longest: int  # n-gram
    heads: int  # for each length
    end: int


@kernel
def hash_kernel(job: HashJob, number: int) -> None:
    sequence, kept = job.sequences.each[number], job.longest - 1
    last = pointer(state_at(sequence, job.last), INT64)
    for token in range(sequence.tokens):
        row = sequence.first_row + token
        own = job.end if is_hidden(sequence, token) else job.ids[row]
        mixed, has_ended = own * job.multipliers[0], False
        for back in range(1, job.longest):
            has_ended = has_ended or last[kept - back] == 0
            mixed ^= (job.end + (0 if has_ended else last[kept - back])) * job.multipliers[back]
            for head in range((back - 1) * job.heads, back * job.heads):
                place = mixed % max(job.sizes[head], 1) + job.starts[head]
                job.out[row * kept * job.heads + head] = place
        for i in range(kept):
            last[i] = last[i + 1] if i + 1 < kept else own - job.end


class AdmitJob(NamedTuple):
    queries: Singles  # [rows, streams, width]
    keys: Singles  # the same; overwritten with each stream's share of the value
    values: Singles  # [rows, width]
    streams: int
    width: int


@kernel
def admit_kernel(job: AdmitJob, task: int) -> None:
    width, sums = job.width, fill(0.0, FLOAT32)
    query, key = job.queries + task * width, job.keys + task * width
    for k in range(0, width, LANES):
        sums = multiply_add(load(query + k, width - k), load(key + k, width - k), sums)
    overlap = total(sums) / sqrt(width)
    root = copysign(sqrt(max(abs(overlap), LEAST_OVERLAP)), overlap) if overlap else 0.0
    value, share = job.values + task // job.streams * width, 1 / (1 + exp(-root))
    for k in range(0, width, LANES):
        store(key + k, load(value + k, width - k) * share, width - k)


class NGrams(NamedTuple):
    """A block. Each head hashes a token and those before it, up to an end, into its own rows."""

    table: Tensor  # [rows, width], or a stack whose rows are numbered through
    multipliers: Tensor  # int64 [n]: of a token, the one before, and so on
    sizes: Tensor  # int64 [heads]: how many rows each has. The first ones are for 2-grams.
    starts: Tensor
    end: int  # the id of the token that ends a text
    key: Linear  # from all heads' rows
    value: Linear
    query_norm: Norm  # of each stream, as are the next two
    key_norm: Norm
    value_norm: Norm
    convolution: Convolution

    def _places(self, context: Context) -> Tensor:
        ids = torch.where(context.mask, context.ids, self.end)
        mixed, earlier, hashes = ids * self.multipliers[0], ids, []
        has_ended = torch.zeros_like(context.mask)
        for multiplier in self.multipliers[1:]:
            earlier = functional.pad(earlier, (1, -1), value=self.end)
            has_ended |= earlier == self.end
            hashes.append(mixed := mixed ^ torch.where(has_ended, self.end, earlier) * multiplier)
        each = torch.stack(hashes, -1).repeat_interleave(len(self.sizes) // len(hashes), -1)
        return each % self.sizes + self.starts

    def reference(self, x: Tensor, context: Context) -> Tensor:
        table = self.table if self.table.dim() == 2 else (self.table * 1).flatten(0, 1)
        found = functional.embedding(self._places(context), table).to(x.dtype).flatten(-2)
        keys, dim = self.key_norm.reference(self.key.reference(found)), context.model.dim
        overlap = (keys * self.query_norm.reference(x)).unflatten(-1, (-1, dim)).sum(-1) / dim**0.5
        shares = (overlap.abs().clamp(min=LEAST_OVERLAP).sqrt() * overlap.sign()).sigmoid()
        values = (shares[..., None] * self.value.reference(found)[..., None, :]).flatten(-2)
        values = values * context.mask[..., None]
        return x + values + self.convolution.reference(self.value_norm.reference(values))

    def check(self, name: str, model: "Description") -> None:
        shape = [None] * max(self.table.dim(), 2)
        *rows, width = Linear(self.table).check(f"{name}.table", *shape[:3], may_reorder=False)
        longest, heads, size = (
            self.multipliers.numel(),
            self.sizes.numel(),
            model.streams * model.dim,
        )
        for part, count in (("multipliers", longest), ("sizes", heads), ("starts", heads)):
            check_rows(f"{name}.{part}", getattr(self, part), (torch.int64,), (count,))
        if longest < 2 or not heads or heads % (longest - 1):
            raise ValueError(f"{name} needs two multipliers or more, and heads for each length")
        ends = zip(self.starts.tolist(), self.sizes.tolist(), strict=True)
        if not all(0 <= start < start + count <= prod(rows) for start, count in ends):
            raise ValueError(
                f"{name}.starts and .sizes must lie within the table's {prod(rows)} rows"
            )
        self.key.check(f"{name}.key", size, heads * width)
        self.value.check(f"{name}.value", model.dim, heads * width)
        for part in ("query_norm", "key_norm", "value_norm"):
            getattr(self, part).check(f"{name}.{part}", size, run=model.dim)
        self.convolution.check(f"{name}.convolution", size)

    def states(self, model: "Description", batch: int, dtype: torch.dtype) -> list[State]:
        last = LastTokens(batch, len(self.multipliers) - 1, self.end)
        return [last, self.convolution.state(batch)]

    def plan(self, planner: Planner, model: "Description", stream: Stream) -> Stream:
        rows, heads, size = planner.rows, len(self.sizes), model.streams * model.dim
        job = HashJob(
            sequences=planner.sequences,
            last=next_state(planner),
            ids=planner.ids,
            multipliers=self.multipliers.data_ptr(),
            sizes=self.sizes.data_ptr(),
            starts=self.starts.data_ptr(),
            out=(places := planner.room(2 * heads)),
            longest=len(self.multipliers),
            heads=heads // (len(self.multipliers) - 1),
            end=self.end,
        )
        planner.each(hash_kernel, job, planner.shape.sequences)
        found, keys, values = map(planner.room, (heads * self.table.shape[-1], size, model.dim))
        look_up(planner, self.table, places, found, rows * heads)
        project(planner, found, (self.key, self.value), (keys, values))
        self.key_norm.plan(planner, keys, keys, rows * size)
        queries = plan_sum(planner, stream, self.query_norm)
        admit = AdmitJob(queries, keys, values, model.streams, model.dim)
        planner.each(admit_kernel, admit, rows * model.streams)
        apply(planner, added, stream.total, admitted := masked(planner, keys, size), rows * size)
        self.value_norm.plan(planner, admitted, admitted, rows * size)
        apply(planner, added, stream.total, self.convolution.plan(planner, admitted), rows * size)
        return stream._replace(kept=stream.total, gain=0.0, has_shares=False)
