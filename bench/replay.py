"""An estimate for many cores: each loop's tasks are timed on one thread, and dealt out to more.

It shows what a step's division into tasks allows. It leaves out the memory's bandwidth, which
bounds decoding on real machines, and it assumes what a loop costs to start and to end.
"""

import heapq
import os
import re
from unittest.mock import patch

import numpy as np
import torch

import numbakern
from bench import real_sizes
from numbakern.codegen import INT64, Native, call_at, linked, pointer, shared_words
from numbakern.codegen.loops import SHARE_LOOP
from numbakern.decoder import Feed
from numbakern.runtime.clock import now
from numbakern.speedtest.timing import Result

SUITE = "Estimated speed-up over one thread"
SHAPES = "Llama 3 8B|Mixtral|Qwen3-30B|Qwen3.5-35B|GLM-4.7"
THREADS, LOOP_NANOSECONDS, TURNS = (8, 16, 64), 1500, 9
CASES = {"decode at 0": (0, 1), "decode at 2048": (2048, 1), "prompt of 512": (0, 512)}
# How many words are in use, and for each loop: its tasks, its start, and each task's end.
_log, _log_address = shared_words("replay", 1 << 22)


@Native
def _recording_loop(body: int, closure: int, tasks: int) -> None:
    log = pointer(_log_address(), INT64)
    if tasks > 0:
        own = log + (1 + log[0])
        own[0], own[1] = tasks, now()
        for task in range(tasks):
            call_at(body, (closure, task))
            own[2 + task] = now()
        log[0] += 2 + tasks


def recorded(step):
    """Each loop's tasks in nanoseconds, and the time between the loops."""
    _log[0], at, loops = 0, 1, []
    step()
    while at <= _log[0]:
        times = _log[at + 1 : at + 2 + _log[at]]
        loops.append((times[1:] - times[:-1]).tolist())
        at += 1 + len(times)
    return loops, int(_log[_log[0]] - _log[2]) - sum(map(sum, loops))


def replayed(tasks, threads):
    """A free thread takes the next task."""
    ends = [0] * threads
    for task in tasks:
        heapq.heapreplace(ends, ends[0] + task)
    return max(ends) + LOOP_NANOSECONDS * (len(tasks) > 1)


def turns(decoder, depth, tokens, threads):
    """`recorded`, for steps that are planned for so many threads.

    Single tokens differ, so that their experts are not in cache, and a prompt is always the same.
    """
    words, cache = torch.randint(3, decoder.vocabulary, (TURNS,)).tolist(), decoder.new_cache()
    prompt = torch.arange(3, 3 + tokens).tolist()
    cache.reserve(depth)
    cache.length = depth  # what it holds does not bear on the time
    with patch.object(torch, "get_num_threads", lambda: threads):
        for word in words[: 3 if tokens > 1 else None]:
            _log[0], feed = 0, Feed(prompt if tokens > 1 else [word], cache.fork(depth))
            yield recorded(lambda feed=feed: decoder.step([feed]))


def speed_up(turns, threads):
    """By each task's quickest turn, since others' work only ever adds time."""
    steps, serial = zip(*turns, strict=True)
    loops = [np.min(times, 0).tolist() for times in zip(*steps, strict=True)]
    shared = sum(replayed(tasks, threads) for tasks in loops)
    return (sum(map(sum, loops)) + min(serial)) / (shared + min(serial))


def start_recording():
    """Before any loop has been loaded in this process."""
    torch.set_num_threads(1)
    import numbakern.runtime.threads  # noqa: F401 (which links its own)

    linked(SHARE_LOOP, lambda: _recording_loop.address)


def estimates():
    start_recording()
    for name in real_sizes.SHAPES:
        if not re.search(os.environ.get("SHAPES", SHAPES), name):
            continue
        with real_sizes.file_of(name) as path:
            decoder = numbakern.Engine(path).model.runner
            decoder(torch.arange(decoder.vocabulary)[None, :512])  # which maps all the experts
            for case, (depth, tokens) in CASES.items():
                for threads in THREADS:
                    gain = speed_up(turns(decoder, depth, tokens, threads), threads)
                    yield Result(
                        SUITE, f"{name}, {case}", threads, f"{threads} threads", value=gain
                    )
