"""Results as a table, a JSON file and a plot."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from .timing import LIMIT, OURS, Result


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def table(results: Iterable[Result]) -> str:
    """Each contender's time or rate, and its time over ours: above 1x, we are ahead."""
    lines = []
    for (suite, case, _), group in groupby(results, lambda r: (r.suite, r.case, r.size)):
        rows = list(group)
        ours = rows[0].seconds
        lines.append(f"{suite}: {case}")
        for row in rows:
            if row.seconds is None or ours is None:
                lines.append(
                    f"  {row.contender:<31} {row.note if row.value is None else f'{row.value:.4g}'}"
                )
                continue
            ratio = (
                f"{row.seconds / ours:.0%}"
                if row.contender == LIMIT
                else f"{row.seconds / ours:.2f}x"
            )
            error = "" if row.error is None else f"error {row.error:.1e}"
            spread = f"+-{(row.spread or 0) / 2:.0%}"
            is_rate = suite.endswith("tokens/s")
            figure = f"{row.size / row.seconds:.1f}" if is_rate else duration(row.seconds)
            figures = f"{figure:>10} {spread:<7}{ratio:>8}  {error}"
            lines.append(f"  {row.contender:<31} {figures} {row.note}".rstrip())
    return "\n".join(lines)


def as_json(content: dict[str, Any]) -> str:
    """With each result on a line of its own, so that two files can be compared."""
    text = json.dumps(content, default=asdict)
    return re.sub(r'(\{"suite"|"[\w-]+": \{"machine")', r"\n\1", text).replace(" \n", "\n") + "\n"


def plot(path: Path, title: str, results: Sequence[Result], suites: Sequence[str]) -> None:
    """One panel of time against size for each of `suites`."""
    from matplotlib.figure import Figure

    rows, columns = -(-len(suites) // 3), min(len(suites), 3)
    figure = Figure(figsize=(4.6 * columns, 4 * rows + 0.8), layout="constrained")
    names = list(dict.fromkeys(r.contender for r in results if r.suite in suites and r.seconds))
    legend: dict[Any, Any] = {}
    for place, suite in enumerate(suites, 1):
        axes = figure.add_subplot(rows, columns, place)
        label = suite.partition(" by ")[2] or "tokens"
        for number, name in enumerate(names):
            points = sorted(
                (r.size, r.seconds * 1e3)
                for r in results
                if (r.suite, r.contender) == (suite, name) and r.seconds
            )
            style: dict[str, Any] = {
                "color": f"C{number % 10}",
                "marker": "os"[number // 10],
                "markersize": 3,
            }
            style["linewidth"] = 2.5 if name.startswith(OURS) else 1
            if name == LIMIT:
                style = {"color": "black", "linestyle": "--", "linewidth": 1}
            if points:
                axes.loglog(*zip(*points, strict=True), label=name, **style)
        axes.set(title=suite, xlabel=label, ylabel="milliseconds (lower is better)")
        axes.grid(alpha=0.2)
        legend |= {line.get_label(): line for line in axes.lines}
    figure.legend(legend.values(), map(str, legend), loc="outside lower center", ncols=2 * columns)
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=110)


def plot_depths(path: Path, title: str, results: Sequence[Result], suites: Sequence[str]) -> None:
    """One panel of tokens/s against the context's length for each of `suites`.

    Contenders whose names differ only after a comma are one peer's settings, and its best is shown.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(4 * len(suites), 6), 3.8), layout="constrained")
    for axes, suite in zip(figure.subplots(1, len(suites), squeeze=False)[0], suites, strict=True):
        lines: dict[str, dict[int, float]] = {}
        for r in results:
            if r.suite == suite and r.seconds and r.case.startswith("decode at "):
                name = r.contender if r.contender.startswith(OURS) else r.contender.split(",")[0]
                line, depth = lines.setdefault(name, {}), int(r.case.split()[-1])
                line[depth] = max(line.get(depth, 0), r.size / r.seconds)
        for name, line in lines.items():
            style, label = ("k--", "memory's limit") if name == LIMIT else ("o-", name)
            axes.plot(*zip(*sorted(line.items()), strict=True), style, label=label)
        axes.set(title=suite.removesuffix(", tokens/s"), ylim=(0, None), ylabel="tokens/s")
        axes.set(xlabel="tokens already in the context")
        axes.grid(alpha=0.2)
        axes.legend(fontsize=8)
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=110)
