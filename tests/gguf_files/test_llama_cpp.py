"""Real vocabularies against the ids that llama.cpp's own tests record for them.

Set LLAMA_CPP to a checkout, such as vendor/llama.cpp in llama-cpp-python's source archive.
"""

import os
from pathlib import Path

import pytest

from numbakern.models.gguf.container import open_container
from numbakern.models.gguf.vocabulary import read_vocabulary
from synthetic.gguf_files import Contents, own_tokenizer, read_tokenizer, write

MODELS = Path(os.environ.get("LLAMA_CPP", "llama.cpp"), "models")
SEPARATOR = "\n__ggml_vocab_test__\n"
# All that have recorded ids, but for BERT's, which no causal model uses.
VOCABULARIES = [
    *("command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe"),
    *("llama-spm", "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder"),
]


def vocabulary_file(name):
    if not (path := MODELS / f"ggml-vocab-{name}.gguf").is_file():
        pytest.skip(f"{path} is missing; set LLAMA_CPP to a checkout of llama.cpp")
    return path


def texts_of(name):
    content = Path(f"{vocabulary_file(name)}.inp").read_bytes().decode()
    return content.removesuffix(SEPARATOR).split(SEPARATOR)


@pytest.mark.long
@pytest.mark.parametrize("name", VOCABULARIES)
def test_texts_and_recorded_ids_give_each_other(name):
    path, texts = vocabulary_file(name), texts_of(name)
    ids = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    for tokenizer in (own_tokenizer(path), read_tokenizer(path)):
        assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == ids
        assert [tokenizer.decode(each, skip_special_tokens=False) for each in ids] == texts


def as_gemma3(keys):
    """As the converter writes it: scores, and runs of white space as added tokens."""
    tokens, types = keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"]
    for i, token in enumerate(tokens):
        if set(token) in ({"\n"}, {"\t"}, {"▁"}) and token != "▁":
            tokens[i], types[i] = token.replace("▁", " "), 4
    scores = [-float(i) for i in range(len(tokens))]
    return {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": scores}


def with_pre(name):
    return lambda _: {"tokenizer.ggml.pre": name}


# llama.cpp has no vocabulary of most of these, so another stands in under the family's keys.
FAMILIES = {
    "Qwen3.5": ("qwen35", lambda _: {}),
    "Gemma 3": ("gemma-4", as_gemma3),
    "Gemma 4": ("gemma-4", lambda _: {"tokenizer.ggml.add_bos_token": False}),
    "DeepSeek V3": ("llama-bpe", with_pre("deepseek-v3")),
    "GLM": ("llama-bpe", with_pre("glm4")),
    "LFM2": ("llama-bpe", with_pre("lfm2")),
    "Phi-3": ("phi-3", lambda _: {}),
    "Phi-4": ("llama-bpe", with_pre("dbrx")),
    "SmolLM3": ("llama-bpe", with_pre("smaug-bpe")),
}


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_ids_and_ends_are_those_of_the_library_itself(family, tmp_path):
    library, (name, changes) = pytest.importorskip("llama_cpp"), FAMILIES[family]
    metadata = open_container(vocabulary_file(name)).metadata
    keys = {key: metadata.get(key) for key in metadata.unread() if key.startswith(("tok", "gen"))}
    path = write(tmp_path / "a.gguf", Contents(keys | changes(keys), {}))
    options = library.llama_model_default_params()
    options.vocab_only = True
    theirs = library._internals.LlamaModel(path_model=str(path), params=options, verbose=False)
    ours, vocabulary = own_tokenizer(path), read_vocabulary(open_container(path).metadata)
    marks = [token.content for token in ours.added.values()][:40]
    texts = texts_of("qwen35") + [f"a {mark}\n b{mark}{mark} " for mark in marks]
    texts += [(MODELS.parent / file).read_text() for file in ("README.md", "src/unicode.cpp")]
    expected = [theirs.tokenize(text.encode(), add_bos=True, special=True) for text in texts]
    assert list(map(ours.encode, texts)) == expected
    assert [encoding.ids for encoding in ours.backend.encode_batch(texts)] == expected
    every = range(len(vocabulary.tokens))
    ends = [i for i in every if library.llama_vocab_is_eog(theirs.vocab, i)]
    assert sorted(vocabulary.stops) == ends
