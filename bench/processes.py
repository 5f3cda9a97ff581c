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

import numbakern
from bench import real_sizes
from numbakern.integrations.transformers import which_path
from numbakern.moe import forward, loops, shard_experts
from numbakern.optim import FusedAdamW
from numbakern.quantized import planning
from numbakern.quantized.planning import viewed
from numbakern.speedtest import layers
from numbakern.speedtest import optimizers as shared
from numbakern.speedtest.models import generating
from numbakern.speedtest.timing import OURS, Contender, Result, race

FIRST_CALLS = {
    "FusedAdamW": "p = torch.ones(9); p.grad = p * 1; numbakern.optim.FusedAdamW([p]).step()",
    "MoEFeedForward": "numbakern.moe.MoEFeedForward(64, 64, 4, 2).requires_grad_(False)"
    "(torch.ones(1, 64).bfloat16())",
}


def first_call(job, folder=None):
    """From after torch's own imports, which for any optimizer include its compiler's."""
    code = (
        "import time, torch; torch.optim.SGD([torch.ones(1)]); t = time.perf_counter(); "
        f"import numbakern; {FIRST_CALLS[job]}; print(time.perf_counter() - t)"
    )
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBAKERN_CACHE_DIR": cache}
        for state in ("cold", "warm"):
            command = [sys.executable, "-W", "ignore", "-c", code]
            yield state, float(subprocess.check_output(command, cwd=folder, env=environment))


def start_up():
    for job in FIRST_CALLS:
        for state, seconds in first_call(job):
            yield Result("Start-up", f"{job}, {state}", 0, OURS, seconds)


def _seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def serial_share():
    """Plan for 112 threads, run on one, and time what lies outside the loops."""
    in_loops, probing, tasks = [], [], []

    def timed(x, *others):
        probing.append(_seconds(loops.moe_feed_forward, x[:0], *others))  # only takes arguments
        in_loops.append(_seconds(loops.moe_feed_forward, x, *others) - probing[-1])

    def counted(weights, **how):
        tasks.append(how["batch_tasks"])
        return viewed(weights, **how)

    torch.set_num_threads(1)
    forward.moe_feed_forward, planning.viewed, torch.get_num_threads = timed, counted, lambda: 112
    for name, shape in layers.SHAPES.items():
        tasks.clear()
        contender, shares = layers.MoEWorkload(shape).contender(layers.ours, 1), []
        for turn in range(60):
            whole = _seconds(contender.run, turn) - probing[-1]
            shares.append(1 - in_loops[-1] / whole)
        for measure, value in (
            ("serial share", statistics.median(shares)),
            ("fewest tasks in a projection", min(tasks) * shape.chosen),
        ):
            yield Result("One token on 112 threads", name, 1, measure, value=value)


def _in_step(function, turns):
    """The median time of `function(turn)`, with the ranks starting together."""
    times = []
    for turn in range(turns):
        dist.barrier()
        start = time.perf_counter()
        function(turn)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.no_grad()
def _sharded_decoder(rank, path):
    """Two layers of Mixtral's widths through `generate()`, on one thread for each rank."""
    whole, part = numbakern.load(path)[0], shard_experts(numbakern.load(path)[0])
    if which_path(part) != "the native decoder":
        raise RuntimeError(f"the sharded model runs on {which_path(part)}")
    runs = {
        "two ranks": generating(part, [[5]], 16).run,
        "one rank": generating(whole, [[5]], 16).run if rank == 0 else lambda _: None,
    }
    rounds = [{name: _in_step(run, 2) for name, run in runs.items()} for _ in range(6)]
    return [
        Result(
            "Sharded decoder, tokens/s", "Mixtral", 16, n, statistics.median(r[n] for r in rounds)
        )
        for n in runs
    ]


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

    results += _sharded_decoder(rank, f"{store}.gguf")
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
    with tempfile.TemporaryDirectory() as folder, real_sizes.file_of("Mixtral-8x7B") as path:
        os.symlink(path, f"{folder}/store.gguf")
        torch.multiprocessing.spawn(_rank, (f"{folder}/store",), nprocs=2)
        with open(f"{folder}/store.json") as file:
            yield from (Result(**row) for row in json.load(file))
