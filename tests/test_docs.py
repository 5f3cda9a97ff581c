"""The docs' Python samples run, page by page. Those marked `py` need a GPU or several ranks."""

import re

import pytest

import numbakern
from numbakern.integrations import gpt_fast, transformers
from synthetic.models import tiny_model, tiny_tokenizer
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = {page: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}


@pytest.mark.parametrize("page", [page for page in PAGES if SAMPLES[page]], ids=lambda p: p.name)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where a tiny model stands in for the one on the hub
    for part in (tiny_model("granitemoe"), tiny_tokenizer()):
        part.save_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
    script = tmp_path / "sample.py"
    script.write_text("\n".join(SAMPLES[page]))
    exec(compile(script.read_text(), script, "exec"), {"__name__": "sample"})


def test_the_readmes_kernel_is_the_real_one():
    (shown,) = re.findall(r"```py\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    source = iter((ROOT / "numbakern/moe/loops.py").read_text().splitlines())
    lines = [line for line in shown.splitlines() if line and not line.startswith("def ")]
    assert [line for line in lines if line not in source] == []  # in the same order


def test_each_test_that_a_guarantee_names_exists():
    text = (ROOT / "docs/guarantees.md").read_text()
    named = re.findall(r"^  - `([\w/.]+)(?:::(\w+))?`", text, re.MULTILINE)
    assert len(named) > 50
    assert [n for n in named if n[1] not in (ROOT / "tests" / n[0]).read_text()] == []


def test_links_lead_somewhere():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    ]
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_every_public_name_is_in_the_reference():
    modules = (
        numbakern,
        numbakern.optim,
        numbakern.lang,
        numbakern.moe,
        numbakern.arrays,
        numbakern.decoder,
        gpt_fast,
        transformers,
    )
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for module in modules for name in module.__all__ if name not in reference] == []
