"""Attention for a few tokens: softmax(q @ K.T) @ V, a block of keys at a time.

Memory is the limit. A task takes one token's whole group of heads over one split of its keys, so
each key is fetched once. It keeps a running maximum, total and weighted sum; `merge_kernel` then
joins the splits. Heads go in pairs, and a vector of scores is [first head x KEYS, second x KEYS].
"""

from math import exp as scalar_exp
from math import inf

from ...codegen import (
    FLOAT32,
    INT32,
    LANES,
    Format,
    Pointer,
    Task,
    Vector,
    across,
    convert,
    copy,
    down,
    exists,
    exp,
    fill,
    inline,
    lane_numbers,
    load,
    maximum,
    multiply_add,
    pointer,
    prefetch,
    rearranged,
    repeat,
    specialised,
    stack,
    store,
    swap,
    total,
    totals,
    where,
)
from .heads import NO_SCORE, AttendJob, Heads

KEYS = max(LANES // 2, 4)  # in a tile of scores
HALF_KEYS, PAIR = KEYS // 2, 2 * KEYS
BLOCK = 64  # keys; they and their values stay in the first-level cache for the next pair of heads
SCORES = 2 * BLOCK
WIDTH = 4 * LANES  # of a value, at a time: with two heads, eight sums are under way
TILE_KEYS = KEYS * LANES  # elements that one step of a tile reads
STATE = 2  # floats after a partial's sums: its maximum and its total
_for_both = rearranged(lane % KEYS for lane in range(PAIR))
_first, _second = rearranged(range(KEYS)), rearranged(range(KEYS, PAIR))
_for_each = rearranged(lane // KEYS for lane in range(PAIR))


@inline
def _largest(scores: Vector) -> Vector:
    """Each head's, in all of its lanes."""
    scores = maximum(scores, swap(scores, 1))
    scores = maximum(scores, swap(scores, 2))
    return maximum(scores, swap(scores, HALF_KEYS))


@specialised
def decode_kernel(format: Format, heads: Heads) -> Task:
    """`format` is the cache's."""
    width, value_width, are_chosen = heads.width, heads.value_width, heads.are_chosen
    stride, is_whole, ahead = value_width + STATE, width % LANES == 0, BLOCK * width
    gathered_size = 2 * ahead if are_chosen else 1

    @inline
    def score(
        queries: Pointer, keys: Pointer, count: int, scale: float, mask: Pointer, out: Pointer
    ) -> Vector:
        """Of `count` keys. Returns the largest in each lane."""
        largest = fill(NO_SCORE, FLOAT32, PAIR)
        for j in range(0, count, KEYS):
            rows = down(keys + j * width, width, count - 1 - j, KEYS)
            sums = repeat(fill(0.0, FLOAT32), KEYS, 2)
            for d in range(0, width, LANES):
                prefetch(keys + (ahead + j * width + d * KEYS), TILE_KEYS)
                left = LANES if is_whole else width - d
                sums = multiply_add(load(rows + d, left), load(queries + d, left), sums)
            scores = where(_for_both(lane_numbers(KEYS)) < count - j, totals(sums) * scale, -inf)
            if exists(mask):
                scores = where(
                    _for_both(convert(load(mask + j, count - j, KEYS), INT32)) != 0, scores, -inf
                )
            store(out + 2 * j, scores)
            largest = maximum(largest, scores)
        return largest

    @inline
    def weigh(
        first: Pointer,
        second: Pointer,
        kept: Pointer,
        shares: Pointer,
        values: Pointer,
        count: int,
    ) -> None:
        for d in range(0, value_width, WIDTH):
            left = WIDTH if value_width % WIDTH == 0 else value_width - d
            a, b = (
                load(first + d, left, WIDTH) * kept[0],
                load(second + d, left, WIDTH) * kept[KEYS],
            )
            for j in range(count):
                prefetch(values + (j * width + d + ahead), WIDTH)
                value, at = load(values + (j * width + d), left, WIDTH), 2 * j - (j & KEYS - 1)
                a, b = multiply_add(value, shares[at], a), multiply_add(value, shares[at + KEYS], b)
            store(second + d, b, left)
            store(first + d, a, left)

    def decode(job: AttendJob, task: int) -> None:
        scores, spare, group = stack(FLOAT32, SCORES), stack(FLOAT32, PAIR), job.group
        token, key_head = divmod(task // job.splits, job.key_heads)
        chosen = job.chosen.tokens + token * job.chosen.stride
        has_list, gathered = are_chosen and exists(job.chosen.tokens), stack(format, gathered_size)
        end = chosen[0] if has_list else job.past + token + 1
        begin = max(end - job.window, 0)
        size = -((begin - end) // (job.splits * KEYS)) * KEYS
        begin += task % job.splits * size
        end = min(begin + size, end)

        queries = job.queries + task // job.splits * group * width
        partials = job.partials + task * group * stride
        for head in range(group):
            store(partials + head * stride, fill(0.0, FLOAT32, stride))
            partials[head * stride + value_width] = NO_SCORE
        all_keys = pointer(job.shelf.keys, format) + key_head * job.shelf.head_stride
        all_values = pointer(job.shelf.values, format) + key_head * job.shelf.head_stride
        for j in range(begin, min(end, begin + BLOCK)):  # each later block by the one before
            prefetch(all_keys + j * width, width)
            prefetch(all_values + j * width, width)
        for start in range(begin, end, BLOCK):
            count, mask = min(end - start, BLOCK), job.mask + (start if exists(job.mask) else 0)
            keys, values = all_keys + start * width, all_values + start * width
            if has_list:
                keys, values = gathered, gathered + ahead
                for j in range(count):
                    copy(keys + j * width, all_keys + chosen[1 + start + j] * width, width)
                    copy(values + j * width, all_values + chosen[1 + start + j] * width, width)
            for head in range(0, group, 2):
                other = min(group - 1 - head, 1)  # 0 if this head is the last, and so both
                first, second = partials + head * stride, partials + (head + other) * stride
                pair = across(queries + head * width, width, other, 2)
                largest = score(pair, keys, count, job.scale, mask, scores)

                spare[0], spare[1] = first[value_width], second[value_width]
                before = _for_each(load(spare, None, 2))
                largest, lanes = maximum(_largest(largest), before), fill(0.0, FLOAT32, PAIR)
                for j in range(0, 2 * count, PAIR):
                    shares = exp(load(scores + j, None, PAIR) - largest)
                    store(scores + j, shares)
                    lanes += shares
                store(spare, largest)
                first[value_width], second[value_width] = spare[0], spare[KEYS]
                store(spare, exp(before - largest))
                kept = first[value_width + 1] * spare[0], second[value_width + 1] * spare[KEYS]
                weigh(first, second, spare, scores, values, count)
                first[value_width + 1] = kept[0] + total(_first(lanes))
                second[value_width + 1] = kept[1] + total(_second(lanes))

    return decode


@specialised
def merge_kernel(width: int) -> Task:
    """For values so wide. A task is one token's head."""
    stride = width + STATE

    def merge(job: AttendJob, task: int) -> None:
        number, head = divmod(task, job.group)
        step, sink = job.group * stride, job.sinks[task % (job.key_heads * job.group)]
        partials = job.partials + (number * job.splits * step + head * stride)
        largest = sink if exists(job.sinks) else NO_SCORE
        for split in range(job.splits):
            largest = max(largest, partials[split * step + width])
        mass = scalar_exp(sink - largest) if exists(job.sinks) else 0.0
        sums = fill(0.0, FLOAT32, width)
        for split in range(job.splits):
            partial = partials + split * step
            share = scalar_exp(partial[width] - largest)
            mass += share * partial[width + 1]
            sums += load(partial, None, width) * share
        store(job.out + task * width, sums / (mass or 1.0))  # or it sees nothing

    return merge
