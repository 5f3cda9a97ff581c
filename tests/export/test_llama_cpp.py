"""llama.cpp runs what we write. These need llama-cpp-python, and LLAMA_CPP for a checkout."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.llama import Llama
from numbakern.export.contents import Contents, typed
from numbakern.export.tokenizer import tokenizer_keys
from numbakern.export.writing import write
from numbakern.models.gguf.container import open_container
from numbakern.models.gguf.tokenizer import read_tokenizer
from numbakern.models.gguf.vocabulary import read_vocabulary
from synthetic.gguf_files import original, tiny_gguf
from tests.export.making import (
    FAMILIES,
    IDS,
    MERGED_ONLY,
    adapted,
    error,
    expected,
    export,
    logits,
    saved,
)
from tests.export.test_folders import VARIANTS
from tests.gguf_files.test_llama_cpp import MODELS, SEPARATOR, VOCABULARIES

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]
CLOSE = 5e-3  # its cache is fp16
# What llama.cpp takes for granted, and all real models have.
USUAL = {
    name: {"linear_value_head_dim": 16} for name in FAMILIES if name[:6] in ("qwen3_", "qwen4_")
}
USUAL |= {"qwen3_moe": {}, "olmoe": {"num_key_value_heads": 4}}
USUAL["smollm3"] = {"num_hidden_layers": 4, "no_rope_layers": None}


@pytest.fixture(autouse=True)
def llama_cpp():
    return pytest.importorskip("llama_cpp")


def theirs(path, adapter=None):
    model = Llama(path, 256, flash=False)
    if adapter:
        model.adapt(adapter)
    return torch.tensor(model.feed(IDS.tolist(), keeps_all=True))[None]


@pytest.mark.parametrize(("family", "changes"), [(name, {}) for name in FAMILIES] + VARIANTS)
def test_it_gives_transformers_logits(family, changes, tmp_path):
    model = original(family, **USUAL.get(family, {}) | changes)
    out = export(saved(model, tmp_path / "model"), tmp_path / "out.gguf")
    assert error(theirs(out), expected(model)) < CLOSE


@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_pefts_logits_with_an_adapter_merged_or_apart(family, tmp_path):
    model = original(family, **USUAL.get(family, {}))
    source = export(saved(model, tmp_path / "model"), tmp_path / "source.gguf")
    flags = "--adapter", tmp_path / "adapter"
    wanted = expected(adapted(model, flags[1]))
    assert error(theirs(export(source, tmp_path / "merged.gguf", *flags)), wanted) < CLOSE
    if family not in MERGED_ONLY:
        alone = export(source, tmp_path / "alone.gguf", *flags, "--adapter-only")
        assert error(theirs(source, alone), wanted) < CLOSE


def test_we_read_the_adapter_file_of_its_converter(tmp_path):
    if not (script := MODELS.parent / "convert_lora_to_gguf.py").is_file():
        pytest.skip(f"{script} is missing; set LLAMA_CPP to a checkout of llama.cpp")
    folder = saved(model := original("llama"), tmp_path / "model")
    wanted = expected(adapted(model, tmp_path / "adapter", lora_alpha=3))
    flags = "--base", folder, "--outtype", "f32", "--outfile", tmp_path / "adapter.gguf"
    subprocess.run([sys.executable, script, tmp_path / "adapter", *flags], check=True)
    source = tiny_gguf(tmp_path / "source.gguf")
    assert error(logits(source, tmp_path / "adapter.gguf"), wanted) < 3e-4


@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_real_vocabulary_that_we_write_gives_its_recorded_ids(name, llama_cpp, tmp_path):
    if not (path := MODELS / f"ggml-vocab-{name}.gguf").is_file():
        pytest.skip(f"{path} is missing; set LLAMA_CPP to a checkout of llama.cpp")
    vocabulary = read_vocabulary(metadata := open_container(path).metadata)
    architecture, size = metadata.text("general.architecture"), len(vocabulary.tokens)
    keys = tokenizer_keys(read_tokenizer(metadata, vocabulary), size, [], architecture, path)
    write(
        out := tmp_path / "out.gguf", Contents(typed(keys | {"general.architecture": "llama"}), {})
    )
    model = llama_cpp.Llama(str(out), vocab_only=True, verbose=False)
    texts = (
        Path(f"{path}.inp").read_bytes().removesuffix(SEPARATOR.encode()).split(SEPARATOR.encode())
    )
    ids = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert [model.tokenize(text, add_bos=False) for text in texts] == ids
