"""Sorting the choices by expert, so that each expert's weights are read once."""

from typing import Annotated, Any, NamedTuple

from ...codegen import Integers, kernel
from ...quantized.kernels.products import Batch, next_batch


class SortJob(NamedTuple):
    indices: Integers  # [T, A]
    tokens: int
    chosen: int
    experts: int
    starts: Integers  # room for E + 1, left with the end of each expert's slots
    slot_of: Integers  # [T, A], filled here
    token_of: Integers  # [slots], and this too
    batches: Annotated[Any, Batch]  # and these


@kernel
def sort_kernel(job: SortJob, _: int) -> int:
    """A counting sort. Returns the number of batches, or -1 less a choice that has no expert."""
    starts, slot_of, choices = job.starts, job.slot_of, job.tokens * job.chosen
    for expert in range(job.experts + 1):
        starts[expert] = 0
    for choice in range(choices):
        expert = job.indices[choice]  # read once: another thread could change it after the check
        if not -job.experts <= expert < job.experts:
            return -1 - choice
        slot_of[choice] = expert + job.experts if expert < 0 else expert
        starts[slot_of[choice] + 1] += 1

    count = 0
    for expert in range(job.experts):
        first = starts[expert]
        starts[expert + 1] += first
        while first < starts[expert + 1]:
            tokens = next_batch(starts[expert + 1] - first)
            job.batches[count] = Batch(matrix=expert, first_slot=first, tokens=tokens)
            first, count = first + tokens, count + 1

    for token in range(job.tokens):
        for choice in range(token * job.chosen, (token + 1) * job.chosen):
            cursor = starts + slot_of[choice]
            slot_of[choice], job.token_of[cursor[0]] = cursor[0], token
            cursor[0] += 1
    return count
