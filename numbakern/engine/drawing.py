"""The kernel behind `sampling`, which has the formula.

Nothing is sorted. A cut-off is found by bisection: a few vector passes over all the scores, and
the remaining ones over the few that are still in question.
"""

import math
from typing import NamedTuple

import numpy as np

from ..codegen import (
    FLOAT32,
    FLOAT64,
    INT64,
    LANES,
    Doubles,
    Integers,
    Native,
    Singles,
    Vector,
    convert,
    copy,
    exists,
    exp,
    fill,
    inline,
    load,
    maximum,
    pointer,
    stack,
    store,
    total,
    where,
)

LOWEST = float(np.finfo(np.float32).min)
# Passes over every score, before those still in question are few enough to gather one by one.
_WIDE_PASSES = 4
_ALL_PASSES = 512  # more than it takes to halve float32's range down to one number


class Pool(NamedTuple):
    """Candidates, filled up to whole vectors with scores of -inf."""

    scores: Singles
    weights: Singles
    places: Integers  # where each lay in the pool that it was gathered from


class DrawJob(NamedTuple):
    logits: Singles  # [vocabulary]
    seen: Integers  # [numbers[0]]
    numbers: Doubles  # of this call: how many were seen, and a draw from [0, 1)
    shares: Singles  # [vocabulary] of zeros, for the weights that are kept, or null
    settings: Doubles  # temperature, top_p, min_p, repetition_penalty
    top_k: int
    vocabulary: int
    every: Pool
    best: Pool  # what top-k keeps
    near: Pool  # the scores close to a cut-off


@inline
def _largest(values: Vector) -> float:
    lanes = stack(FLOAT32, LANES)
    store(lanes, values)
    result = lanes[0]
    for lane in range(1, LANES):
        result = max(result, lanes[lane])
    return result


@inline
def _pad(pool: Pool, count: int) -> None:
    store(pool.scores + count, fill(-math.inf, FLOAT32))


@inline
def _score(job: DrawJob) -> float:
    """Fill the first pool. Returns its highest score, or NaN if it holds one."""
    scores, penalty = job.every.scores, np.float32(job.settings[3])
    copy(scores, job.logits, job.vocabulary)
    _pad(job.every, job.vocabulary)
    for i in range(int(job.numbers[0])):
        token = job.seen[i]
        logit = job.logits[token]
        scores[token] = logit * penalty if logit < 0 else logit / penalty
    top = fill(-math.inf, FLOAT32)
    for i in range(0, job.vocabulary, LANES):
        top = maximum(top, load(scores + i))
    return math.nan if total(where(top != top, fill(1.0, FLOAT32), 0.0)) else _largest(top)


@inline
def _gather(source: Pool, count: int, low: float, high: float, target: Pool) -> int:
    """Copy the candidates that score from `low` to `high`, in order. Returns their number."""
    found, one = 0, fill(1.0, FLOAT32)
    for start in range(0, count, LANES):
        scores = load(source.scores + start)
        if total(where(scores >= low, where(scores <= high, one, 0.0), 0.0)):
            for i in range(start, start + LANES):
                score = source.scores[i]
                target.scores[found], target.places[found] = score, i
                found += (low <= score) & (score <= high)  # no branch to mispredict
    _pad(target, found)
    return found


@inline
def _bisect(
    pool: Pool, count: int, weighted: bool, wanted: float, low: float, high: float, passes: int
) -> tuple[float, float, float]:
    """Narrow [low, high] to the score at which the amount, summed from the top, reaches `wanted`.

    A candidate's amount is its weight, or 1. Returns the bounds, and the amount above `high`.
    Each bound moves to a score that occurs, so ties and outliers cost no further passes.
    """
    above = 0.0
    for _ in range(passes):
        if low >= high:
            break
        middle = float(np.float32((low + high) / 2))
        middle = middle if middle > low else high
        sums = fill(0.0, FLOAT64)
        over, under = fill(math.inf, FLOAT32), fill(-math.inf, FLOAT32)
        for i in range(0, count, LANES):
            scores = load(pool.scores + i)
            amounts = load(pool.weights + i) if weighted else fill(1.0, FLOAT32)
            is_over = scores >= middle
            sums += convert(where(is_over, amounts, 0.0), FLOAT64)
            highs, lows = where(is_over, scores, math.inf), where(is_over, -math.inf, scores)
            over, under = where(highs < over, highs, over), where(lows > under, lows, under)
        if total(sums) >= wanted:
            low = -_largest(0.0 - over)
        else:
            high, above = _largest(under), total(sums)
    return low, high, above


@inline
def _keep_top_k(job: DrawJob, top: float) -> int:
    """Fill `job.best`, and return its size."""
    every, near, count, wanted = job.every, job.near, job.vocabulary, float(job.top_k)
    low, high, _ = _bisect(every, count, False, wanted, LOWEST, top, _WIDE_PASSES)
    count = _gather(every, count, low, top, near)
    low, _, _ = _bisect(near, count, False, wanted, low, high, _ALL_PASSES)
    count = _gather(near, count, low, top, job.best)
    for i in range(count):
        job.best.places[i] = near.places[job.best.places[i]]
    return count


