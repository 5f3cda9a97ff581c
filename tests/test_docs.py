"""The docs' Python samples run, page by page. Those marked `py` need a GPU or several ranks."""

import re

import pytest

import numbakern
from numbakern.integrations import gpt_fast, transformers
from tests.support import ROOT
from tests.tiny_models import tiny_model, tiny_tokenizer

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = {page: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for page in PAGES}


@pytest.mark.parametrize("page", [page for page in PAGES if SAMPLES[page]], ids=lambda p: p.name)
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where a tiny model stands in for the one on the hub
    for part in (tiny_model("granitemoe"), tiny_tokenizer()):
        part.save_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
    script = tmp_path / "sample.py"
    script.write_text("\n".join(SAMPLES[page]))
    exec(compile(script.read_text(), script, "exec"), {"__name__": "sample"})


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
