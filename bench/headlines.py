"""The manual's tables. A ratio is against the best peer at its best setting in the same run."""

import re
from collections.abc import Iterable
from functools import partial
from itertools import groupby
from typing import NamedTuple

from bench import real_sizes, replay, shapes
from numbakern.speedtest import report
from numbakern.speedtest.timing import LIMIT, OURS, Result

# These are ours under another name: what an option or a condition is compared with.
_BASELINES = ("plain bf16", "normal moments", "none idle", "import torch")
FILES = ("Q4_K_M", "Q4_0", "Q8_0")
WORK = {
    "decode at 0": "Answering",
    "decode at 2048": "After 2,048 tokens",
    "decode at 8192": "After 8,192 tokens",
    "prompt of 512": "Reading a prompt",
    "eight at once": "Eight answers at once",
}
OTHERS = {
    "Serving eight clients": ("Serving Granite Q4_K_M, tokens/s", "eight clients"),
    "A LoRA step on Granite Q4_K_M": ("Fine-tuning Granite", "a step of 512 tokens", "Q4_K_M"),
    "A sparse Adam step on an embedding table": ("Sparse step", "Adam"),
    "A whole iteration of a recommender": ("Recommender iteration", "Adam"),
    "Row-wise Adagrad, bags of 16 lookups": (
        "Sparse backward and step",
        "row-wise Adagrad, bags of 16",
    ),
    "AdamW, 64M parameters in fp32": ("AdamW beside torch", "1 x 64M"),
    "AdamW, 64M parameters in bf16": ("AdamW in fewer bits", "bf16, 1 x 64M"),
    "AdamW, 1,000 small tensors": ("AdamW beside torch", "1000 x 1K"),
    "AdamW, one tensor of 100,000 elements": ("AdamW on one small tensor", "100,000"),
    "A Mixtral layer in Q4_K, one token": ("Formats, Mixtral, 1 token", "Q4_K"),
}


class Lead(NamedTuple):
    ratio: float  # our speed over the peer's
    peer: Result


def table(rows: Iterable[Iterable[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    if len(lines) == 1:
        return "Not measured."
    return "\n".join([lines[0], "|---" * (lines[0].count("|") - 1) + "|", *lines[1:]])


def leads(results: list[Result], variant: str = "") -> dict[tuple[str, str], Lead]:
    """By suite and case, wherever both we and a peer were timed."""
    found, name = {}, f"{OURS}, {variant}" if variant else OURS
    for key, group in groupby(results, lambda r: (r.suite, r.case)):
        timed = {r.contender: r for r in group if r.seconds}
        peers = [r for n, r in timed.items() if not n.startswith((OURS, LIMIT, *_BASELINES))]
        if peers and name in timed:
            best = min(peers, key=lambda r: r.seconds)
            found[key] = Lead(best.seconds / timed[name].seconds, best)
    return found


def _cpu(machines: dict[str, str], suite: str) -> str:
    """Short, for a table's cell."""
    machine = re.sub(r".*znver(\d)\)", r"Zen \1", machines.get(suite, ""))
    return machine.removesuffix(" with VNNI")


def _ratio(lead: Lead | None) -> str:
    return f"{lead.ratio:.2f}x" if lead else "not run"


def families(results: list[Result], machines: dict[str, str], names: Iterable[str]) -> str:
    found = leads(results)
    numbers = {(r.suite, r.case, r.contender): r.seconds or r.value for r in results}
    cases = ("decode at 0", f"decode at {shapes.DEPTH}", f"prompt of {shapes.PROMPT}")
    corner = f"Q4_K_M ({_cpu(machines, shapes.SUITE)})"
    rows = [[corner, *(WORK[case] for case in cases), "Answering, of the memory's limit"]]
    for name in names:
        ours, limit = (numbers.get((shapes.SUITE, f"{name}, {cases[0]}", n)) for n in (OURS, LIMIT))
        ratios = (_ratio(found.get((shapes.SUITE, f"{name}, {case}"))) for case in cases)
        if ours:
            rows.append([name, *ratios, f"{limit / ours:.0%}"])
    return table(rows)


def granite(results: list[Result], machines: dict[str, str]) -> str:
    found, suites = leads(results), {kind: f"Granite {kind}, tokens/s" for kind in FILES}
    rows = [[kind, *(_ratio(found.get((suites[kind], case))) for case in WORK)] for kind in FILES]
    return table([[f"File ({_cpu(machines, suites[FILES[0]])})", *WORK.values()], *rows])


def others(results: list[Result], machines: dict[str, str]) -> str:
    rows = [["Work", "Our speed", "Over the best peer measured", "CPU"]]
    for label, (suite, case, *variant) in OTHERS.items():
        if lead := leads(results, *variant).get((suite, case)):
            rows.append([label, _ratio(lead), lead.peer.contender, _cpu(machines, suite)])
    return table(rows)


def losses(results: list[Result], machines: dict[str, str]) -> str:
    rows = [["Work", "Fastest peer", "Our speed", "CPU"]]
    for (suite, case), lead in leads(results).items():
        if lead.ratio < 0.995:
            work = f"{suite.removesuffix(', tokens/s')}: {case}"
            rows.append([work, lead.peer.contender, _ratio(lead), _cpu(machines, suite)])
    return table(rows)


def many_cores(results: list[Result], machines: dict[str, str]) -> str:
    gains = {(r.case, r.size): r.value for r in results if r.suite == replay.SUITE}
    names = dict.fromkeys(case.rpartition(", ")[0] for case, _ in gains)
    rows = [["Widths", *(WORK[case] for case in replay.CASES)]]
    for name in names:
        cells = ([gains[f"{name}, {case}", n] for n in replay.THREADS] for case in replay.CASES)
        rows.append([name, *("/".join(f"{gain:.1f}" for gain in cell) for cell in cells)])
    return table(rows)


def _cell(result: Result | None) -> str:
    if result is None:
        return ""
    if result.seconds is None:
        return "skipped" if result.value is None else f"{result.value:.3g}"
    if result.suite.endswith("tokens/s"):
        return f"{result.size / result.seconds:.1f}"
    return report.duration(result.seconds)


def whole(results: list[Result], machines: dict[str, str], suite: str) -> str:
    """Each contender in each case. Of a peer's settings, the fastest stands for all."""
    cells: dict[tuple[str, str], Result] = {}
    for r in results:
        if r.suite == suite:
            is_setting = r.seconds and r.contender.startswith("llama")
            key = r.contender.partition(",")[0] if is_setting else r.contender, r.case
            cells[key] = min(r, cells.get(key, r), key=lambda own: own.seconds or 0)
    names, cases = (dict.fromkeys(key[i] for key in cells) for i in (0, 1))
    rows = ([name, *(_cell(cells.get((name, case))) for case in cases)] for name in names)
    return table([[f"{suite} ({_cpu(machines, suite)})", *cases], *rows])


TABLES = {
    "main families": partial(families, names=real_sizes.MAIN),
    "families": partial(families, names=real_sizes.SHAPES),
    "granite": granite,
    "others": others,
    "losses": losses,
    "many cores": many_cores,
}
