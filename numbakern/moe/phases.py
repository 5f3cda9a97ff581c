"""The phases that the experts' forward and backward programs share, for one chunk of tokens."""

from typing import NamedTuple

from ..codegen import FLOAT32, Late, Typed
from ..codegen.records import record_type, size_of
from ..quantized.kernels.products import Batch, Slots, most_batches
from ..quantized.phases import Form, Packed, add_packing, add_product, form_for
from ..runtime.program import Program
from .experts import Projections
from .kernels import combine
from .kernels.sorting import SortJob, sort_kernel

_BATCH_BYTES = size_of(record_type(Batch))


class Chunk(NamedTuple):
    """Some tokens' choices, sorted by expert."""

    tokens: int
    chosen: int
    slots: Slots  # whose inputs are tokens
    slot_of: Late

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
    return Chunk(tokens, chosen, slots, slot_of)


def input_forms(w: Projections, x: Typed, int8: bool) -> list[Form]:
    return [form_for(weights.format, x.format.size, int8) for weights in w.first]


def add_gate_and_up(
    program: Program, w: Projections, chunk: Chunk, x: Typed, int8: bool, out: Late
) -> tuple[Late, Late | int]:
    """W1 @ x and W3 @ x for each slot, one after the other at `out`. The second may be null."""
    (_, inner, dim), forms = w.shape, input_forms(w, x, int8)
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
