"""Whatever could crash or hang runs in a process of its own."""

import pytest

from tests.support import finish, run_python, start_python

pytestmark = pytest.mark.slow

SETUP = """
        import torch
        from numbakern.optim import FusedAdam
        from tests.support import parameter, random_layer
        layer, x = random_layer(256, 512).requires_grad_(False), torch.randn(9, 256).bfloat16()

        def work():
            param = parameter(100_000, value=1.0, grad=1.0)
            FusedAdam([param], lr=0.5).step()
            return torch.equal(layer(x), expected) and param.allclose(torch.tensor(0.5))

        expected = layer(x)
        assert work()
"""


def test_no_kernel_touches_a_neighbouring_page():
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/runtime/guarded.py"]
    assert " passed" in finish(start_python(*arguments))


@pytest.mark.parametrize("first", ["torch", "numba"])
def test_no_global_setting_changes(first, tmp_path):
    code = f"""
        import {first}
        import multiprocessing, os, random, signal, warnings
        import numba, numpy, torch
        torch.set_num_threads(3)
        torch.optim.SGD([torch.ones(1)])  # torch's own lazy imports add warnings filters

        def settings():
            return (
                torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS,
                numba.np.ufunc.parallel._is_initialized,
                multiprocessing.get_start_method(allow_none=True),
                (torch.tensor(1e-38) / 8).item(), numpy.geterr(),
                torch.get_rng_state().tolist(), random.getstate(),
                numpy.random.get_state()[1].tolist(),
                list(warnings.filters), dict(os.environ), signal.getsignal(signal.SIGINT),
            )

        before = settings()
        import numbakern
        param = torch.ones(100_000)
        param.grad = torch.ones(100_000)
        numbakern.optim.FusedAdam([param]).step()
        numbakern.moe.MoEFeedForward(256, 256, 4, 2)(torch.ones(2, 256))
        print([i for i, (a, b) in enumerate(zip(before, settings())) if a != b])
    """
    cache = {"NUMBAKERN_CACHE_DIR": tmp_path} if first == "torch" else {}  # once while compiling
    assert run_python(code, **cache) == "[]\n"


@pytest.mark.parametrize(
    ("layer", "backend"),
    [(layer, "torch") for layer in ("omp", "workqueue", "tbb")]
    + [(layer, "numba") for layer in ("default", "workqueue")],
)
def test_threads_and_children_beside_any_of_numbas_layers(layer, backend):
    code = f"""{SETUP}
        import multiprocessing, numba, numpy
        from concurrent.futures import ThreadPoolExecutor
        try:  # the user's own parallel code, which starts that layer
            numba.njit(parallel=True)(lambda a: (a + 1).sum())(numpy.ones(9))
        except ValueError:  # it is not installed, which must not matter to us
            pass
        torch.set_num_threads(5)  # more than there are cores
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(lambda _: work(), range(64)))

        def child():
            torch.set_num_threads(1)
            assert work()

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, collate_fn=lambda _: work(), timeout=60
        )
        print(process.exitcode, list(loader), work())
    """
    output = run_python(code, NUMBA_THREADING_LAYER=layer, NUMBAKERN_BACKEND=backend)
    assert output == "0 [True, True, True, True] True\n"


def test_a_fork_while_another_thread_compiles(tmp_path):
    code = """
        import multiprocessing, threading, time, torch
        from numbakern.optim import FusedAdam, FusedSGD
        from tests.support import parameter
        torch.optim.SGD([torch.ones(1)]).step()  # torch's own lazy imports
        thread = threading.Thread(target=FusedAdam([parameter(3)]).step)
        children = []
        thread.start()
        while thread.is_alive() and len(children) < 3:
            time.sleep(0.2)
            step = FusedSGD([parameter(3)]).step
            children.append(multiprocessing.get_context("fork").Process(target=step, daemon=True))
            children[-1].start()
        for child in children:
            child.join(90)
        print({child.exitcode for child in children})
    """
    assert run_python(code, NUMBAKERN_CACHE_DIR=tmp_path) == "{0}\n"


def test_a_spawned_child():
    code = f"""{SETUP}
        with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
            print(torch.equal(pool.apply(layer, (x,)), expected), work())
    """
    assert run_python(code) == "True True\n"


def test_python_runs_while_a_kernel_does():
    code = """
        import sys, threading, time, torch
        from tests.support import random_layer
        torch.set_num_threads(1)
        layer = random_layer(1024, 2048, 2).requires_grad_(False)
        x, seen = torch.randn(512, 1024), set()
        layer(x)
        thread = threading.Thread(target=lambda: [layer(x) for _ in range(3)])
        thread.start()
        while frame := sys._current_frames().get(thread.ident):
            seen.add(frame.f_code.co_filename.rpartition("numbakern/")[2])
            time.sleep(0.001)
        print("moe/forward.py" in seen)
    """
    assert run_python(code) == "True\n"


