"""Laying out a step: blocks ask a `Planner` for room, and append the calls of a `Plan`."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from ..codegen import FLOAT32, Kernel, Table, Typed, View, entry_of, packer, table
from ..codegen.records import words_in
from ..runtime.scratch import bytes_of, new_arena, take
from ..runtime.tensors import FORMATS
from .cache import Cache
from .step import SEQUENCE_WORDS, Call, Sequences, decode


class Room(int):
    """A place in scratch memory. In a job, it turns into an address when the step runs."""

    def __add__(self, size: int) -> "Room":
        return type(self)(int(self) + size)


class Logits(Room):
    """Likewise, a place in the step's result."""


class Shape(NamedTuple):
    """All that a plan depends on, of a step's inputs."""

    rows: int
    sequences: int
    kept: int  # how many rows get logits
    has_mask: bool


class Inputs(NamedTuple):
    """What Python hands a step, as int64: for each row but `sequences`."""

    ids: Any
    positions: Any
    sequences: Any
    rows: Any  # its number among all


class Stop(NamedTuple):
    """What Python does when a call stops the step, and from which call the step then goes on.

    `handle` gets scratch memory, and the cache of the sequence that the result numbers, from 1.
    """

    handle: Callable[[View, Cache], None]
    resume: int


class Planner:
    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        self.shape, self.rows, self.dtype, self.arena = shape, shape.rows, dtype, new_arena()
        self.calls: list[Call] = []
        self.stops: dict[int, Stop] = {}
        self.tables: list[tuple[Table, list[Any], Any]] = []  # with their words, and their records
        # Of all rows and, if they are fewer, of those that get logits.
        self.inputs = [self._room_for_inputs() for _ in range(1 + (0 < shape.kept < shape.rows))]
        self.ids, self.positions, self.sequences, _ = self.inputs[0]
        self.left: dict[int, Any] = {}  # what blocks have left for later ones, by their ids
        self._shared: dict[Hashable, Room] = {}
        self._floor = self._states = self._state_words = 0

    def _room_for_inputs(self) -> Inputs:
        count = self.shape.sequences
        sequences = Sequences(self.bytes(8 * SEQUENCE_WORDS * count), count)
        return Inputs(self.room(2), self.room(2), sequences, self.room(2))

    def narrow(self) -> Room:
        """Go on with only the rows that get logits. Returns where their former numbers lie."""
        self.ids, self.positions, self.sequences, numbers = self.inputs[1]
        self.rows, self._shared = self.shape.kept, {}
        return numbers

    def room(self, width: int, rows: int | None = None) -> Room:
        """For float32 [rows, width], until the end of the block that is being planned."""
        return self.bytes(4 * (self.rows if rows is None else rows) * width)

    def bytes(self, size: int) -> Room:
        return Room(take(self.arena, size))

    def floats(self, place: Room) -> Typed:
        return Typed(place, FORMATS[self.dtype] if isinstance(place, Logits) else FLOAT32)

    @contextmanager
    def block(self) -> Iterator[None]:
        self._floor = self.arena[0]
        yield
        self.arena[0] = self._floor

    def shared(self, key: Hashable, width: int, fill: Callable[[Room], None]) -> Room:
        """Room that the first block to ask for it fills, and that lasts for the whole step."""
        if key not in self._shared:
            self._shared[key], self._floor = self.room(width), self.arena[0]
            fill(self._shared[key])
        return self._shared[key]

    def state(self, record: type) -> tuple[int, int]:
        """The next state's number in a cache, and the word at which a sequence has its record."""
        found = self._states, self._state_words
        self._states, self._state_words = found[0] + 1, found[1] + words_in(record)
        return found

    def table(self, *records: Any) -> Table:
        words = [word for one in records for word in packer(one.__class__)(one)]
        self.tables.append((np.array(words, np.int64), words, records))
        return self.tables[-1][0]

    def keep(self, array: np.ndarray) -> int:
        """Its address, for as long as the plan lives."""
        self.tables.append((array, [], None))
        return array.ctypes.data

    def each(self, kernel: Kernel, job: Any, tasks: int) -> None:
        if tasks:
            self.calls.append(Call(kernel.address, self.table(job).ctypes.data, tasks))

    def call(self, function: Any, job: Any, stop: Stop | None = None) -> None:
        if stop:
            self.stops[len(self.calls)] = stop
        self.calls.append(Call(entry_of(function, 2), self.table(job).ctypes.data, 0))

    def pause(self, handle: Callable[[View, Cache], None]) -> None:
        self.stops[len(self.calls)] = Stop(handle, len(self.calls) + 1)
        self.calls.append(Call(0, 0, 0))


class _Pointers:
    """The words of a plan's tables that point into one piece of memory."""

    def __init__(self, planner: Planner, kind: type[Room]) -> None:
        places = (
            (array, [i for i, word in enumerate(words) if type(word) is kind])
            for array, words, _ in planner.tables
        )
        self._places, self._start = [(a, np.array(found)) for a, found in places if found], 0

    def move_to(self, start: int) -> None:
        if start != self._start:
            for array, places in self._places:
                array[places] += start - self._start
            self._start = start


class Plan:
    """The calls of one shape of step. It holds addresses, and serves one thread at a time."""

    def __init__(self, planner: Planner, work: int) -> None:
        self.scratch_bytes, self._work = bytes_of(planner.arena), work
        self._planner, self._calls = planner, table(*planner.calls)
        self._rooms, self._logits = _Pointers(planner, Room), _Pointers(planner, Logits)

    def run(
        self,
        inputs: list[Inputs],
        caches: list[Cache],
        scratch: View,
        logits: int,
    ) -> None:
        """`caches` has each sequence's."""
        planner, first = self._planner, 0
        self._rooms.move_to(scratch.ctypes.data)
        self._logits.move_to(logits)
        for places, given in zip(planner.inputs, inputs, strict=True):
            for at, values in zip(
                places._replace(sequences=places.sequences.each), given, strict=True
            ):
                scratch[at : at + values.nbytes] = values.view(np.int8)
        while stopped := decode(self._calls, first, self._work, scratch):
            result, number = divmod(stopped, len(planner.calls))
            handle, first = planner.stops[number]
            handle(scratch, caches[result - 1])
