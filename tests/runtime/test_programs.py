import threading
from typing import NamedTuple

import numba
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import numbakern
from numbakern.codegen import Integers, kernel
from numbakern.runtime import stalls, threads
from numbakern.runtime.program import Program
from tests.support import random_layer, run_python


class Job(NamedTuple):
    source: Integers
    size: int
    out: Integers
    fails_at: int = -1


@kernel
def add_up(job: Job, task: int):
    """Every task reads all that the phase before wrote, so one that starts early is wrong."""
    total = task
    for i in range(job.size):
        total += job.source[i]
    job.out[task] = total % 1009
    return 7 if task == job.fails_at else 0


def chain(sizes, fails_at=-1):
    program = Program()
    (out,), source, size = program.arguments(1), 0, 0
    for number, tasks in enumerate(sizes, 1):
        target = out if number == len(sizes) else program.room(8 * tasks)
        program.add(add_up, Job(source, size, target, fails_at), tasks)
        source, size = target, tasks
    return program.finish(1 << 30)


def expected(sizes):
    values = []
    for tasks in sizes:
        values = [(task + sum(values)) % 1009 for task in range(tasks)]
    return values


@pytest.fixture(params=["awake", "asleep"])
def pool(request, backend, monkeypatch):
    monkeypatch.setattr(threads._stalls, "rest_until", 1 << 62 if request.param == "asleep" else 0)


@given(
    sizes=st.lists(st.integers(0, 900), min_size=1, max_size=9), count=st.sampled_from([1, 2, 7])
)
def test_a_phase_sees_all_of_the_one_before(pool, set_threads, sizes, count):
    set_threads(count)
    out = torch.zeros(sizes[-1], dtype=torch.int64)
    assert chain(sizes)(out.data_ptr()) == 0
    assert out.tolist() == expected(sizes)


def test_a_task_can_stop_the_program(pool):
    out = torch.full((3,), -1)
    assert chain([500, 3], fails_at=400)(out.data_ptr()) == 7
    assert out.tolist() == [-1] * 3


@pytest.fixture
def replace_pool(monkeypatch, set_threads):
    set_threads(3)
    monkeypatch.setattr(threads, "_backend", "torch")
    monkeypatch.setattr(threads, "_stalls", stalls.Stalls())
    monkeypatch.setattr(stalls, "MAX_REST", 10**9)
    return lambda pool: monkeypatch.setattr(threads, "_torch_pool", pool)


def test_a_pool_that_runs_its_workers_one_by_one_cannot_deadlock(replace_pool):
    def backwards(begin, end, _, entry, frame):
        for number in reversed(range(begin, end)):
            threads._alone(number, number + 1, frame)

    replace_pool(backwards)
    out = torch.zeros(5, dtype=torch.int64)
    chain([9, 1, 5])(out.data_ptr())
    assert out.tolist() == expected([9, 1, 5])


def test_an_error_of_the_pool_is_raised(replace_pool):
    replace_pool(lambda *_: 1)
    with pytest.raises(RuntimeError, match="could not run a kernel"):
        random_layer(256, 256)(torch.randn(4, 256))


def test_a_pool_that_stalls_is_rested_and_then_tried_again(replace_pool, monkeypatch):
    def stalling(*arguments):
        now[0] += 10_000_000
        calls.append(now[0])
        return real(*arguments)

    now, calls, real, out = [0], [], threads._torch_pool, torch.zeros(1, dtype=torch.int64)
    monkeypatch.setattr(threads, "monotonic_ns", lambda: now[0])
    replace_pool(stalling)
    run = chain([1])
    for _ in range(50):
        run(out.data_ptr())
        now[0] += 100_000_000
    assert 5 <= len(calls) <= 12
    assert "numbakern" in [thread.name for thread in threading.enumerate()]


def test_hiccups_do_not_rest_the_pool():
    watch, millisecond = stalls.Stalls(), 10**6
    for call in range(1000):
        watch.note(0, (30 if call % 50 == 0 else 1) * millisecond, millisecond)
    assert watch.rest_until == 0


def test_the_backends_give_the_same_bits_and_leave_numbas_setting(monkeypatch):
    layer, x, results = random_layer(256, 256), torch.randn(9, 256, requires_grad=True), []
    monkeypatch.setattr(threads, "_backend", "torch")
    for name in ("torch", "numba"):
        numbakern.set_backend(name)
        assert numbakern.get_backend() == name
        results.append((y := layer(x), *torch.autograd.grad(y, x, y)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert numba.get_num_threads() == numba.config.NUMBA_NUM_THREADS
    with pytest.raises(ValueError, match=r"use one of \('torch', 'numba'\)"):
        numbakern.set_backend("cuda")


def test_the_numba_backend_follows_torchs_thread_count():
    code = """
        import numba, pytest, torch, numbakern
        from numbakern.runtime import numba_pool, stalls
        stalls.MAX_REST, real, seen = 0, numba_pool.run_workers, []
        layer = numbakern.Int8Linear.from_float(torch.nn.Linear(512, 512))
        with pytest.raises(ValueError, match="not initialized"):
            numba.threading_layer()
        numba_pool.prepare()
        count = numba.get_num_threads
        numba_pool.run_workers = lambda *arguments: seen.append(count()) or real(*arguments)
        for wanted in (3, 1, 2, 9):
            torch.set_num_threads(wanted)
            layer(torch.ones(512))
        print(numbakern.get_backend(), seen, torch.get_num_threads())
    """
    output = run_python(code, NUMBAKERN_BACKEND="Numba", NUMBA_NUM_THREADS=4)
    assert output == "numba [3, 2, 4] 9\n"