def test_ctrl_c_never_parts_a_parameter_from_its_state():
    code = """
        import random, signal, sys, torch
        from numbakern.optim import FusedAdam

        def interrupt_at(line):
            def trace(frame, event, _):
                nonlocal line
                line -= event == "line"
                if line == 0:
                    sys.settrace(None)
                    signal.raise_signal(signal.SIGINT)
                return trace
            return trace

        def after(steps, tensors):
            params = [torch.zeros(9), torch.zeros(9).double(), torch.zeros(9, 2)[:, 0]][:tensors]
            optimizer = FusedAdam(params, lr=1.0, betas=(0.5, 0.5))
            for param in params:
                param.grad = torch.ones_like(param)
            for _ in range(steps):
                optimizer.step()
            return params, optimizer

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        random.seed(0)
        after(2, 3)  # compiles
        interrupted = 0
        for trial in range(600):
            lines, (_, twin) = [], after(trial % 3, 2 + trial % 2)
            sys.settrace(count := lambda _, event, __: lines.append(event) or count)
            twin.step()
            sys.settrace(None)
            params, optimizer = after(trial % 3, 2 + trial % 2)
            sys.settrace(interrupt_at(random.randrange(1, lines.count("line"))))
            try:
                optimizer.step()
            except KeyboardInterrupt:
                interrupted += 1
            sys.settrace(None)
            for param in params:
                state = optimizer.state.get(param) or {"step": 0, "exp_avg": torch.zeros(9)}
                steps = float(state["step"])
                assert (param + steps).abs().max() < 1e-5, trial
                assert (state["exp_avg"] == 1 - 0.5**steps).all(), trial
        print(interrupted > 550)
    """
    assert run_python(code) == "True\n"


def test_offsets_past_two_to_the_31():
    code = """
        import mmap, torch
        from numbakern.moe import fused_experts
        from numbakern.optim import FusedSGD
        from tests.support import random_experts

        experts, x = random_experts(2, 8, 8), torch.randn(3, 8, requires_grad=True)
        routes = torch.tensor([[0, 1]] * 3), torch.rand(3, 2)
        room = torch.empty((1 << 32) + 999, dtype=torch.int8)  # of which few pages are touched
        far = room.as_strided((2, 8, 8), (1 << 31, 1 << 28, 1)).copy_(experts.w1)
        results = [fused_experts(x, *routes, w1, *experts[1:6]) for w1 in (experts.w1, far)]
        assert torch.equal(*results)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in results))

        param = room[: (1 << 32) + 200].view(torch.bfloat16).zero_()
        zeros = mmap.mmap(-1, param.nbytes, mmap.MAP_PRIVATE)  # which take no memory until written
        param.grad = torch.frombuffer(zeros, dtype=param.dtype)
        param.grad[[0, -101, -100, -1]] = -1
        optimizer = FusedSGD([param], lr=1, skip_nonfinite=True)
        optimizer.step()
        print(param[[0, -102, -101, -100, -1]].tolist(), optimizer.grad_norm.item())
    """
    assert run_python(code) == "[1.0, 0.0, 1.0, 1.0, 1.0] 2.0\n"


def test_100_000_calls_leak_nothing():
    code = """
        import gc, sys, torch
        from numbakern.optim import FusedAdam
        from numbakern.runtime.machine import process_bytes
        from tests.support import parameter, random_layer
        layer, optimizer = random_layer(8, 8).requires_grad_(False), FusedAdam([parameter(8)])

        def used(calls):
            for call in range(calls):
                layer(torch.ones(1 + call % 3, 8))
                optimizer.step()
            gc.collect()
            return sys.getallocatedblocks(), process_bytes("RssAnon") or 0

        before, after = used(1000), used(100_000)
        print(after[0] - before[0], after[1] - before[1])
    """
    blocks, size = map(int, run_python(code).split())
    assert blocks < 1000
    assert size < 1 << 20  # ten bytes a call


def test_other_default_dtypes_and_devices_do_not_reach_the_kernels():
    code = f"""{SETUP}
        param = parameter(9, value=1.0, grad=1.0)
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        FusedAdam([param], lr=0.5, max_grad_norm=99.0).step()
        y = layer(x[None].requires_grad_())
        y.sum().backward()
        print(torch.equal(y[0], expected), param[0].item())
    """
    assert run_python(code) == "True 0.5\n"
