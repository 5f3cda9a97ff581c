"""A program: a list of phases over one arena, built once and run by one native call.

    program = Program()
    x, y = program.arguments(2)            # addresses that each run brings
    packed = program.room(size)            # in the arena
    program.add(pack, PackJob(source=x, packed=packed, ...), tasks)
    program.add(matmul, MatmulJob(inputs=packed, out=y, ...), tasks)
    run = program.finish(work)
    run(x.data_ptr(), y.data_ptr())

A phase is all the tasks of one kernel on one job. It starts when those before it have finished.
"""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from struct import Struct
from typing import Any

import numpy as np

from ..codegen import Kernel, Late, packer
from . import scratch, threads
from .worker import (
    ARGUMENTS,
    FAILURE,
    MAX_ARGUMENTS,
    MAX_JOB_WORDS,
    MAX_SHARES,
    PHASE_COUNT,
    PHASES,
    SHARES,
    Phase,
    claims_at,
)

_ARENA = 1  # its number as an argument
_ARENA_AT = 8 * (ARGUMENTS + _ARENA)
_FILLERS = [Struct(f"{1 + count}q").pack_into for count in range(MAX_ARGUMENTS - _ARENA)]


class Program:
    def __init__(self) -> None:
        self._phases: list[Phase] = []
        self._words = array("q")  # of all jobs: offset, argument, offset, ...
        self._tables: list[Any] = []
        self._arguments = self._top = self._arena_bytes = self._tasks = 0

    def arguments(self, count: int) -> list[Late]:
        first, self._arguments = _ARENA + 1 + self._arguments, self._arguments + count
        assert first + count <= MAX_ARGUMENTS
        return [Late(first + i) for i in range(count)]

    def room(self, size: int) -> Late:
        """Uninitialised bytes of the arena, on a cache line."""
        start, self._top = self._top, self._top + scratch.aligned(size)
        self._arena_bytes = max(self._arena_bytes, self._top)
        return Late(_ARENA, start)

    @contextmanager
    def temporaries(self) -> Iterator[None]:
        """Room that is taken inside this block is used again after it."""
        top = self._top
        yield
        self._top = top

    def table(self, columns: tuple[Any, ...]) -> int:
        """The address of constant records, given as one whose fields are columns or constants."""
        words = packer(type(columns))(columns)
        table = np.empty((max(getattr(word, "size", 1) for word in words), len(words)), np.int64)
        for place, word in enumerate(words):
            table[:, place] = word
        self._tables.append(table)
        return int(table.ctypes.data)

    def add(self, kernel: Kernel, job: tuple[Any, ...], tasks: int, waits: bool = True) -> None:
        """Append a phase. Unless it `waits`, it starts together with the one before it."""
        words, start = kernel.pack(job), self._words.itemsize * len(self._words)
        assert len(words) <= MAX_JOB_WORDS
        for word in words:
            self._words.extend((word.offset, word.argument) if type(word) is Late else (word, 0))
        needs = self._tasks if waits or not self._phases else self._phases[-1].needs
        self._phases.append(Phase(kernel.address, start, len(words), tasks, needs))
        self._tasks += tasks

    def finish(self, work_bytes: int) -> "Runner":
        """`work_bytes` is about how much it reads, which decides whether to wake other threads."""
        jobs, pack = self._words.buffer_info()[0], packer(Phase)
        phases = array("q", [w for p in self._phases for w in pack(p._replace(job=jobs + p.job))])
        is_shared = work_bytes >= threads.MIN_PARALLEL_BYTES
        shares = min(threads.threads(), MAX_SHARES) if is_shared else 1
        frame = array("q", bytes(8 * claims_at(shares, len(self._phases))))
        frame[PHASES], frame[PHASE_COUNT] = phases.buffer_info()[0], len(self._phases)
        frame[SHARES] = shares
        return Runner(frame, self._arena_bytes, is_shared, (phases, self._words, self._tables))


class Runner:
    """A finished program. Several threads may run it at once."""

    def __init__(self, frame: "array[int]", arena_bytes: int, is_shared: bool, held: Any) -> None:
        self._frame, self._is_shared, self._held = frame, is_shared, held
        self.arena_bytes = arena_bytes
        threads.prepare(is_shared)

    def __call__(self, *arguments: int) -> int:
        """Returns 0, or what the task that stopped the program returned."""
        frame, fill = self._frame[:], _FILLERS[len(arguments)]
        if not self.arena_bytes:
            fill(frame, _ARENA_AT, 0, *arguments)
            threads.launch(frame, self._is_shared, self._held)
            return frame[FAILURE]
        arena = scratch.borrow(self.arena_bytes)
        fill(frame, _ARENA_AT, arena.address, *arguments)
        threads.launch(frame, self._is_shared, self._held)
        scratch.give_back(arena)
        return frame[FAILURE]
