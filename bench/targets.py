"""The project's speed and memory targets, each worked out from the results.

python -m bench.targets [RESULTS.json]
"""

import math
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

from bench import commands, publish, real_sizes, recommenders, regressions, serving, shapes, steps
from bench.formats import MAIN_TYPES, NEAREST, OTHER_TYPES
from numbakern.speedtest.layers import OURS_INT8, SHAPES
from numbakern.speedtest.timing import LIMIT, ON_NUMBA, OURS, Result

ON_AVX2 = ", AVX2 alone"  # ends the name of a suite in which both sides are limited to it
FLOAT_PEERS = ("torch int8pack", "torch fp32", "torch bf16", "ONNX Runtime")


class Target(NamedTuple):
    work: str
    measure: str
    value: float | None  # None if it was not measured
    goal: float
    is_ceiling: bool = False

    @property
    def is_met(self) -> bool:
        return self.value <= self.goal if self.is_ceiling else self.value >= self.goal


class Lookup:
    def __init__(self, results: list[Result]) -> None:
        self.results = results

    def numbers(self, suite: str, case: str) -> dict[str, float]:
        rows = [r for r in self.results if (r.suite, r.case) == (suite, case)]
        return {r.contender: r.seconds or r.value for r in rows if r.seconds or r.value}

    def ratio(self, suite: str, case: str, *peers: str, ours: str = OURS) -> float | None:
        """The best of `peers` over ours. With none named, the best that is not ours."""
        numbers = self.numbers(suite, case)
        peers = peers or tuple(n for n in numbers if not n.startswith((OURS, LIMIT)))
        best = min((numbers[peer] for peer in peers if peer in numbers), default=None)
        return best / numbers[ours] if best and ours in numbers else None

    def against(self, suite: str, case: str, goals: dict, ours: str = OURS) -> Iterator[Target]:
        for peer, goal in goals.items():
            names = {"best peer": (), "best float peer": FLOAT_PEERS}.get(peer, (peer,))
            if peer == "gpt-fast compiled":
                names = (peer, "gpt-fast compiled and tuned")
            work = f"{suite.removesuffix(', tokens/s')}, {case}{ours.removeprefix(OURS)}"
            yield Target(
                work, f"speed over {peer}", self.ratio(suite, case, *names, ours=ours), goal
            )


def optimizer_targets(find: Lookup) -> Iterator[Target]:
    for case in ("1 x 64M", "200 x 64K"):
        yield from find.against(
            "AdamW", f"{case} float32", {LIMIT: 0.92, "torch fused": 1, "DeepSpeed": 1}
        )
        yield from find.against("AdamW", f"{case} bfloat16", {"torch fused": 1.7, "DeepSpeed": 1.3})
    yield from find.against("AdamW", "1000 x 1K float32", {"torch fused": 2})
    for case, peer, goal in (
        ("clipping", "torch clip and fused", 1.35),
        ("bf16 moments", "torch fused", 1.3),
        ("master weights", "torch recipe", 1.4),
        ("stochastic rounding", "plain bf16", 0.83),
        ("denormal moments", "normal moments", 0.91),
        ("SGD", LIMIT, 0.9),
        ("Adagrad", LIMIT, 0.9),
    ):
        yield from find.against("Options on GPT-2", case, {peer: goal})
    for rule in ("SGD", "Adagrad"):
        yield from find.against("Small tensors", rule, {"torch fused": 1.5})
    case, early = "GPT-2, 128 tokens", f"{OURS}, in backward"
    yield from find.against("Training iteration", case, {OURS: 1}, ours=early)
    peaks = find.numbers("Iteration's peak over the gradients' size", case)
    yield Target(
        "GPT-2 in backward",
        "peak saved, over the gradients",
        peaks[OURS] - peaks[early] if peaks else None,
        0.6,
    )
    yield from find.against("Sharded AdamW", "500 x 1024", {"torch fused": 1.5})
    yield from find.against("Sharded AdamW", f"4 x {1 << 24}", {"torch fused": 1})


def sparse_targets(find: Lookup) -> Iterator[Target]:
    for cpu, rule in product(("", ON_AVX2), ("Adam", "Adagrad")):
        yield from find.against(f"Sparse step{cpu}", rule, {"torch": 5})
        yield from find.against(f"Recommender iteration{cpu}", rule, {"best peer": 2})
    # FBGEMM has no Adam for the CPU.
    for cpu, rule, bag in product(
        ("", ON_AVX2), ("Adagrad", "row-wise Adagrad"), recommenders.BAGS
    ):
        suite, case = f"Sparse backward and step{cpu}", f"{rule}, bags of {bag}"
        yield from find.against(suite, case, {"FBGEMM": 1})


