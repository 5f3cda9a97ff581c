"""Put the figures of bench/results.json into the README and docs/performance.md.

    python -m bench.publish

A pair of markers names one of `headlines.TABLES`, or a suite to show whole.
"""

import json
import re
from pathlib import Path

from bench import headlines, plots
from numbakern.speedtest.timing import Result

RESULTS = Path(__file__).with_name("results.json")
ROOT = RESULTS.parent.parent
MARKED = re.compile(r"(<!-- figures: (.*?) -->\n).*?(?=<!-- end -->)", re.DOTALL)


def read(path: Path = RESULTS) -> tuple[list[Result], dict[str, str]]:
    """All the results, and the machine of each suite."""
    results, machines = [], {}
    for section in json.loads(path.read_text()).values():
        results += (Result(**row) for row in section["results"])
        machine = "{CPU}, {instructions}".format(**section["machine"])
        machines |= {row["suite"]: machine for row in section["results"]}
    return results, machines


def main() -> None:
    results, machines = read()

    def filled(marked: re.Match) -> str:
        if make := headlines.TABLES.get(marked[2]):
            return f"{marked[1]}{make(results, machines)}\n"
        return f"{marked[1]}{headlines.whole(results, machines, marked[2])}\n"

    for page in (ROOT / "README.md", ROOT / "docs/performance.md"):
        page.write_text(MARKED.sub(filled, page.read_text()))
    plots.draw(ROOT / "docs", results, machines.get)


if __name__ == "__main__":
    main()
