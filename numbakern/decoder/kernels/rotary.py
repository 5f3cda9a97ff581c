"""Rotary positions: turn the queries in place, and put turned keys and the values in the cache."""

from math import cos, sin
from typing import NamedTuple

import numpy as np

from ...codegen import (
    LANES,
    Floats,
    Format,
    Integers,
    Pointer,
    Singles,
    Task,
    inline,
    kernel,
    load,
    pointer,
    specialised,
    store,
)
from .heads import Heads, head_start


class TurnsJob(NamedTuple):
    positions: Integers  # one for each task
    frequencies: Floats
    half: int  # of a head's width
    gain: float
    turns: Singles  # [tasks, 2, half]: cosines, then sines


@kernel
def turns_kernel(job: TurnsJob, row: int) -> None:
    turns = job.turns + 2 * row * job.half
    for i in range(job.half):
        angle = float(np.float32(job.positions[row]) * job.frequencies[i])  # rounded as in training
        turns[i], turns[job.half + i] = job.gain * cos(angle), job.gain * sin(angle)


@kernel
def look_up_kernel(job: TurnsJob, row: int) -> None:
    """As `turns_kernel`, where `frequencies` is the table of a `Turns`."""
    turns, start = job.turns + 2 * row * job.half, 2 * job.positions[row] * job.half
    for i in range(job.half):
        turns[i] = job.gain * job.frequencies[start + 2 * i]
        turns[job.half + i] = job.gain * job.frequencies[start + 2 * i + 1]


class RotateJob(NamedTuple):
    heads: Heads
    keys: Singles  # [B, T, key heads, width]
    values: Singles
    turns: Singles
    half: int
    scale: float  # of the scores, which goes into the queries


@inline
def _turn_halves(source: Pointer, turns: Pointer, half: int, gain: float, target: Pointer) -> None:
    for i in range(0, half, LANES):
        a, b = load(source + i, half - i) * gain, load(source + (half + i), half - i) * gain
        cosines, sines = load(turns + i, half - i), load(turns + (half + i), half - i)
        store(target + i, a * cosines - b * sines, half - i)
        store(target + (half + i), b * cosines + a * sines, half - i)


@inline
def _turn_neighbours(
    source: Pointer, turns: Pointer, half: int, gain: float, target: Pointer
) -> None:
    """It turns `source` in place, and then rounds that into `target`."""
    for i in range(half):
        a, b = source[2 * i] * gain, source[2 * i + 1] * gain
        cosine, sine = turns[i], turns[half + i]
        source[2 * i], source[2 * i + 1] = a * cosine - b * sine, b * cosine + a * sine
    for i in range(0, 2 * half, LANES):
        store(target + i, load(source + i, 2 * half - i), 2 * half - i)


@specialised
def rotate_kernel(format: Format, neighbours: bool) -> Task:
    """`format` is the cache's. A task is one token."""
    turn = _turn_neighbours if neighbours else _turn_halves

    def rotate(job: RotateJob, row: int) -> None:
        heads, half, width = job.heads, job.half, 2 * job.half
        (sequence, token), turns = divmod(row, heads.tokens), job.turns + row * width
        for head in range(heads.key_heads * heads.group):
            query = heads.queries + (row * heads.key_heads * heads.group + head) * width
            turn(query, turns, half, job.scale, query)
        for head in range(heads.key_heads):
            source = (row * heads.key_heads + head) * width
            place = head_start(heads, sequence, head) + (heads.past + token) * width
            turn(job.keys + source, turns, half, 1.0, pointer(heads.shelf[0].keys, format) + place)
            values = pointer(heads.shelf[0].values, format) + place
            for i in range(0, width, LANES):
                store(values + i, load(job.values + (source + i), width - i), width - i)

    return rotate
