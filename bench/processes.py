"""What takes processes of its own: starting up, the serial share, and two ranks."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from numbakern.runtime.program import Program

from numbakern.moe import shard_experts
from numbakern.optim import FusedAdamW
from numbakern.quantized.kernels.products import MatmulJob
from numbakern.runtime import stalls, threads
from numbakern.speedtest import layers
from numbakern.speedtest import optimizers as shared
from numbakern.speedtest.timing import OURS, Contender, Result, race

FIRST_CALLS = {
    "FusedAdamW": "p = torch.ones(9); p.grad = p * 1; numbakern.optim.FusedAdamW([p]).step()",
    "MoEFeedForward": "numbakern.moe.MoEFeedForward(64, 64, 4, 2).requires_grad_(False)"
    "(torch.ones(1, 64).bfloat16())",
}


def start_up():
    """From after torch's own imports, which for any optimizer include its compiler's."""
    for name, call in FIRST_CALLS.items():
        code = (
            "import time, torch; torch.optim.SGD([torch.ones(1)]); t = time.perf_counter(); "
            f"import numbakern; {call}; print(time.perf_counter() - t)"
        )
        with tempfile.TemporaryDirectory() as folder:
            for state in ("cold", "warm"):
                output = subprocess.check_output(
                    [sys.executable, "-c", code], env=os.environ | {"NUMBAKERN_CACHE_DIR": folder}
                )
                yield Result("Start-up", f"{name}, {state}", 0, OURS, float(output))


def serial_share():
    """Plan for 112 threads, and time what lies outside the program on a pool of one."""
    launches, counts = [], []

    def timing_pool(begin, end, _, entry, frame):
        start = time.perf_counter()
        threads._alone(begin, end, frame)
        launches.append(time.perf_counter() - start)

    def add(program, kernel, job, tasks, waits=True):
        counts.extend([tasks] * isinstance(job, MatmulJob))
        real_add(program, kernel, job, tasks, waits)

    threads._torch_pool, torch.get_num_threads = timing_pool, lambda: 112
    stalls.MAX_REST, real_add, Program.add = 0, Program.add, add
    for name, shape in layers.SHAPES.items():
        contender, shares = layers.MoEWorkload(shape).contender(layers.ours, 1), []
        for turn in range(60):
            launches.clear()
            start = time.perf_counter()
            contender.run(turn)
            shares.append(1 - sum(launches) / (time.perf_counter() - start))
        yield Result(
            "One token on 112 threads", name, 1, "serial share", value=statistics.median(shares)
        )
        yield Result(
            "One token on 112 threads",
            name,
            1,
            "fewest tasks in a projection",
            value=min(counts[-3:]),
        )


def _in_step(function, turns):
    """The median time of `function(turn)`, with the ranks starting together."""
    times = []
    for turn in range(turns):
        dist.barrier()
        start = time.perf_counter()
        function(turn)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _rank(rank, store):
    from torch.distributed.tensor import Shard, distribute_tensor

    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    workload = layers.MoEWorkload(layers.SHAPES["Mixtral"])
    whole, inputs = workload.layers[0], workload.inputs(1)
    part = shard_experts(layers.MoEFeedForward.from_module(whole))
    times = {"two ranks": [], "one process": []}
    for _ in range(5):
        torch.set_num_threads(1)
        times["two ranks"].append(_in_step(lambda turn: part(inputs[turn]), 20))
        torch.set_num_threads(2)
        if rank == 0:  # while the other sleeps in the next barrier
            times["one process"].append(
                race(
                    "", "", 1, {OURS: lambda: Contender(lambda turn: whole(inputs[turn % 97]))}, 0.4
                )[0].seconds
            )
    torch.set_num_threads(1)
    results = [
        Result("Sharded Mixtral", "1 token", 1, name, statistics.median(t))
        for name, t in times.items()
        if t
    ]
    message = torch.zeros(4096)
    results.append(
        Result(
            "Sharded Mixtral",
            "1 token",
            1,
            "its all-reduce",
            _in_step(lambda _: dist.all_reduce(message), 200),
        )
    )

    mesh = dist.init_device_mesh("cpu", (2,))
    for tensors, size in ((500, 1 << 10), (4, 1 << 24)):
        params = []
        for plain in shared.parameters([size] * tensors):
            params.append(distribute_tensor(plain.detach(), mesh, [Shard(0)], src_data_rank=None))
            params[-1].grad = distribute_tensor(plain.grad, mesh, [Shard(0)], src_data_rank=None)
        steps = {
            OURS: FusedAdamW(params).step,
            "torch fused": torch.optim.AdamW(params, fused=True).step,
        }
        rounds = [{n: _in_step(lambda _, s=s: s(), 5) for n, s in steps.items()} for _ in range(5)]
        results += [
            Result(
                "Sharded AdamW",
                f"{tensors} x {size}",
                tensors,
                n,
                statistics.median(r[n] for r in rounds),
            )
            for n in steps
        ]
    if rank == 0:
        with open(f"{store}.json", "w") as file:
            json.dump([vars(result) for result in results], file)


def two_ranks():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (f"{folder}/store",), nprocs=2)
        with open(f"{folder}/store.json") as file:
            yield from (Result(**row) for row in json.load(file))
