"""A GGUF file is known by what it holds, whatever it is called."""

import shutil

import huggingface_hub
import pytest

import numbakern
from numbakern.cli import main
from numbakern.models.gguf.errors import GGUFError
from synthetic.gguf_files import tiny_gguf

BLOB = "sha256-0a1b2c"


@pytest.fixture
def blobs(tmp_path):
    """As Ollama keeps a model: its weights, its template and its settings, each by its hash."""
    (folder := tmp_path / "blobs").mkdir()
    tiny_gguf(folder / BLOB, types="Q8_0")
    (folder / "sha256-3d4e5f").write_text("{{ .Prompt }}")
    (folder / "sha256-6a7b8c").touch()
    return folder


def format_of(*source):
    model, tokenizer = numbakern.load(*source)
    assert tokenizer.chat_template
    return model.lm_head.weight.stored.format.name


@pytest.mark.parametrize("name", [BLOB, "sha256:0a1b2c", "model.bin", "model.gguf.1"])
def test_a_file_loads_under_any_name(name, blobs, monkeypatch):
    (blobs / BLOB).rename(blobs / name)
    monkeypatch.chdir(blobs)
    assert format_of(name) == format_of(blobs, name) == format_of(blobs) == "Q8_0"


def test_the_commands_take_it(blobs, tmp_path):
    main(["quantize", str(blobs / BLOB), str(tmp_path / "out")])
    assert format_of(tmp_path / "out") == "Q8_0"


def test_several_are_listed_but_one_that_is_named_gguf_wins(blobs):
    shutil.copy(blobs / BLOB, blobs / "sha256-9d")
    with pytest.raises(ValueError, match=f"several.*: {BLOB}, sha256-9d$"):
        numbakern.load(blobs)
    tiny_gguf(blobs / "a.gguf", types="Q4_0")
    assert (format_of(blobs), format_of(blobs, BLOB)) == ("Q4_0", "Q8_0")


def test_what_is_no_gguf_file_is_refused(blobs):
    with pytest.raises(ValueError, match=r"sha256-3d4e5f is no \.gguf file"):
        numbakern.load(blobs / "sha256-3d4e5f")
    with pytest.raises(FileNotFoundError, match=f"no GGUF file 'sha256-6a7b8c'.*{BLOB}$"):
        numbakern.load(blobs, "sha256-6a7b8c")
    (blobs / BLOB).write_bytes((blobs / BLOB).read_bytes()[:1000])
    with pytest.raises(GGUFError, match=f"{BLOB} is cut"):
        numbakern.load(blobs / BLOB)


def test_the_hub_gives_one_that_is_asked_for(blobs, monkeypatch):
    names = ["model.safetensors", *(path.name for path in blobs.iterdir())]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file: str(blobs / file))
    assert format_of("some/model", BLOB) == "Q8_0"
    with pytest.raises(FileNotFoundError, match=r"no GGUF file 'model\.safetensors'"):
        numbakern.load("some/model", "model.safetensors")
    with pytest.raises(GGUFError, match="sha256-3d4e5f"):
        numbakern.load("some/model", "sha256-3d4e5f")
