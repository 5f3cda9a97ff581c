"""The README's figures, each against the best peer at its best setting in the same run."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from numbakern.speedtest.timing import LIMIT, OURS, Result

# These are ours under another name: what an option or a condition is compared with.
_BASELINES = ("plain bf16", "normal moments", "none idle")
FILES = ("Q4_K_M", "Q4_0", "Q8_0")
WORK = {
    "decode at 0": "Answering",
    "decode at 2048": "After 2,048 tokens",
    "decode at 8192": "After 8,192 tokens",
    "prompt of 512": "Reading a prompt",
    "eight at once": "Eight answers at once",
}
OTHERS = {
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
    "A Granite layer in BF16, one token": ("Formats, Granite, 1 token", "BF16"),
}


class Lead(NamedTuple):
    ratio: float  # our speed over the peer's
    peer: Result


def table(rows: Iterable[Iterable[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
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


def models(results: list[Result]) -> str:
    found = leads(results)
    rows = [
        [kind, *(f"{found[f'Granite {kind}, tokens/s', case].ratio:.2f}x" for case in WORK)]
        for kind in FILES
    ]
    return table([["File", *WORK.values()], *rows])


def others(results: list[Result]) -> str:
    rows = [["Work", "Our speed", "Over the best peer measured"]]
    for label, (suite, case, *variant) in OTHERS.items():
        if not (lead := leads(results, *variant).get((suite, case))):
            rows.append([label, "not run", ""])
            continue
        ratio, peer = lead
        rows.append([label, f"{ratio:.2f}x" + " (slower)" * (ratio < 0.995), peer.contender])
    return table(rows)
