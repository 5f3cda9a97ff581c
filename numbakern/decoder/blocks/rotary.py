"""Rotary positions: each pair of a head's channels turns by an angle that grows with position."""

from math import cos, sin
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...codegen import LANES, Floats, Integers, Pointer, Singles, inline, kernel, load, store
from ...quantized.stored import check_rows
from ...runtime.tensors import FLOAT_DTYPES, check, floats_of
from ..planning import Planner, Room
from ..step import Sequences, sequence_of


class TurnsJob(NamedTuple):
    positions: Integers  # one for each task
    source: Floats  # frequencies, or a table
    long_source: Floats  # for a long sequence
    sequences: Sequences
    is_table: bool
    pairs: int
    gain: float
    turns: Singles  # [tasks, 2, pairs]: cosines, then sines


@kernel
def turns_kernel(job: TurnsJob, row: int) -> None:
    turns, position = job.turns + 2 * row * job.pairs, job.positions[row]
    is_long = job.sequences.each[sequence_of(job.sequences, row)].is_long
    for i in range(job.pairs):
        if job.is_table:
            at = 2 * (position * job.pairs + i)
            cosine, sine = float(job.source[at]), float(job.source[at + 1])
        else:
            frequency = job.long_source[i] if is_long else job.source[i]
            angle = float(np.float32(position) * frequency)  # rounded as in training
            cosine, sine = cos(angle), sin(angle)
        turns[i], turns[job.pairs + i] = job.gain * cosine, job.gain * sine


@inline
def turn(head: Pointer, turns: Pointer, pairs: int, neighbours: bool) -> None:
    """Its first 2 * `pairs` channels, in place, by one row of `TurnsJob.turns`."""
    if neighbours:
        for i in range(pairs):
            x, y, cosine, sine = head[2 * i], head[2 * i + 1], turns[i], turns[pairs + i]
            head[2 * i], head[2 * i + 1] = x * cosine - y * sine, y * cosine + x * sine
        return
    for i in range(0, pairs, LANES):
        a, b = load(head + i, pairs - i), load(head + (pairs + i), pairs - i)
        cosines, sines = load(turns + i, pairs - i), load(turns + (pairs + i), pairs - i)
        store(head + i, a * cosines - b * sines, pairs - i)
        store(head + (pairs + i), b * cosines + a * sines, pairs - i)


class Turns(NamedTuple):
    """Rotary positions that are looked up, for a model that has rounded or rescaled its own."""

    table: Tensor  # [positions, half a head's width, 2]: a cosine and a sine


class Rotary(NamedTuple):
    frequencies: Tensor | Turns  # in radians, for each pair of channels
    gain: float = 1.0  # on the sines and cosines
    neighbours: bool = False  # channel 2i turns with 2i + 1, not i with i + the number of pairs
    long: Tensor | None = None  # the frequencies of a whole sequence, once it is longer than
    long_after: int = 0  # so many tokens

    @property
    def pairs(self) -> int:
        source = self.frequencies
        return source.table.shape[1] if isinstance(source, Turns) else len(source)

    @property
    def positions(self) -> int | None:
        """How many it knows, if there is a limit."""
        return len(self.frequencies.table) if isinstance(self.frequencies, Turns) else None

    def reference(self, x: Tensor, positions: Tensor) -> Tensor:
        """For x [B, heads, T, width]. Channels beyond the pairs stay as they are."""
        if isinstance(self.frequencies, Turns):
            cos, sin = self.frequencies.table[positions[:, None]].to(x.dtype).unbind(-1)
        else:
            is_long = self.long is not None and positions.max() >= self.long_after
            frequencies: Any = self.long if is_long else self.frequencies
            angles = (positions[:, None, :, None].float() * frequencies.float()).double()
            cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        shape, axis = ((self.pairs, 2), -1) if self.neighbours else ((2, self.pairs), -2)
        a, b = x[..., : 2 * self.pairs].unflatten(-1, shape).unbind(axis)
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
        return torch.cat([turned * self.gain, x[..., 2 * self.pairs :]], -1)

    def check(self, name: str) -> None:
        if self.long is not None:
            check_rows(f"{name}.long", self.long, FLOAT_DTYPES, (self.pairs,))
        if not isinstance(source := self.frequencies, Turns):
            return check_rows(name, source, FLOAT_DTYPES, (source.numel(),))
        check(f"{name}.table", table := source.table, FLOAT_DTYPES)
        if table.shape[2:] != (2,) or not table.is_contiguous() or table.is_neg():
            raise ValueError(f"{name}.table must be contiguous, and [positions, half a head, 2]")

    def plan(self, planner: Planner) -> Room:
        """Where each row's turns lie. They are worked out once in a step."""
        source, is_table = self.frequencies, isinstance(self.frequencies, Turns)
        values = source.table if isinstance(source, Turns) else source

        def fill(turns: Room) -> None:
            job = TurnsJob(
                positions=planner.positions,
                source=floats_of(values),
                long_source=floats_of(values if self.long is None else self.long),
                sequences=planner.sequences,
                is_table=is_table,
                pairs=self.pairs,
                gain=self.gain,
                turns=turns,
            )
            planner.each(turns_kernel, job, planner.rows)

        return planner.shared((id(values), id(self.long), self.gain), 2 * self.pairs, fill)
