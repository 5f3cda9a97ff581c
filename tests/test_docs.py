"""The docs' samples run, page by page, in a folder where tiny models stand in for real ones."""

import io
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack

import pytest
from peft import LoraConfig, get_peft_model

import numbakern
from numbakern.cli import main
from numbakern.integrations import gpt_fast, transformers
from synthetic.chat import CHATML
from synthetic.gguf_files import original, read_tokenizer, tiny_gguf
from tests.cli.test_serve import running
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# The commands of the others install, download and measure.
MANUAL = [page for page in PAGES[2:] if page.name != "performance.md"]
SLOW = {"distributed.md"}
GGUF, HUB_NAME = "granite-Q4_K_M.gguf", "ibm-granite/granite-3.1-1b-a400m-instruct"
SERVER = "http://127.0.0.1:8000/v1"


def samples(page):
    """Each one's language and text. A fence with no language holds a diagram or a formula."""
    fences = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [f for f in fences if f[0] == "python" or (f[0] and page in MANUAL)]


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr("numbakern.cli.finetune.give_back_freed_memory", lambda: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    tokenizer = read_tokenizer(tiny_gguf(tmp_path / GGUF, "granitemoe", "Q8_0"))
    tokenizer.chat_template = "{# <tool_call> #}" + CHATML
    for part in (original("granitemoe"), tokenizer):
        part.save_pretrained(HUB_NAME)


@pytest.fixture
def shell(monkeypatch):
    """Runs one command. A server takes a free port, and stays until the test ends."""
    addresses = []

    def output(*words):
        done = subprocess.run(words, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    def run(*words):
        match words:
            case "numbakern", "serve", model, *flags:
                addresses.append(servers.enter_context(running(os.path.abspath(model), *flags))[1])
            case "numbakern", *arguments:
                monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
                is_chat = arguments[0] == "chat"  # whose random answer would be long
                assert main(arguments + ["--max-new-tokens", "5"] * is_chat) == 0
            case "curl", url, *flags if url.startswith(SERVER):
                url = url.replace(SERVER, addresses[-1])
                assert json.loads(output("curl", "--noproxy", "*", url, *flags))["choices"]
            case "torchrun", *arguments:
                output(sys.executable, "-m", "torch.distributed.run", *arguments)
            case _:
                pytest.fail(f"no way to run {shlex.join(words)}")

    with ExitStack() as servers:
        yield run


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW))
        for page in PAGES
        if samples(page)
    ],
)
def test_samples_run(page, stand_ins, shell, tmp_path):
    if page.name == "export.md":  # it starts where the page on fine-tuning ends
        config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        get_peft_model(original("granitemoe"), config).save_pretrained("my-adapter")
    names = {"__name__": "sample"}
    for number, (language, text) in enumerate(samples(page)):
        if language == "sh":
            lines = text.replace("\\\n", "").splitlines()
            for words in filter(None, (shlex.split(line, comments=True) for line in lines)):
                shell(*words)
        elif language == "json":
            (tmp_path / "data.jsonl").write_text(text)
        elif script := re.match(r"# (\w+\.py)\n", text):  # for a command further down
            assert f" {script[1]}" in page.read_text().partition(text)[2]
            (tmp_path / script[1]).write_text(text)
        else:
            assert language == "python"
            (file := tmp_path / f"sample{number}.py").write_text(text)
            exec(compile(text, file, "exec"), names)


def test_the_readmes_kernel_is_the_real_one():
    (shown,) = re.findall(r"```py\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    source = iter((ROOT / "numbakern/moe/loops.py").read_text().splitlines())
    lines = [line for line in shown.splitlines() if line and not line.startswith("def ")]
    assert [line for line in lines if line not in source] == []  # in the same order


def test_each_test_that_a_guarantee_names_exists():
    text = (ROOT / "docs/guarantees.md").read_text().partition("## What is not promised")[0]
    cells = [line.split("|")[2] for line in text.splitlines() if line.startswith("|")]
    named = re.findall(r"`([\w/.]+)(?:::(\w+))?`", " ".join(cells))
    assert len(named) > 50
    assert [n for n in named if n[1] not in (ROOT / "tests" / n[0]).read_text()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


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
