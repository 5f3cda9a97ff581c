"""This package beside its last release. Each figure is our speed over that one's."""

import compileall
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from itertools import chain, count, product
from pathlib import Path
from statistics import mean, median

import torch

import numbakern
from bench import asked, processes, released
from bench.threads import ROOT
from numbakern.speedtest import layers, optimizers
from numbakern.speedtest.timing import SETTLE_SECONDS, Result
from synthetic.weights import random_stored

COMMIT, SUITE = "8de2c02", "Speed over the last release"
SECONDS = 6  # for each case


def _imported(folder):
    """Under another name, so that it and its operators can live in this process."""
    released.unpack(COMMIT, folder)
    for file in Path(folder, "numbakern").rename(Path(folder, "lastkern")).rglob("*.py"):
        file.write_text(file.read_text().replace("numbakern", "lastkern"))
    sys.path.append(folder)
    return import_module("lastkern")


def _steps(packages, name, params, **options):
    ours, theirs = (getattr(one.optim, name)(params, **options) for one in packages)
    theirs.step()
    ours.state = theirs.state  # where memory lies moves a step's time by more than we look for
    return lambda _: ours.step(), lambda _: theirs.step()


def _optimizers(packages):
    for tensors, size in ((1000, 1 << 10), (1, 1 << 10), (1, 1 << 17), (200, 1 << 16)):
        params = optimizers.parameters([size] * tensors)
        yield f"AdamW, {tensors} x {size >> 10}K", _steps(packages, "FusedAdamW", params)
    yield "AdamW, 200 x 64K, clipped", _steps(packages, "FusedAdamW", params, max_grad_norm=1.0)
    params = optimizers.parameters([1 << 26], torch.bfloat16)
    yield "AdamW, 1 x 64M bf16", _steps(packages, "FusedAdamW", params)
    table, rows = torch.randn(100_000, 64), torch.randint(100_000, (1, 16_384))
    values = torch.randn(16_384, 64)
    table.grad = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=True)
    yield "Sparse Adam, 16K lookups", _steps(packages, "FusedSparseAdam", [table])


def _twin(package, layer):
    """The release's layer, on the same tensors."""
    with torch.device("meta"):
        if isinstance(layer, numbakern.Int8Linear):
            twin = package.Int8Linear(layer.in_features, layer.out_features)
        else:
            inner, chosen = layer.cond_ffn.w1.shape[1], layer.num_activated_experts
            twin = package.moe.MoEFeedForward(layer.dim, inner, layer.num_experts, chosen)
    twin.load_state_dict(layer.state_dict(), assign=True)
    return twin


def _and_back(layer):
    def run(x):
        with torch.enable_grad():
            (y := layer(x.detach().requires_grad_())).sum().backward()
        return y

    return run


def _layers(packages):
    builders = layers.ours, partial(_twin, packages[1])
    work = layers.LinearWorkload(1024, 1024)
    yield "Linear 1024 x 1024, 1 token", [work.contender(build, 1).run for build in builders]
    for name, counts in (("Mixtral", (1,)), ("Qwen3", (1,)), ("Granite", (1, 16, 512))):
        work = layers.MoEWorkload(layers.SHAPES[name])
        for tokens in counts:
            case = f"MoE {name}, {tokens} token{'s' * (tokens > 1)}"
            yield case, [work.contender(build, tokens).run for build in builders]
    trained = [lambda layer, build=build: _and_back(build(layer)) for build in builders]
    yield "MoE Granite, 64 tokens and back", [work.contender(build, 64).run for build in trained]


def _decoder(package, stored):
    """Twelve layers of Granite's widths. `stored` gives each package the same codes."""
    d, numbers = package.decoder, count()

    def linear(*shape):
        return d.Linear(package.QuantizedWeight(*stored(next(numbers), *shape)))

    torch.manual_seed(0)
    blocks, norm = [], d.Norm(torch.ones(1024))
    for router in torch.randn(12, 32, 1024) / 32:
        attention = d.Attention(*(linear(rows, 1024) for rows in (1024, 512, 512, 1024)))
        experts = d.FeedForward(linear(32, 512, 1024), linear(32, 512, 1024), linear(32, 1024, 512))
        mixture = d.Mixture(d.Linear(router), experts, chosen=8)
        blocks += [d.Block(norm, attention, 0.2), d.Block(norm, mixture, 0.2)]
    head, frequencies = linear(12_288, 1024), 10_000 ** -torch.linspace(0, 1, 32)
    return d.Decoder(d.Description(head.weight, tuple(blocks), norm, head, frequencies))


def _decoders(packages):
    for name in ("Q4_K", "int8"):
        stored = cache(lambda _, *shape, name=name: (name, *random_stored(name, *shape)))
        models = [_decoder(package, stored) for package in packages]
        for tokens in (1, 128):
            ids = torch.randint(12_288, (97, 1, tokens))
            case = f"Decoder in {name}, {tokens} token{'s' * (tokens > 1)}"
            yield case, [lambda turn, m=model, ids=ids: m(ids[turn % 97]) for model in models]


def _seconds_of_a_call(call, turns):
    times, stop = [], time.perf_counter() + 0.01
    while (start := time.perf_counter()) < stop:
        call(next(turns))
        times.append(time.perf_counter() - start)
    return median(times)


def _in_turns(ours, theirs):
    timed, ratios = partial(_seconds_of_a_call, turns=count()), []
    for call in (ours, theirs) * 3:
        timed(call)
    stop = time.perf_counter() + SECONDS
    while time.perf_counter() < stop or len(ratios) < 20:
        first, second, third, fourth = map(timed, (ours, theirs, theirs, ours))
        ratios += [second / first, third / fourth]
    return median(ratios)


def _beside_busy_loops(folders):
    """Means, since a median would hide the calls that lose a time slice."""
    with ExitStack() as stack:
        children = [asked.start(stack, folder) for folder in folders]
        for ask, work in product(children, asked.WORKS):
            ask(work, 0)
        for loops in (1, 2):
            asked.keep_a_core_busy(stack)
            for work in asked.WORKS:
                means = [[], []]
                for side in (0, 1, 1, 0) * 6:
                    time.sleep(SETTLE_SECONDS)
                    means[side].append(mean(children[side](work, 1)))
                yield f"{work}, {loops} busy", mean(means[1]) / mean(means[0])


def _starting_up(folders):
    for folder in folders:  # as pip does
        compileall.compile_dir(Path(folder, "numbakern"), quiet=1)
    for job in processes.FIRST_CALLS:
        turns = [dict(processes.first_call(job, folders[side])) for side in (0, 1) * 7]
        for state in ("cold", "warm"):  # the quickest, since others' work only ever adds time
            ours, theirs = (min(turn[state] for turn in turns[side::2]) for side in (0, 1))
            yield f"Start-up, {job}, {state}", theirs / ours


def _results(ratios):
    return [Result(SUITE, f"at {COMMIT}", 1, case, value=ratio) for case, ratio in ratios]


@torch.no_grad()
def in_one_process():
    with tempfile.TemporaryDirectory() as folder:
        packages = numbakern, _imported(folder)
        cases = chain(_optimizers(packages), _layers(packages), _decoders(packages))
        return _results((case, _in_turns(*calls)) for case, calls in cases)


def in_several():
    with tempfile.TemporaryDirectory() as folder:
        released.unpack(COMMIT, folder)
        return _results(chain(_beside_busy_loops((ROOT, folder)), _starting_up((ROOT, folder))))
