"""The manual's plots."""

from collections.abc import Callable
from itertools import groupby
from pathlib import Path

from matplotlib.figure import Figure

from bench.headlines import FILES
from numbakern.speedtest import report
from numbakern.speedtest.layers import SHAPES
from numbakern.speedtest.suites import BY_SIZE, BY_TENSORS
from numbakern.speedtest.timing import Result


def _losses(path: Path, results: list[Result]) -> None:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="held-out loss", title="Fine-tuning distilgpt2")
    losses = [r for r in results if r.suite == "Held-out loss"]
    for number, (name, group) in enumerate(groupby(losses, lambda r: r.contender)):
        axes.plot(
            *zip(*((r.size, r.value) for r in group), strict=True),
            ["-", "-", "--", ":", "-."][number],
            label=name,
        )
    axes.legend()
    figure.savefig(path, dpi=110)


def _errors(path: Path, title: str, results: list[Result]) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, tokens in zip(figure.subplots(1, 2), (1, 512), strict=True):
        for r in results:
            if (r.suite, r.size) == ("MoE Qwen3", tokens) and r.error:
                axes.loglog(
                    r.error,
                    r.seconds * 1e3,
                    "o*"[r.contender.startswith("numbakern")],
                    markersize=9,
                    label=r.contender,
                )
        axes.set(
            title=f"MoE Qwen3, {tokens} at once", xlabel="relative error", ylabel="milliseconds"
        )
        axes.legend(fontsize=7, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=110)


def draw(docs: Path, results: list[Result], machine_of: Callable[[str], str]) -> None:
    for name, plot, suites in (
        ("depth", report.plot_depths, [f"Granite {kind}, tokens/s" for kind in FILES]),
        ("optimizers", report.plot, [BY_SIZE, BY_TENSORS]),
        ("moe", report.plot, [f"MoE {name}" for name in SHAPES]),
    ):
        plot(docs / f"{name}.png", machine_of(suites[0]), results, suites)
    _losses(docs / "convergence.png", results)
    _errors(docs / "error.png", machine_of("MoE Qwen3"), results)
