"""Check the reading of GGUF files against llama.cpp's own converter and vocabularies.

    python -m bench.gguf_families LLAMA_CPP [--keep FOLDER] [--granite granite-bf16.gguf]

LLAMA_CPP is a checkout, such as vendor/llama.cpp in llama-cpp-python's source archive. Each family
is a tiny random model that goes through its converter in fp32. A failed check gives status 1.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import sentencepiece
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import text
from numbakern.models.gguf.container import open_container
from tests.tiny_gguf import (
    FAMILIES,
    LLAMA3,
    TEXTS,
    YARN,
    Contents,
    original,
    read_tokenizer,
    reference_model,
    train_sentencepiece,
    worst_error,
    write,
)

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDING = 1e-5  # of fp32
SAMPLES = [*TEXTS, *sorted(set(topics.values()))]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi  2 you"}]
MODELS = {family: (family, {}) for family in FAMILIES} | {
    "llama-llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN}),
}
# Each comes with texts, and the ids that llama.cpp's tests expect.
VOCABULARIES = ["gpt-2", "llama-bpe", "llama-spm", "mpt", "qwen2", "qwen35", "refact", "starcoder"]


def convert(checkout, folder, target, *options):
    script = checkout / "convert_hf_to_gguf.py"
    command = [sys.executable, script, folder, "--outtype", "f32", "--outfile", target, *options]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise RuntimeError(f"the converter failed on {folder}:\n{done.stderr[-2000:]}")
    return target


def tokenizer_folder(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "merges.txt"]))


def agreement(name, found, expected):
    same = sum(ours == theirs for ours, theirs in zip(found, expected, strict=True))
    return name, f"{same} of {len(found)} alike", 0 < same == len(found)


def closeness(name, error):
    return name, f"{error:.1e} at the worst token", error < ROUNDING


def add_tokenizer(checkout, family, folder, pieces):
    """Returns the fields of the config that go with it. Every vocabulary is padded.

    The converter takes any SentencePiece model, but only byte-level tokenizers that it knows.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if family in ("llama", "mistral", "mixtral"):
        (folder / "tokenizer.model").write_bytes(pieces)
        return {"vocab_size": 2048, "bos_token_id": 1, "eos_token_id": 2}
    if family in ("qwen2", "qwen3_5_moe_text"):  # transformers gives these Qwen's splitting
        read_tokenizer(checkout / "models/ggml-vocab-qwen2.gguf").save_pretrained(folder)
        return {"vocab_size": 151936}
    source = tokenizer_folder(GRANITE if family.startswith("granite") else SMOLLM)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        (folder / file).write_bytes((source / file).read_bytes())
    return {"vocab_size": 49216}


def families(checkout, keep):
    pieces = train_sentencepiece("\n".join(SAMPLES).splitlines(), 2000)
    for name, (family, changes) in MODELS.items():
        fields = add_tokenizer(checkout, family, folder := keep / name, pieces)
        expected = original(family, wide=True, **fields, **changes)
        expected.save_pretrained(folder)
        options = ["--no-mtp"] if family == "qwen3_5_moe_text" else []
        path = convert(checkout, folder, keep / f"{name}.gguf", *options)
        yield closeness(name, worst_error(reference_model(path), expected))
    expected = sentencepiece.SentencePieceProcessor(model_proto=pieces).encode(
        SAMPLES, add_bos=True
    )
    found = read_tokenizer(keep / "mistral.gguf")(SAMPLES, verbose=False).input_ids
    yield agreement("ids of a SentencePiece model", found, expected)


def real_tokenizers(checkout, scratch):
    """Against tokenizer.json, since AutoTokenizer replaces SmolLM2's pre-tokenizer by GPT-2's."""
    for name in (GRANITE, "openai-community/gpt2", SMOLLM):
        folder = tokenizer_folder(name)
        ours = read_tokenizer(convert(checkout, folder, scratch / "vocab.gguf", "--vocab-only"))
        theirs = Tokenizer.from_file(str(folder / "tokenizer.json"))
        added = json.loads(theirs.to_str())["added_tokens"]
        samples = SAMPLES + [f"a {token['content']} b{token['content']}\n" for token in added]
        found = ours(samples, verbose=False).input_ids
        expected = [theirs.encode(sample).ids for sample in samples]
        yield agreement(f"ids of {name}", found, expected)
        yield agreement(
            "  decoded", ours.decode(found), [theirs.decode(i, False) for i in expected]
        )
        if (auto := AutoTokenizer.from_pretrained(folder)).chat_template:
            chats = ([each.apply_chat_template(CHAT, tokenize=False)] for each in (ours, auto))
            yield agreement("  chat", *chats)


def recorded_ids(checkout):
    for name in VOCABULARIES:
        path = checkout / f"models/ggml-vocab-{name}.gguf"
        samples = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
        lines = Path(f"{path}.out").read_text().splitlines()
        tokenizer = read_tokenizer(path)
        if name == "qwen35":  # recorded without the NFC that transformers' Qwen3_5Tokenizer applies
            tokenizer.backend_tokenizer.normalizer = None
        found = tokenizer(samples, add_special_tokens=False).input_ids
        yield agreement(
            f"recorded ids of {name}", found, [list(map(int, n.split())) for n in lines]
        )


def llama_cpp_ids(checkout, scratch):
    try:
        import llama_cpp
    except ImportError:
        yield "llama.cpp's tokenizer", "skipped: llama-cpp-python is not installed", True
        return
    paths = {name: checkout / f"models/ggml-vocab-{name}.gguf" for name in VOCABULARIES}
    # The checkout has no vocabulary for these, so they borrow Llama 3's.
    metadata = open_container(paths["llama-bpe"]).metadata
    keys = {key: metadata.get(key) for key in metadata.unread()}
    for name in ("tekken", "gpt-4o", "dbrx"):
        contents = Contents(keys | {"tokenizer.ggml.pre": name}, {})
        paths[name] = write(scratch / f"{name}.gguf", contents)
    # Older files do not ask llama.cpp to normalise, though their original tokenizers do.
    samples = [unicodedata.normalize("NFC", sample) for sample in SAMPLES]
    for name, path in paths.items():
        theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
        expected = [theirs.tokenize(sample.encode(), special=True) for sample in samples]
        found = read_tokenizer(path)(samples, verbose=False).input_ids
        yield agreement(f"llama.cpp's ids of {name}", found, expected)


@torch.no_grad()
def granite(path):
    tokens = text.tokens(read_tokenizer(path), 1, 64)
    result = reference_model(path)(tokens).logits
    expected = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)(tokens).logits
    yield closeness(
        GRANITE, float(((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a llama.cpp checkout")
    parser.add_argument("--keep", type=Path, help="a folder for the tiny models and their files")
    parser.add_argument("--granite", type=Path, help=f"{GRANITE}, converted to bf16")
    arguments, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        checkout, scratch = arguments.checkout, Path(folder)
        for checks in (
            families(checkout, arguments.keep or scratch),
            real_tokenizers(checkout, scratch),
            recorded_ids(checkout),
            llama_cpp_ids(checkout, scratch),
            granite(arguments.granite) if arguments.granite else (),
        ):
            for name, result, passed in checks:
                print(f"{name:52}{result}{'' if passed else '  FAILED'}", flush=True)
                failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