def step_targets(find: Lookup) -> Iterator[Target]:
    size = find.numbers("8-bit state, bytes a parameter", "GPT-2").get(OURS)
    yield Target("8-bit state, GPT-2", "bytes a parameter", size, 2.1, True)
    for cpu in ("", ON_AVX2):
        for case, sizes in steps.CASES.items():
            goal = 1.3 if sum(sizes) <= steps.CACHED_ELEMENTS else 1
            yield from find.against(f"AdamW beside torch{cpu}", case, {"torch fused": goal})
        for size in steps.ONE_SMALL:
            yield from find.against(
                f"AdamW on one small tensor{cpu}", f"{size:,}", {"DeepSpeed": 1}
            )
        for case in steps.LARGE:
            suite = f"AdamW in fewer bits{cpu}"
            for work in (f"bf16, {case}", f"bf16 moments, {case}"):  # either goal will do
                at_limit = (find.ratio(suite, work, LIMIT) or 0) >= 0.9
                goals = {LIMIT: 0.9} if at_limit else {"torch fused": 1.6}
                yield from find.against(suite, work, goals)
            goals = {"torch fused": 1, "bitsandbytes": 10}
            yield from find.against(suite, f"8-bit state, {case}", goals)
            for name in ("AdamW with the average", "Lion", "RMSprop"):
                yield from find.against(f"More rules{cpu}", f"{name}, {case}", {LIMIT: 0.9})


def layer_targets(find: Lookup) -> Iterator[Target]:
    mixtral = {
        LIMIT: 0.9,
        "ggml Q8_0": 1.3,
        "torch int8pack": 1.4,
        "gpt-fast compiled": 3,
        "best peer": 1,
    }
    for name in SHAPES:
        suite, is_large = f"MoE {name}", name == "Mixtral"
        yield from find.against(
            suite, "1 token", mixtral if is_large else {LIMIT: 0.8, "best peer": 1}
        )
        for case in ("4 tokens", "16 tokens", "64 tokens"):  # either goal will do
            at_limit = (find.ratio(suite, case, LIMIT) or 0) >= 0.9
            yield from find.against(suite, case, {LIMIT: 0.9} if at_limit else {"best peer": 1.3})
        yield from find.against(
            suite, "512 tokens", {"ggml Q8_0": 4, "best float peer": 1.15 if is_large else 1.8}
        )
        yield from find.against(suite, "512 tokens", {"best peer": 1.5}, ours=OURS_INT8)
        for other, goal in (("backward", 3), ("forward, 5,120 tokens", 11)):
            yield Target(
                f"{suite}, {other}",
                "time over forward, 512 tokens",
                find.ratio("MoE passes", name, other, ours="forward"),
                goal,
                True,
            )
        for tokens, goal in ((1, 5), (5120, 256)):
            size = find.numbers("MoE scratch, MB", f"{name}, {tokens}").get(OURS)
            yield Target(f"{suite}, {tokens:,} at once", "scratch, MB", size, goal, True)
    for suite in ("Linear 4096 x 4096", "Linear 11008 x 4096"):
        yield from find.against(suite, "1 token", {LIMIT: 0.9})
        yield from find.against(suite, "512 tokens", {"torch int8pack": 2})
    ratio = find.ratio("Sharded Mixtral", "1 token", "one process", ours="two ranks")
    yield Target("Mixtral on two ranks", "speed over one process", ratio, 0.85)
    ratio = find.ratio("Sharded decoder, tokens/s", "Mixtral", "one rank", ours="two ranks")
    yield Target("Mixtral's decoder on two ranks", "speed over one such rank", ratio, 1.6)


def family_targets(find: Lookup) -> Iterator[Target]:
    for name in real_sizes.SHAPES:
        goal, is_headline = 1.4 if name == "Qwen3.5-35B-A3B" else 1.2, name in real_sizes.MAIN
        for case in (f"{name}, decode at 0", f"{name}, decode at {shapes.DEPTH}"):
            yield from find.against(shapes.SUITE, case, {"best peer": goal})
            if is_headline and (find.ratio(shapes.SUITE, case) or 0) < 1.5:  # either goal will do
                yield from find.against(shapes.SUITE, case, {LIMIT: 0.8})
        case = f"{name}, prompt of {shapes.PROMPT}"
        yield from find.against(shapes.SUITE, case, {"best peer": 1.5 if is_headline else goal})
        yield from find.against(shapes.SUITE, f"{name}, prompt of {shapes.FEW}", {"best peer": 1})
        ratio = find.ratio(shapes.MEMORY, name, OURS, ours="llama.cpp")
        yield Target(f"{name}, a sequence", "memory over llama.cpp's", ratio, 1, True)
    times = find.numbers(commands.SUITE, "Granite Q4_K_M")
    extra = times[OURS] - times[commands.IMPORTS] if times else None
    yield Target(commands.SUITE, f"seconds after {commands.IMPORTS}", extra, 1.5, True)
    yield from find.against(commands.COMPILING, "Granite Q4_K_M", {commands.RELEASED: 2})


