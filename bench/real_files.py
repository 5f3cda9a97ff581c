"""Check real tokenizers and a real model, as llama.cpp's converter writes them.

    python -m bench.real_files LLAMA_CPP [--granite granite-bf16.gguf]

LLAMA_CPP is a checkout, such as vendor/llama.cpp in llama-cpp-python's source archive.
A failed check gives status 1.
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
from synthetic.gguf_files import (
    TEXTS,
    Contents,
    original,
    read_tokenizer,
    reference_model,
    train_sentencepiece,
    write,
)

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDING = 1e-5  # of fp32
SAMPLES = [*TEXTS, *sorted(set(topics.values()))]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi  2 you"}]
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


def sentencepiece_ids(checkout, scratch):
    pieces, folder = train_sentencepiece("\n".join(SAMPLES).splitlines(), 2000), scratch / "pieces"
    original("mistral", vocab_size=2048, bos_token_id=1, eos_token_id=2).save_pretrained(folder)
    (folder / "tokenizer.model").write_bytes(pieces)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=pieces)
    ours = read_tokenizer(convert(checkout, folder, scratch / "pieces.gguf"))
    found, expected = ours(SAMPLES, verbose=False).input_ids, theirs.encode(SAMPLES, add_bos=True)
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
    parser.add_argument("--granite", type=Path, help=f"{GRANITE}, converted to bf16")
    arguments, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        checkout, scratch = arguments.checkout, Path(folder)
        for checks in (
            sentencepiece_ids(checkout, scratch),
            real_tokenizers(checkout, scratch),
            llama_cpp_ids(checkout, scratch),
            granite(arguments.granite) if arguments.granite else (),
        ):
            for name, result, passed in checks:
                print(f"{name:52}{result}{'' if passed else '  FAILED'}", flush=True)
                failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
