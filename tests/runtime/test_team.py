import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numba import njit, prange

import numbakern
from numbakern.codegen import Native, hold_team, threaded
from numbakern.runtime import sleepers, stalls, team, threads
from tests.support import random_layer, run_python

MILLISECOND = 10**6


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def add_up(source, out, runs):
    """Every task reads all that the loop before wrote, so one that starts early is wrong."""
    for task in prange(len(out)):
        total = np.int64(task)
        for i in range(len(source)):
            total += source[i]
        out[task] = total % 1009
        runs[task] += 1


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def chain(ends, values, runs):
    hold_team(1 << 30)
    start = middle = 0
    for end in ends:
        add_up(values[start:middle], values[middle:end], runs[middle:end])
        start, middle = middle, end
    return middle


def check_chain(sizes):
    ends, expected, last = np.cumsum(sizes), [], []
    for tasks in sizes:
        last = [(task + sum(last)) % 1009 for task in range(tasks)]
        expected += last
    values, runs = np.zeros((2, ends[-1]), np.int64)
    assert chain(ends, values, runs) == ends[-1]
    assert values.tolist() == expected
    assert (runs == 1).all()


@pytest.fixture
def stall_record():
    before = stalls.record.copy()
    stalls.record[:] = 0
    yield stalls.record
    stalls.record[:] = before


@pytest.fixture(params=["awake", "asleep"])
def pool(request, backend, stall_record):
    if request.param == "asleep":
        stall_record[[stalls.REST_UNTIL, stalls.MAX_REST]] = 1 << 62


@given(
    sizes=st.lists(st.integers(0, 900), min_size=1, max_size=9),
    count=st.sampled_from([1, 2, 7, 20]),
)
def test_each_task_runs_once_and_sees_all_of_the_loop_before(pool, set_threads, sizes, count):
    set_threads(count)
    check_chain(sizes)


def test_many_short_loops_from_several_callers_at_once(pool, set_threads):
    """Members then keep arriving at loops, and at calls, that are over."""
    set_threads(3)
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(check_chain, [[2, 3, 1, 5] * 50] * 300))


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def meet(arrived, seen):
    """Each task waits for the other, which only a second thread can bring."""
    hold_team(1 << 30)
    for task in prange(2):
        seen[task] = wait_for_other(arrived, task)


@numbakern.codegen.inline
def wait_for_other(arrived, task):
    flags = numbakern.codegen.elements(arrived)
    numbakern.codegen.publish(flags + task, 1)
    for _ in range(300_000):  # ten seconds or more
        if numbakern.codegen.observe(flags + (1 - task)):
            return 1
        numbakern.runtime.clock.nap()
    return 0


def test_tasks_really_run_side_by_side(pool, set_threads):
    set_threads(2)
    time.sleep(0.05)  # a sleeper that is on its way to bed misses a call
    meet(*(flags := np.zeros((2, 2), np.int64)))
    assert flags[1].tolist() == [1, 1]


def test_a_loop_that_sums_into_a_variable_is_refused():
    @threaded
    @njit(parallel=True, fastmath=True, nogil=True)
    def total(count):
        result = 0
        for i in prange(count):
            result += i
        return result

    with pytest.raises(Exception, match="set no variable from outside"):
        total(9)


@pytest.fixture
def replace_pool(set_threads, stall_record):
    def replace(pool):
        pools.append(ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(pool))
        threads.settings[threads.POOL] = ctypes.cast(pools[-1], ctypes.c_void_p).value

    set_threads(3)
    check_chain([1])
    before, pools = threads.settings.copy(), []
    yield replace
    threads.settings[:] = before


def test_a_pool_that_runs_its_threads_one_by_one_cannot_deadlock(replace_pool):
    def backwards(begin, end, _, serve, members):
        for number in reversed(range(begin, end)):
            served.append(team.serve(number, number + 1, members))
        return 0

    served = []
    replace_pool(backwards)
    check_chain([9, 1, 5])
    assert len(served) > 1


def test_if_the_pool_fails_the_caller_works_alone(replace_pool):
    replace_pool(lambda *_: 1)
    check_chain([9, 1, 5])


def test_a_pool_that_stalls_is_rested_and_then_tried_again(replace_pool, stall_record):
    def stalling(begin, end, _, serve, members):
        time.sleep(0.01)
        calls.append(1)
        return team.serve(begin, end, members)

    calls, stall_record[stalls.MAX_REST] = [], 60_000 * MILLISECOND
    stall_record[stalls.REST] = 30_000 * MILLISECOND  # which the next rest doubles
    replace_pool(stalling)
    for _ in range(20):
        check_chain([9, 5])
    assert len(calls) == 3
    assert sleepers.record[sleepers.STARTED] >= 1
    stall_record[stalls.REST_UNTIL] = time.time_ns()
    for _ in range(20):
        check_chain([9, 5])
    assert len(calls) == 4


def test_hiccups_do_not_rest_the_pool(stall_record):
    @Native
    def note(end: int, busy: int):
        stalls.note(0, end, busy)

    stall_record[stalls.MAX_REST] = 2000 * MILLISECOND
    for call in range(1000):
        note((30 if call % 50 == 0 else 1) * MILLISECOND, MILLISECOND)
    assert stall_record[stalls.REST_UNTIL] == 0
    for _ in range(3):
        note(30 * MILLISECOND, MILLISECOND)
    assert stall_record[stalls.REST_UNTIL] > 0


def test_the_backends_give_the_same_bits_and_leave_numbas_setting():
    layer, x, results = random_layer(256, 256), torch.randn(9, 256, requires_grad=True), []
    before = numbakern.get_backend()
    for name in ("torch", "numba"):
        numbakern.set_backend(name)
        assert numbakern.get_backend() == name
        results.append((y := layer(x), *torch.autograd.grad(y, x, y)))
    numbakern.set_backend(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert numba.get_num_threads() == numba.config.NUMBA_NUM_THREADS
    with pytest.raises(ValueError, match=r"use one of \('torch', 'numba'\)"):
        numbakern.set_backend("cuda")


def test_the_numba_backend_follows_torchs_thread_count():
    code = """
        import ctypes, numba, pytest, torch, numbakern
        from numbakern.runtime import stalls, team, threads
        stalls.record[stalls.MAX_REST], seen = 0, []
        layer = numbakern.Int8Linear.from_float(torch.nn.Linear(512, 512))
        with pytest.raises(ValueError, match="not initialized"):
            numba.threading_layer()
        layer(torch.ones(512))

        @ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
        def serve(*arguments):
            seen[-1].add((numba.get_thread_id(), numba.get_num_threads()))
            return team.serve(*arguments)

        threads.settings[threads.SERVE] = ctypes.cast(serve, ctypes.c_void_p).value
        for wanted in (3, 1, 2, 9):
            torch.set_num_threads(wanted)
            seen.append(set())
            layer(torch.ones(512))
        sizes = [(len(s), {size for _, size in s}) for s in seen]
        print(numbakern.get_backend(), *sizes, torch.get_num_threads(), numba.get_num_threads())
    """
    output = run_python(
        code, NUMBAKERN_BACKEND="Numba", NUMBA_NUM_THREADS=4, NUMBA_THREADING_LAYER="omp"
    )
    assert output == "numba (3, {3}) (0, set()) (2, {2}) (4, {4}) 9 4\n"