def model_targets(find: Lookup) -> Iterator[Target]:
    ratio = find.ratio("Granite beside Numba's layers, tokens/s", "decode", "omp", ours="workqueue")
    yield Target("Granite, decode under workqueue", "speed over that under omp", ratio, 0.85)
    for ours, goal in (("int8 experts", 1.1), ("int8 experts and activations", 1.5)):
        ratio = find.ratio(
            "Granite quality", "KL from fp32", ours, ours="int8 experts in plain torch"
        )
        yield Target(f"Granite, {ours}", "KL over plain torch's", ratio, goal, True)
        yield Target(
            f"Granite, {ours}",
            "perplexity over fp32's",
            find.ratio("Granite quality", "perplexity", ours, ours="fp32"),
            1.01,
            True,
        )
    sizes = find.numbers("Granite memory, GB", "weights")
    yield Target(
        "Granite",
        "weights over bf16's",
        find.ratio("Granite memory, GB", "weights", OURS, ours="transformers bf16"),
        0.55,
        True,
    )
    extra = (
        (sizes[f"{OURS}, private peak while loading"] - sizes[OURS]) / sizes["one layer in bf16"]
        if sizes
        else None
    )
    yield Target("Granite, loading", "layers beyond the final size", extra, 2, True)
    starts = {"saved Granite, first token": 3}
    starts |= {
        f"{job}, {state}": goal
        for job in ("FusedAdamW", "MoEFeedForward")
        for state, goal in (("cold", 6), ("warm", 1.5))
    }
    for case, goal in starts.items():
        yield Target(
            f"Start-up, {case}", "seconds", find.numbers("Start-up", case).get(OURS), goal, True
        )


def thread_targets(find: Lookup) -> Iterator[Target]:
    for case in ("AdamW, 1 x 64M float32", *(f"MoE {name}, 1 token" for name in SHAPES)):
        yield from find.against("Backends", case, {OURS: 0.95}, ours=ON_NUMBA)
    for work, loops in product(("MoE Granite, 1 token", "AdamW, 200 x 64K"), (1, 2, 3)):
        case = f"{work}, {loops} busy"
        ratio = find.ratio("Beside busy loops", case, OURS, ours=f"{OURS}, passive OpenMP")
        yield Target(
            f"Beside busy loops, {case}", "mean time over passive OpenMP's", ratio, 2, True
        )


def release_targets(find: Lookup) -> Iterator[Target]:
    ratios = [r.value for r in find.results if r.suite == regressions.SUITE]
    yield Target(regressions.SUITE, "speed in the worst case", min(ratios, default=None), 0.97)


def format_targets(find: Lookup) -> Iterator[Target]:
    for shape, name in product(SHAPES, MAIN_TYPES):  # either goal will do for one token
        suite = f"Formats, {shape}, 1 token"
        at_limit = (find.ratio(suite, name, LIMIT) or 0) >= 0.85
        yield from find.against(suite, name, {LIMIT: 0.85} if at_limit else {"best peer": 1.2})
        yield from find.against(f"Formats, {shape}, 8 tokens", name, {"best peer": 1})
        yield from find.against(f"Formats, {shape}, 512 tokens", name, {"best peer": 1.3})
    for name, case in product(OTHER_TYPES, ("1 token", "8 tokens", "512 tokens")):
        yield from find.against(f"Formats, Granite, {case}", name, {"best peer": 1})
    for name, count in product(NEAREST, (1, 512)):
        suite = f"Safetensors formats, Granite, {count} at once"
        yield from find.against(suite, name, {f"{OURS}, nearest GGUF type": 0.85})
    suite = "Granite Q4_K_M, KL from its weights in fp32"
    yield Target(
        suite, "over llama.cpp's", find.ratio(suite, "mean", OURS, ours="llama.cpp"), 1, True
    )
    for state, measure, goal in (
        ("warm", "loading, s", 1.5),
        ("warm", "private memory after loading, MB", 300),
        ("cold", "first two tokens, s", 20),
        ("warm", "peak at depth 8,192 beyond weights and cache, MB", 300),
    ):
        value = find.numbers("Granite Q4_K_M, starting", f"{state} kernel cache").get(measure)
        yield Target(f"Granite Q4_K_M, {state}", measure, value, goal, True)


