"""This package beside its last release, each in processes of its own, which take turns."""

import compileall
import tempfile
import time
from contextlib import ExitStack
from itertools import product
from statistics import mean, median

from bench import asked, processes, released
from bench.threads import BUSY_WORKS, ROOT
from numbakern.speedtest.timing import OURS, SETTLE_SECONDS, Result

COMMIT = "8de2c02"
SUITE, RELEASE = "Beside the last release", f"{OURS} at {COMMIT}"
PAIRS = 3  # of processes, since where one's memory lies moves its times by a few percent


def _race(folders, work, loops, rounds, seconds, average):
    figures = {name: [] for name in folders}
    for _ in range(PAIRS):
        with ExitStack() as stack:
            children = {name: asked.start(stack, folder) for name, folder in folders.items()}
            for ask in children.values():
                ask(work, 0)
            for _ in range(loops):
                asked.keep_a_core_busy(stack)
            for name in [*children, *reversed(children)] * rounds:
                time.sleep(SETTLE_SECONDS)
                figures[name].append(average(children[name](work, seconds)))
    case = f"{work}, {loops} busy" if loops else work
    return [Result(SUITE, case, 1, name, average(found)) for name, found in figures.items()]


def _start_up(folders, job):
    times = {key: [] for key in product(("cold", "warm"), folders)}
    for name in [*folders, *reversed(folders)] * 3:
        for state, seconds in processes.first_call(job, folders[name], warm_calls=2):
            times[state, name].append(seconds)
    for (state, name), found in times.items():
        yield Result(SUITE, f"Start-up, {job}, {state}", 1, name, median(found))


def beside_the_release():
    with tempfile.TemporaryDirectory() as folder:
        released.unpack(COMMIT, folder)
        folders = {OURS: ROOT, RELEASE: folder}
        for root in folders.values():  # as pip does
            compileall.compile_dir(f"{root}/numbakern", quiet=1)
        for work in asked.WORKS:
            yield from _race(folders, work, 0, 6, 0.1, median)
        for work, loops in product(BUSY_WORKS, (1, 2)):  # a median would hide lost time slices
            yield from _race(folders, work, loops, 2, 1, mean)
        for job in processes.FIRST_CALLS:
            yield from _start_up(folders, job)
