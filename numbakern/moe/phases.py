"""The phases that programs with experts in them share, for one chunk of tokens."""

from typing import Any, NamedTuple

from ..codegen import FLOAT32, Late, Typed
from ..codegen.records import record_type, size_of
from ..quantized.kernels.low_rank import Rows
from ..quantized.kernels.products import Batch, Slots, most_batches
from ..quantized.low_rank import add_narrowing, add_widening, singles
from ..quantized.phases import Form, Packed, Rounding, add_packing, add_product
from ..runtime.program import Program
from .activations import ACTIVATIONS, check_activation
from .adapters import Terms
from .experts import Projections
from .kernels import combine
from .kernels.activate import TASK_ELEMENTS, ActivateJob, activate_kernel
from .kernels.sorting import SortJob, sort_kernel

_BATCH_BYTES = size_of(record_type(Batch))


class Chunk(NamedTuple):
    """Some tokens' choices, sorted by expert."""

    tokens: int
    chosen: int
    slots: Slots  # whose inputs are tokens
    slot_of: Late
    ends: Late  # of each expert's slots

    @property
    def size(self) -> int:
        return self.tokens * self.chosen

    @property
    def own_slots(self) -> Slots:
        """For inputs that have a row for each slot."""
        return self.slots._replace(tokens=0)


def add_sorting(
    program: Program, indices: Late, first: int, tokens: int, chosen: int, experts: int
) -> Chunk:
    """`indices` are those of the chunk, whose first token is number `first` of the call."""
    count = most_batches(tokens * chosen, experts)
    token_of, slot_of = (program.room(8 * tokens * chosen) for _ in range(2))
    slots = Slots(batches=program.room(count * _BATCH_BYTES), batch_count=count, tokens=token_of)
    job = SortJob(
        indices=indices,
        first_choice=first * chosen,
        tokens=tokens,
        chosen=chosen,
        experts=experts,
        starts=program.room(8 * (experts + 1)),
        slot_of=slot_of,
        slots=slots,
    )
    program.add(sort_kernel, job, 1)
    return Chunk(tokens, chosen, slots, slot_of, job.starts)


def add_gate_and_up(
    program: Program, w: Projections, chunk: Chunk, x: Typed, rounding: Rounding, out: Late
) -> tuple[Late, Late | int]:
    """W1 @ x and W3 @ x for each slot, one after the other at `out`. The second may be null."""
    (_, inner, dim), forms = w.shape, [rounding.form(weights.format) for weights in w.first]
    packed: dict[Form, Packed] = {
        form: add_packing(program, form, x, chunk.tokens, dim, waits=False)
        for form in dict.fromkeys(forms)
    }
    results = out, out + 4 * chunk.size * inner
    for weights, form, result in zip(w.first, forms, results, strict=False):
        target = Typed(result, FLOAT32)
        add_product(
            program, weights, chunk.slots, packed[form], target, chunk.tokens, result is out
        )
    return out, results[1] if w.w3 else 0


def add_first_terms(
    program: Program, terms: Terms, chunk: Chunk, x: Typed, results: tuple[Any, Any]
) -> list[Any]:
    """Add their terms to what `add_gate_and_up` gave. Returns each one's `x @ a.T`, or None."""
    first = [(term, at) for term, at in zip((terms.w1, terms.w3), results, strict=True) if term]
    thin = {
        a: add_narrowing(program, a, chunk.slots, chunk.size, Rows(x, a.width), waits=False)
        for a in dict.fromkeys(term.a for term, _ in first)
    }
    for number, ((a, b), at) in enumerate(first):
        add_widening(program, b, chunk.slots, thin[a], singles(at, b.width), waits=not number)
    return [term and thin[term.a] for term in (terms.w1, terms.w3)]


def add_sum(
    program: Program, chunk: Chunk, results: Late, stride: int, weights: Typed, out: Typed, dim: int
) -> None:
    job = combine.CombineJob(
        results=results,
        results_stride=stride,
        slot_of=chunk.slot_of,
        weights=weights,
        out=out,
        chosen=chunk.chosen,
        dim=dim,
    )
    program.add(combine.combine_kernel, job, chunk.tokens * -(-dim // combine.TASK_CHANNELS))


def add_activation(
    program: Program, gate: Late, up: Late | int, size: int, activation: str, limit: float | None
) -> None:
    job = ActivateJob(gate=gate, up=up, size=size, limit=check_activation(activation, limit))
    program.add(activate_kernel(ACTIVATIONS[activation]), job, -(-size // TASK_ELEMENTS))


class Call(NamedTuple):
    """A chunk's x [T, D], routing weights [T, A] and result [T, D], and how to compute that."""

    x: Typed
    weights: Typed
    y: Typed
    rounding: Rounding
    activation: str
    limit: float | None
    terms: Terms


def add_experts(program: Program, w: Projections, chunk: Chunk, call: Call) -> None:
    _, inner, dim = w.shape
    floats = program.room(4 * chunk.size * max(2 * inner, dim))  # gate and up; later W2's results
    gate, up = add_gate_and_up(program, w, chunk, call.x, call.rounding, floats)
    add_first_terms(program, call.terms, chunk, call.x, (gate, up))
    add_activation(program, gate, up, chunk.size * inner, call.activation, call.limit)
    form = call.rounding.form(w.w2.format)
    hidden = add_packing(program, form, Typed(gate, FLOAT32), chunk.size, inner)
    if term := call.terms.w2:
        slots, source = chunk.own_slots, singles(gate, inner)
        thin = add_narrowing(program, term.a, slots, chunk.size, source, waits=False)
    add_product(program, w.w2, chunk.own_slots, hidden, Typed(floats, FLOAT32), chunk.tokens)
    if term:
        add_widening(program, term.b, slots, thin, singles(floats, dim))
    add_sum(program, chunk, floats, dim, call.weights, call.y, dim)
