"""Write docs/results.md and the plots from bench/results.json.

python -m bench.publish
"""

import json
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from bench.targets import targets
from numbakern.speedtest import report
from numbakern.speedtest.layers import SHAPES
from numbakern.speedtest.suites import BY_SIZE, BY_TENSORS
from numbakern.speedtest.timing import LIMIT, OURS, Result

RESULTS = Path(__file__).with_name("results.json")
DOCS = RESULTS.parent.parent / "docs"


def _table(rows: Iterable[Iterable[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * (lines[0].count("|") - 1) + "|", *lines[1:]])


def _cell(result: Result | None) -> str:
    if result is None:
        return ""
    if result.seconds is None:
        return "skipped" if result.value is None else f"{result.value:.4g}"
    if result.suite.endswith("tokens/s"):
        return f"{result.size / result.seconds:.1f}"
    return report.duration(result.seconds) + " (not limited)" * (result.note == "not limited")


def _suite_table(results: list[Result]) -> str:
    cases, names = (
        list(dict.fromkeys(getattr(r, key) for r in results)) for key in ("case", "contender")
    )
    cells = {(r.contender, r.case): r for r in results}
    errors = {
        name: max(
            (r.error for r in results if r.contender == name and r.error is not None), default=None
        )
        for name in names
    }
    rows = [
        ["", *cases],
        *([name, *(_cell(cells.get((name, case))) for case in cases)] for name in names),
    ]
    if any(errors.values()):
        for row, text in zip(
            rows,
            ["worst error", *("" if e is None else f"{e:.0e}" for e in errors.values())],
            strict=True,
        ):
            row.append(text)
    return _table(rows)


def _targets_table(results: list[Result]) -> str:
    rows = [["Work", "Measure", "Goal", "Result", ""]]
    for target in targets(results):
        goal = f"{'at most' if target.is_ceiling else 'at least'} {target.goal:g}"
        outcome = (
            ("not run", "")
            if target.value is None
            else (f"{target.value:.3g}", "met" if target.is_met else "**short**")
        )
        rows.append([target.work, target.measure, goal, *outcome])
    return _table(rows)


def _behind_tables(results: list[Result]) -> tuple[str, str]:
    """The cases in which a peer beats our default set-up, and those far from the limit."""
    peers = [["Work", "Fastest peer", "Our speed over its"]]
    limits = [["Work", "Share of the limit"]]
    for (suite, case), group in groupby(results, lambda r: (r.suite, r.case)):
        timed = {r.contender: r for r in group if r.seconds}
        if OURS not in timed:
            continue
        ratios = {name: r.seconds / timed[OURS].seconds for name, r in timed.items()}
        rivals = [name for name in timed if not name.startswith((OURS, LIMIT, "plain", "normal"))]
        if rivals and ratios[best := min(rivals, key=ratios.get)] < 1:
            name = f"{best} ({note})" if (note := timed[best].note) else best
            peers.append([f"{suite}: {case}", name, f"{ratios[best]:.3f}"])
        if ratios.get(LIMIT, 1) < 0.9:
            limits.append([f"{suite}: {case}", f"{ratios[LIMIT]:.1%}"])
    return _table(peers), _table(limits)


def _plot_losses_and_errors(results: list[Result], title: str) -> None:
    from matplotlib.figure import Figure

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
    figure.savefig(DOCS / "convergence.png", dpi=110)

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
    figure.savefig(DOCS / "error.png", dpi=110)


def _title(machine: dict[str, str]) -> str:
    return f"{machine['CPU']}, {machine['instructions']}, {machine['threads']} threads"


def _set_up(machine: dict[str, str]) -> str:
    return f"{_title(machine)}. {machine['versions']}, {machine['peers']}."


def main() -> None:
    sections = json.loads(RESULTS.read_text())
    results = [Result(**row) for section in sections.values() for row in section["results"]]
    machines = {row["suite"]: s["machine"] for s in sections.values() for row in s["results"]}
    title = _title(machines[BY_SIZE])
    numbers = {text: n for n, text in enumerate(dict.fromkeys(map(_set_up, machines.values())), 1)}
    behind_peers, behind_limit = _behind_tables(results)
    parts = [
        "# Results",
        "`make bench` writes this page from `bench/results.json`. [Performance](performance.md) "
        "has the method, and says what the figures mean. Each table names one of these set-ups:",
        "\n".join(f"{number}. {text}" for text, number in numbers.items()),
        "## Targets",
        _targets_table(results),
        "## Where a peer is ahead",
        behind_peers,
        "## Where we are under 90% of the limit",
        behind_limit,
    ]
    for suite in dict.fromkeys(result.suite for result in results):
        table = _suite_table([r for r in results if r.suite == suite])
        parts += [f"## {suite}", f"Set-up {numbers[_set_up(machines[suite])]}.", table]
    (DOCS / "results.md").write_text("\n\n".join(parts) + "\n")
    report.plot(DOCS / "optimizers.png", title, results, [BY_SIZE, BY_TENSORS])
    report.plot(DOCS / "moe.png", title, results, [f"MoE {name}" for name in SHAPES])
    _plot_losses_and_errors(results, title)


if __name__ == "__main__":
    main()