@inline
def _weigh(pool: Pool, count: int, top: float, temperature: float) -> float:
    """Fill the weights, and return their sum."""
    scale, sums = 1 / temperature, fill(0.0, FLOAT64)
    for i in range(0, count, LANES):
        weights = exp((load(pool.scores + i) - top) * scale)
        store(pool.weights + i, weights)
        sums += convert(weights, FLOAT64)
    return total(sums)


@inline
def _top_p_floor(
    pool: Pool, count: int, low: float, top: float, wanted: float, near: Pool
) -> float:
    """The lowest score that is kept. Ties with it that are not needed lose their weight."""
    low, high, above = _bisect(pool, count, True, wanted, low, top, _WIDE_PASSES)
    count = _gather(pool, count, low, high, near)
    store(near.weights + count, fill(0.0, FLOAT32))
    for i in range(count):
        near.weights[i] = pool.weights[near.places[i]]
    low, _, more = _bisect(near, count, True, wanted - above, low, high, _ALL_PASSES)
    held = above + more
    for i in range(count - 1, -1, -1):
        if near.scores[i] == low:
            if held > 0 and held >= wanted:
                pool.weights[near.places[i]] = 0.0
            held += near.weights[i]
    return low


@inline
def _pick(pool: Pool, count: int, floor: float, min_p: float, chance: float) -> int:
    """Drop what is below `floor` or `min_p`, and find the candidate on whom `chance` falls."""
    sums = fill(0.0, FLOAT64)
    for i in range(0, count, LANES):
        weights = where(load(pool.scores + i) >= floor, load(pool.weights + i), 0.0)
        weights = where(weights >= min_p, weights, 0.0)
        store(pool.weights + i, weights)
        sums += convert(weights, FLOAT64)
    # Rounding can leave a little over at the end, which goes to the last that has any weight.
    left, start, before = chance * total(sums), 0, 0.0
    for i in range(0, count, LANES):
        if left < 0:
            break
        mass = total(convert(load(pool.weights + i), FLOAT64))
        if mass > 0:
            start, before, left = i, left, left - mass
    chosen = start
    for i in range(start, start + LANES):
        if before >= 0 and pool.weights[i] > 0:
            chosen, before = i, before - pool.weights[i]
    return chosen


@inline
def _choose(job: DrawJob) -> int:
    temperature, top_p, min_p = job.settings[0], job.settings[1], job.settings[2]
    top = _score(job)
    if not LOWEST <= top <= -LOWEST:
        return -1
    pool, count, floor = job.every, job.vocabulary, LOWEST
    if temperature == 0:
        _gather(job.every, count, top, top, job.best)
        pool, count, temperature = job.best, 1, 1.0
        _pad(pool, count)
    elif 0 < job.top_k < count:
        pool, count = job.best, _keep_top_k(job, top)
    temperature = min(max(temperature, 1e-37), 1e37)  # so that float32 holds its inverse
    mass = _weigh(pool, count, top, temperature)
    if top_p < 1:
        # Even if all were this light, they would hold only half of the weight that is to go.
        light = (1 - top_p) * mass / count / 2
        low = float(np.float32(max(top + temperature * math.log(light), LOWEST)))
        floor = _top_p_floor(pool, count, low, top, top_p * mass, job.near)
    chosen = _pick(pool, count, floor, min_p, job.numbers[1])
    if exists(job.shares):
        for i in range(count):
            job.shares[pool.places[i] if exists(pool.places) else i] = pool.weights[i]
    return pool.places[chosen] if exists(pool.places) else chosen


def _room(vocabulary: int) -> int:
    """How many candidates a pool has room for."""
    return (vocabulary // LANES + 3) * LANES


_room_inline = inline(_room)
_POOL_BYTES = 4 + 4 + 8  # for each of those


def scratch_bytes(vocabulary: int) -> int:
    return 3 * _POOL_BYTES * _room(vocabulary)


@inline
def _pool(address: int, size: int, has_places: bool) -> Pool:
    scores = pointer(address, FLOAT32)
    return Pool(scores, scores + size, pointer(address + 8 * size if has_places else 0, INT64))


@Native
def draw(
    logits: int, seen: int, numbers: int, shares: int, top_k: int, vocabulary: int, scratch: int
) -> int:
    """Returns the token, or -1 if the scores describe no distribution. It has no parallel loop."""
    size = _room_inline(vocabulary)
    job = DrawJob(
        logits=pointer(logits, FLOAT32),
        seen=pointer(seen, INT64),
        numbers=pointer(numbers, FLOAT64),
        shares=pointer(shares, FLOAT32),
        settings=pointer(numbers, FLOAT64) + 2,
        top_k=top_k,
        vocabulary=vocabulary,
        every=_pool(scratch, size, False),
        best=_pool(scratch + _POOL_BYTES * size, size, True),
        near=_pool(scratch + 2 * _POOL_BYTES * size, size, True),
    )
    return _choose(job)
