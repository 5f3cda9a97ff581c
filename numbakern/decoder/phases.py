"""From a checked description to one program, for one shape of call."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from ..codegen import FLOAT32, Late, Typed
from ..codegen.records import record_type, size_of
from ..moe.adapters import Terms
from ..moe.experts import Projections
from ..moe.phases import Call, add_activation, add_experts, add_sorting
from ..moe.routing import Router, add_logits, add_routing
from ..quantized.formats import INT8
from ..quantized.kernels.expand import ExpandJob, expand_kernel
from ..quantized.kernels.low_rank import Rows
from ..quantized.low_rank import Term, add_narrowing, add_widening, singles
from ..quantized.phases import Rounding, add_packing, add_product, one_matrix
from ..quantized.stored import describe
from ..quantized.weights import is_int8
from ..runtime.program import Program, Runner
from ..runtime.tensors import FORMATS, floats_of, typed
from .checks import row_order, stored
from .description import Attention, Description, FeedForward, Linear, Mixture, Norm, Turns
from .kernels import decoding, prompts, rotary, stream
from .kernels.heads import AttendJob, Heads, Shelf

MAX_DECODED_TOKENS = 4  # of a sequence; more share their keys in the prompt kernel
_NO_WINDOW = (1 << 31) - 1
_SHELF_BYTES = size_of(record_type(Shelf))


class Shape(NamedTuple):
    batch: int
    tokens: int  # of each sequence
    kept: int  # how many of the last of them get logits
    splits: int
    cache_dtype: torch.dtype


class _Order(NamedTuple):
    place: int


def _singles(address: Late) -> Typed:
    return Typed(address, FLOAT32)


def _router(layer: Linear, chosen: int = 1, renormalize: bool = True) -> Router:
    return Router(stored(layer).codes[0], stored(layer).scales[0], chosen, renormalize)


def _term(layer: Linear) -> Term | None:
    return Term.of(layer.low_rank) if layer.low_rank else None


class _Builder:
    """Each method adds phases. Activations are float32 [rows, ...] in the arena."""

    def __init__(self, model: Description, shape: Shape) -> None:
        self.model, self.shape, self.program = model, shape, Program()
        self.rows, self.dim = shape.batch * shape.tokens, model.embedding.shape[1]
        (
            self.ids,
            self.positions,
            self.mask,
            self.mask_stride,
            self.shelves,
            self.past,
            self.logits,
        ) = self.program.arguments(7)
        self.turns, self.slots = self.room(model.head_dim), one_matrix(self.program, self.rows)

    def room(self, width: int) -> Late:
        return self.program.room(4 * self.rows * width)

    def rounding(self, layer: Linear) -> Rounding:
        wish = getattr(layer.weight, "activation_dtype", None)
        return Rounding(self.model.dtype.itemsize, is_int8(wish, stored(layer).format is not INT8))

    def linears(self, x: Late, *layers: Linear, out: Late | None = None) -> list[Late]:
        """Projections of the same x, side by side. A single one may be given its `out`."""
        program, width = self.program, layers[0].weight.shape[1]
        forms = [self.rounding(layer).form(stored(layer).format) for layer in layers]
        packed = {
            form: add_packing(program, form, _singles(x), self.rows, width, waits=not number)
            for number, form in enumerate(dict.fromkeys(forms))
        }
        results = [out or self.room(len(layer.weight)) for layer in layers]
        reorderings = []
        for number, (layer, form, result) in enumerate(zip(layers, forms, results, strict=True)):
            weights, target = stored(layer), result
            if (order := row_order(layer)) is not None:
                weights, target = weights._replace(bias=None), self.room(len(order))
                table = program.table(_Order(np.array(order.tolist())))  # type: ignore[arg-type]
                reorderings.append(
                    stream.ReorderJob(target, table, floats_of(layer.bias), result, len(order))
                )
            add_product(
                program, weights, self.slots, packed[form], _singles(target), self.rows, not number
            )
        for number, job in enumerate(reorderings):
            program.add(stream.reorder_kernel, job, self.rows, waits=not number)
        self.low_rank(x, self.rows, layers, map(_singles, results))
        return results

    def low_rank(self, x: Late, rows: int, layers: Iterable[Linear], outs: Iterable[Typed]) -> None:
        """Add to the results of those layers that have such a term."""
        program, pairs = self.program, zip(map(_term, layers), outs, strict=True)
        slots = self.slots if rows == self.rows else one_matrix(program, rows)
        terms = [
            (
                term.b,
                add_narrowing(program, term.a, slots, rows, singles(x, term.a.width), waits=False),
                out,
            )
            for term, out in pairs
            if term
        ]
        for number, (b, thin, out) in enumerate(terms):
            add_widening(program, b, slots, thin, Rows(out, b.width), waits=not number)

    def norm_job(self, layer: Norm, values: Late, out: Late) -> stream.NormJob:
        return stream.NormJob(
            stream=values,
            kept=0,
            change=values,
            gain=1.0,
            weight=floats_of(layer.weight),
            eps=layer.eps,
            out=out,
            out_gain=1.0,
            width=len(layer.weight),
            last=1,
            of_each=1,
        )

    def attention(self, layer: Attention, x: Late, out: Late, number: int) -> None:
        program, shape, width = self.program, self.shape, self.model.head_dim
        queries, keys, values = self.linears(x, layer.query, layer.key, layer.value)
        query_heads, key_heads = (len(part.weight) // width for part in (layer.query, layer.key))
        for norm, at, count in (
            (layer.query_norm, queries, query_heads),
            (layer.key_norm, keys, key_heads),
        ):
            if norm:
                runs = self.rows * count * width // len(norm.weight)
                program.add(stream.norm_kernel, self.norm_job(norm, at, at), runs)
        heads = Heads(
            queries=queries,
            shelf=self.shelves + number * _SHELF_BYTES,
            past=self.past,  # type: ignore[arg-type]
            tokens=shape.tokens,
            key_heads=key_heads,
            group=query_heads // key_heads,
        )
        scale, format = (
            width**-0.5 if layer.scale is None else layer.scale,
            FORMATS[shape.cache_dtype],
        )
        turning = rotary.RotateJob(heads, keys, values, self.turns, half=width // 2, scale=scale)
        program.add(rotary.rotate_kernel(format, self.model.rotates_neighbours), turning, self.rows)

        is_decoding, mixed = shape.tokens <= MAX_DECODED_TOKENS, self.room(query_heads * width)
        job = AttendJob(
            heads=heads,
            window=min(layer.window or _NO_WINDOW, _NO_WINDOW),
            mask=self.mask,
            mask_stride=self.mask_stride,  # type: ignore[arg-type]
            sinks=floats_of(layer.sinks),
            out=mixed,
            splits=shape.splits,
            partials=self.room(is_decoding * shape.splits * query_heads * (width + decoding.STATE)),
        )
        if is_decoding:
            program.add(
                decoding.decode_kernel(format, width), job, self.rows * key_heads * shape.splits
            )
            program.add(decoding.merge_kernel(width), job, self.rows * key_heads)
        else:
            parts = -(-shape.tokens * heads.group // prompts.QUERIES)
            program.add(prompts.prompt_kernel(format, width), job, shape.batch * key_heads * parts)
        self.linears(mixed, layer.out, out=out)

    def feed_forward(self, layer: FeedForward, x: Late, out: Late) -> None:
        gate, up = self.linears(x, layer.gate, layer.up)
        size = self.rows * len(layer.gate.weight)
        add_activation(self.program, gate, up, size, layer.activation, layer.limit)
        self.linears(gate, layer.down, out=out)

    def mixture(self, layer: Mixture, x: Late, out: Late) -> None:
        program, experts, chosen = self.program, layer.experts, layer.chosen
        picks, shares = self.room(2 * chosen), self.room(chosen)
        router = _router(layer.router, chosen, layer.renormalize)
        add_routing(program, router, _singles(x), self.rows, picks, shares, layer.router.bias)
        chunk = add_sorting(program, picks, 0, self.rows, chosen, len(layer.router.weight))
        matrices = experts.gate, experts.down, experts.up
        call = Call(
            x=_singles(x),
            weights=_singles(shares),
            y=_singles(out),
            rounding=self.rounding(experts.gate),
            activation=experts.activation,
            limit=experts.limit,
            terms=Terms(*map(_term, matrices)),
        )
        with program.temporaries():
            add_experts(program, Projections(*map(stored, matrices)), chunk, call)
        if layer.shared:
            logits, shared = self.room(1), self.room(self.dim)
            if gate := layer.shared_gate:
                add_logits(program, _router(gate), _singles(x), self.rows, logits, gate.bias)
            self.feed_forward(layer.shared, x, shared)
            job = stream.SharedJob(out, shared, logits=logits if gate else 0, width=self.dim)
            program.add(stream.shared_kernel, job, self.rows)

    def embed(self, out: Late) -> None:
        model, program, table = self.model, self.program, stored(Linear(self.model.embedding))
        looking_up = ExpandJob(
            describe(program, table), len(model.embedding), self.ids, _singles(out)
        )
        program.add(expand_kernel(table.format), looking_up, self.rows)
        if isinstance(model.frequencies, Turns):
            kernel, frequencies = rotary.look_up_kernel, floats_of(model.frequencies.table)
        else:
            kernel, frequencies = rotary.turns_kernel, floats_of(model.frequencies)
        half = model.head_dim // 2
        turning = rotary.TurnsJob(self.positions, frequencies, half, model.rotary_gain, self.turns)
        program.add(kernel, turning, self.rows, waits=False)

    def head(self, adding: stream.NormJob) -> None:
        model, program, shape = self.model, self.program, self.shape
        rows, weights = shape.batch * shape.kept, stored(model.head)
        last = adding._replace(out_gain=model.logit_gain, last=shape.kept, of_each=shape.tokens)
        program.add(stream.norm_kernel, last, rows)
        form = self.rounding(model.head).form(weights.format)
        packed = add_packing(program, form, _singles(adding.out), rows, self.dim)
        logits = typed(self.logits, model.dtype)
        add_product(program, weights, one_matrix(program, rows), packed, logits, rows)
        self.low_rank(adding.out, rows, [model.head], [logits])

    def whole(self) -> Runner:
        """Each block leaves its result in `change`, and the next norm adds that to the stream."""
        residual, x, change = (self.room(self.dim) for _ in range(3))
        kept, gain, attentions = 0, self.model.embedding_gain, 0

        def adding(norm: Norm) -> stream.NormJob:
            return self.norm_job(norm, residual, x)._replace(kept=kept, change=change, gain=gain)

        self.embed(change)
        for norm, body, next_gain in self.model.blocks:
            self.program.add(stream.norm_kernel, adding(norm), self.rows)
            with self.program.temporaries():
                if isinstance(body, Attention):
                    self.attention(body, x, change, attentions)
                    attentions += 1
                elif isinstance(body, Mixture):
                    self.mixture(body, x, change)
                else:
                    self.feed_forward(body, x, change)
            kept, gain = residual, next_gain  # type: ignore[assignment]
        if self.shape.kept:
            self.head(adding(self.model.norm))
        return self.program.finish(self.rows * len(self.model.blocks) * self.dim**2)


def build(model: Description, shape: Shape) -> Runner:
    """Its arguments: ids, positions, the mask and its stride, the shelves, the past, the logits."""
    return _Builder(model, shape).whole()
