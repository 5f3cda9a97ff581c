"""Write docs/results.md, the plots and the README's figures from bench/results.json.

python -m bench.publish
"""

import json
import re
from itertools import groupby
from pathlib import Path

from bench import headlines
from bench.headlines import table
from bench.targets import targets
from numbakern.speedtest import report
from numbakern.speedtest.layers import SHAPES
from numbakern.speedtest.suites import BY_SIZE, BY_TENSORS
from numbakern.speedtest.timing import LIMIT, OURS, Result

RESULTS = Path(__file__).with_name("results.json")
DOCS = RESULTS.parent.parent / "docs"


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
    return table(rows)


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
    return table(rows)


def _behind_peers(results: list[Result]) -> str:
    rows = [
        [f"{suite}: {case}", peer.contender + f" ({peer.note})" * bool(peer.note), f"{ratio:.3f}"]
        for (suite, case), (ratio, peer) in headlines.leads(results).items()
        if ratio < 1
    ]
    return table([["Work", "Fastest peer", "Our speed over its"], *rows])


def _behind_limit(results: list[Result]) -> str:
    rows = [["Work", "Share of the limit"]]
    for (suite, case), group in groupby(results, lambda r: (r.suite, r.case)):
        times = {r.contender: r.seconds for r in group if r.seconds}
        if {OURS, LIMIT} <= times.keys() and (share := times[LIMIT] / times[OURS]) < 0.9:
            rows.append([f"{suite}: {case}", f"{share:.1%}"])
    return table(rows)


def _put_in_readme(*tables: str) -> None:
    """Each in place of what lies between a pair of markers."""
    readme, new = DOCS.parent / "README.md", iter(tables)
    marked = re.compile(r"(<!-- figures -->\n).*?(<!-- end -->)", re.DOTALL)
    readme.write_text(marked.sub(lambda old: f"{old[1]}{next(new)}\n{old[2]}", readme.read_text()))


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
    by_depth = [f"Granite {kind}, tokens/s" for kind in headlines.FILES]
    figures = headlines.models(results), headlines.others(results)
    parts = [
        "# Results",
        "![Tokens/s against the length of the context](depth.png)",
        "Granite 1B-A400M: our speed over llama.cpp's at its best setting, on the same file.",
        *figures,
        "`make bench` writes this page from `bench/results.json`. [Performance](performance.md) "
        "has the method, and says what the figures mean. Each table below names its set-up:",
        "\n".join(f"{number}. {text}" for text, number in numbers.items()),
        "## Where a peer is ahead",
        _behind_peers(results),
    ]
    for suite in dict.fromkeys([*by_depth, *(result.suite for result in results)]):
        shown = _suite_table([r for r in results if r.suite == suite])
        parts += [f"## {suite}", f"Set-up {numbers[_set_up(machines[suite])]}.", shown]
    parts += ["## Where we are under 90% of the limit", _behind_limit(results)]
    parts += ["## Targets", _targets_table(results)]
    _put_in_readme(*figures)
    report.plot_depths(DOCS / "depth.png", _title(machines[by_depth[0]]), results, by_depth)
    (DOCS / "results.md").write_text("\n\n".join(parts) + "\n")
    report.plot(DOCS / "optimizers.png", title, results, [BY_SIZE, BY_TENSORS])
    report.plot(
        DOCS / "moe.png",
        _title(machines["MoE Granite"]),
        results,
        [f"MoE {name}" for name in SHAPES],
    )
    _plot_losses_and_errors(results, _title(machines["MoE Qwen3"]))


if __name__ == "__main__":
    main()
