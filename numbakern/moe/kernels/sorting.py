"""Sorting the choices by expert, so that each expert's weights are read once."""

from typing import NamedTuple

from ...codegen import Integers, inline, kernel
from ...quantized.kernels.products import Batch, Slots, next_batch


class SortJob(NamedTuple):
    indices: Integers  # [T, A]
    first_choice: int  # of this chunk, to report a bad one by
    tokens: int
    chosen: int
    experts: int
    starts: Integers  # room for E + 1, left with the end of each expert's slots
    slot_of: Integers  # [T, A], filled here
    slots: Slots  # and so are its tables


@inline
def sort_choices(job: SortJob) -> int:
    """A counting sort. Returns 0, or 1 more than a choice whose expert does not exist."""
    starts, slot_of, choices = job.starts, job.slot_of, job.tokens * job.chosen
    for expert in range(job.experts + 1):
        starts[expert] = 0
    for choice in range(choices):
        expert = job.indices[choice]  # read once: another thread could change it after the check
        if not -job.experts <= expert < job.experts:
            return 1 + job.first_choice + choice
        slot_of[choice] = expert + job.experts if expert < 0 else expert
        starts[slot_of[choice] + 1] += 1

    count = 0
    for expert in range(job.experts):
        first = starts[expert]
        starts[expert + 1] += first
        while first < starts[expert + 1]:
            tokens = next_batch(starts[expert + 1] - first)
            job.slots.batches[count] = Batch(matrix=expert, first_slot=first, tokens=tokens)
            first, count = first + tokens, count + 1
    for unused in range(count, job.slots.batch_count):
        job.slots.batches[unused] = Batch(matrix=0, first_slot=0, tokens=0)

    for token in range(job.tokens):
        for choice in range(token * job.chosen, (token + 1) * job.chosen):
            cursor = starts + slot_of[choice]
            slot_of[choice], job.slots.tokens[cursor[0]] = cursor[0], token
            cursor[0] += 1
    return 0


@kernel
def sort_kernel(job: SortJob, _: int) -> int:
    return sort_choices(job)
