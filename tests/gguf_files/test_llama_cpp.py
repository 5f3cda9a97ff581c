"""Real vocabularies against the ids that llama.cpp's own tests record for them.

Set LLAMA_CPP to a checkout, such as vendor/llama.cpp in llama-cpp-python's source archive.
"""

import os
from pathlib import Path

import pytest

from tests.tiny_gguf import read_tokenizer

MODELS = Path(os.environ.get("LLAMA_CPP", "llama.cpp"), "models")
SEPARATOR = "\n__ggml_vocab_test__\n"
# All that have recorded ids, but for BERT's, which no causal model uses.
VOCABULARIES = [
    *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
    *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
]


@pytest.mark.long
@pytest.mark.parametrize("name", VOCABULARIES)
def test_texts_and_recorded_ids_give_each_other(name):
    if not (path := MODELS / f"ggml-vocab-{name}.gguf").is_file():
        pytest.skip(f"{path} is missing; set LLAMA_CPP to a checkout of llama.cpp")
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    ids = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = read_tokenizer(path)
    assert tokenizer(texts, add_special_tokens=False).input_ids == ids
    assert [tokenizer.decode(each) for each in ids] == texts
