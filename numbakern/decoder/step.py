"""One pass of some tokens through a whole model, in one native call with one team of threads.

The tokens of all sequences lie end to end, as the rows of float32 matrices in scratch memory:

    rows    | a prompt's 5 tokens | 1 | 1 | 3 tokens |
              sequence 0            1   2   3

Only attention and recurrences look at the sequences. To all else, a row is a row.
"""

from typing import Annotated, Any, NamedTuple

from numba import njit, prange

from ..codegen import (
    INT64,
    Bytes,
    Integers,
    Pointer,
    Table,
    View,
    address_of,
    call_at,
    exists,
    hold_team,
    inline,
    pointer,
    records_in,
    stack,
    threaded,
)
from ..codegen.records import words_in


class Sequence(NamedTuple):
    first_row: int
    tokens: int
    past: int  # how many tokens its state has seen
    mask: Bytes  # [past + tokens]: 0 for a token that nothing sees. It may be null.
    states: Integers  # the records of all its blocks' states, end to end
    is_long: bool  # for rotary positions that depend on the length


class Sequences(NamedTuple):
    each: Annotated[Any, Sequence]
    size: int


class Step(NamedTuple):
    scratch: View


class Call(NamedTuple):
    """A kernel with its job and its number of tasks, or with no tasks a `threaded` function.

    Such a function takes the addresses of the `Step` and of its job, and runs its own loops. It
    stops the step by returning other than 0, and so does a call with no function.
    """

    function: int
    job: int
    tasks: int


SEQUENCE_WORDS, _CALL_WORDS = words_in(Sequence), words_in(Call)


@inline
def owner(starts: Pointer, stride: int, count: int, number: int) -> int:
    """Of `count` rising words that lie `stride` apart, the last that is not above `number`."""
    low = 0
    while count > 1:
        half = count // 2
        low, count = low + half * (starts[(low + half) * stride] <= number), count - half
    return low


@inline
def sequence_of(sequences: Sequences, row: int) -> int:
    return owner(pointer(sequences.each, INT64), SEQUENCE_WORDS, sequences.size, row)


@inline
def is_hidden(sequence: Sequence, token: int) -> bool:
    """Whether the mask hides this one of its new tokens."""
    return exists(sequence.mask) and sequence.mask[sequence.past + token] == 0


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def decode(calls: Table, first: int, work: int, scratch: View) -> int:
    """Returns 0, or for a call that has stopped it: its result * the number of calls + its own."""
    hold_team(work)
    step, count = stack(Step, 1), len(calls) // _CALL_WORDS
    step[0] = Step(scratch)
    for number in range(first, count):
        function, job, tasks = records_in(calls, Call)[number]
        for task in prange(tasks):
            call_at(function, (job, task))
        if not tasks:
            result = call_at(function, (address_of(step), job)) if function else 1
            if result:
                return result * count + number
    return 0