def decoder_targets(find: Lookup) -> Iterator[Target]:
    goals = {"decode at 0": {"best peer": 1.3, LIMIT: 0.7}}
    goals |= {f"decode at {depth}": {"best peer": 1.5, LIMIT: 0.6} for depth in (2048, 8192)}
    goals |= {
        case: {"best peer": 1.3} for case in ("prompt of 512", "prompt of 2048", "eight at once")
    }
    for kind, ours in (("Q8_0", f"{OURS}, int8"), ("Q8_0", OURS), ("Q4_0", OURS), ("Q4_K_M", OURS)):
        for case, goal in goals.items():
            yield from find.against(f"Granite {kind}, tokens/s", case, goal, ours)
    int8, native = f"{OURS}, int8", "all int8, bf16 around"
    yield from find.against("Granite Q8_0, tokens/s", "decode at 0", {LIMIT: 0.85}, int8)
    for case in ("prompt of 512", "prompt of 2048"):
        yield from find.against("Granite Q8_0, tokens/s", case, {f"{int8} at 2a56b0e": 1.1}, int8)
    ratio = find.ratio("Granite quality", "KL from fp32", native, ours=f"{native}, no decoder")
    yield Target("Granite in int8", "KL over that without the decoder", ratio, 1, True)
    for result in find.results:
        if (result.suite, result.contender) == ("Sampling", OURS):
            yield Target(f"Sampling, {result.case}", "ms", result.seconds * 1e3, 0.3, True)


def serving_targets(find: Lookup) -> Iterator[Target]:
    for case in ("plain", "hybrid"):
        ratio = find.ratio(serving.TURNS, case, OURS, ours=serving.ALONE)
        yield Target(
            f"{serving.TURNS}, {case}", "time over its new tokens' alone", ratio, 1.5, True
        )
    yield from find.against(serving.RATES, "one client, beside the engine", {serving.ENGINE: 0.95})
    yield from find.against(serving.RATES, "eight clients", {"best peer": 1.5})


def finetuning_targets(find: Lookup) -> Iterator[Target]:
    suite, step = "Fine-tuning Granite", "a step of 512 tokens"
    for kind in ("int8", "Q4_K_M"):
        yield from find.against(suite, step, {"best peer": 2}, f"{OURS}, {kind}")
        adapted = f"{OURS}, with the adapter"
        yield from find.against("Granite with an adapter, tokens/s", kind, {OURS: 0.85}, adapted)
    times = find.numbers(suite, step)
    faster = min(("PEFT bf16", "PEFT fp32"), key=lambda peer: times.get(peer, math.inf))
    for table, case, kind, peer, goal in (
        ("peak memory, GB", "with checkpointing", "Q4_K_M", faster, 0.333),
        ("held-out loss", "after 100 steps", "int8", "PEFT bf16", 1.02),
    ):
        ratio = find.ratio(f"{suite}, {table}", case, f"{OURS}, {kind}", ours=peer)
        yield Target(f"{suite}, {kind}, {case}", f"{table} over {peer}'s", ratio, goal, True)
    scores = find.numbers("Granite Q4_K_M on WordNet's kinds, % right", "after")
    gap = abs(scores[OURS] - scores["llama.cpp, merged"]) if scores else None
    yield Target("Granite Q4_K_M, exported", "llama.cpp's score from ours, points", gap, 2, True)
    total = find.numbers("Fine-tuning Qwen3.5-35B-A3B's shape, GB", "40 layers").get(OURS)
    yield Target("Fine-tuning Qwen3.5-35B-A3B, 2,048 tokens", "GB with its file", total, 32, True)


def targets(results: list[Result]) -> list[Target]:
    find = Lookup(results)
    kinds = (
        optimizer_targets,
        sparse_targets,
        step_targets,
        layer_targets,
        thread_targets,
        release_targets,
        format_targets,
        decoder_targets,
        family_targets,
        serving_targets,
        finetuning_targets,
        model_targets,
    )
    return [target for kind in kinds for target in kind(find)]


def main() -> None:
    for target in targets(publish.read(*map(Path, sys.argv[1:]))[0]):
        goal = f"{'at most' if target.is_ceiling else 'at least'} {target.goal:g}"
        outcome = "not run"
        if target.value is not None:
            outcome = f"{'met' if target.is_met else 'SHORT':5} {target.value:.3g}"
        print(f"{outcome:14}{target.work}: {target.measure}, {goal}")


if __name__ == "__main__":
    main()
