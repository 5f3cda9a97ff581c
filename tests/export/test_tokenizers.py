"""A tokenizer gives the same ids from a file's keys."""

from pathlib import Path

import pytest
import sentencepiece
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend
from transformers import LlamaTokenizer
from transformers.tokenization_utils_base import generate_merges

from numbakern.export.tokenizer import PROBE, tokenizer_keys
from numbakern.models.gguf.splitting import SPLITTINGS
from numbakern.models.tokenizer import Tokenizer
from synthetic import gguf_files
from synthetic.gguf_files import TEXTS, byte_level_vocabulary, train_sentencepiece
from tests.export.making import tokenizer_of

KEY = "tokenizer.ggml."


def keys_of(tokenizer, size=None, ends=(), architecture="llama"):
    size = size or tokenizer.backend.get_vocab_size()
    return tokenizer_keys(tokenizer, size, ends, architecture, Path("folder"))


def byte_level():
    tokens, merges = byte_level_vocabulary()
    backend = Backend(models.BPE({token: n for n, token in enumerate(tokens)}, [*merges]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(gguf_files.SPECIAL_TOKENS)
    return backend


def test_the_probe_tells_each_way_to_cut_from_the_others():
    ways = {splitting.cuts: splitting for splitting in SPLITTINGS.values()}.values()
    assert len({str(way.pre_tokenizer().pre_tokenize_str(PROBE)) for way in ways}) == len(ways)


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "gpt-4o"])
def test_a_pre_tokenizer_gets_its_name(name):
    keys = keys_of(tokenizer_of(gguf_files.tokenizer_keys(name)))
    assert keys.items() >= gguf_files.tokenizer_keys(name).items()


def test_added_tokens_roles_ends_and_templates_carry_over():
    (backend := byte_level()).add_tokens(["<think>"])
    backend.post_processor = processors.TemplateProcessing("s $A", None, [("s", 1)])
    templates = {"default": "a", "tool use": "b"}
    source = Tokenizer(
        backend, {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}, templates
    )
    with pytest.warns(UserWarning, match=r"no room for the end tokens \[7\]"):
        keys = keys_of(source, size=323, ends=[2, 0, 5, 6, 7])
    roles = {"bos": 1, "eos": 2, "padding": 0, "eot": 5, "eom": 6}
    assert {role: keys[f"{KEY}{role}_token_id"] for role in roles} == roles
    assert keys[KEY + "tokens"][-3:] == ["<think>", "[PAD321]", "[PAD322]"]
    assert keys[KEY + "token_type"][:4] + keys[KEY + "token_type"][-3:] == [3, 3, 3, 1, 4, 5, 5]
    again = tokenizer_of(keys)
    assert again.templates == {"default": "a", "tool_use": "b"}
    assert all(again.encode(f"{t}<think>") == source.encode(f"{t}<think>") for t in TEXTS)


@pytest.mark.parametrize("legacy", [False, True])
def test_sentencepiece_gets_scores_that_give_its_own_ids(legacy):
    theirs = sentencepiece.SentencePieceProcessor(model_proto=train_sentencepiece(TEXTS * 5, 420))
    vocabulary = {theirs.id_to_piece(n): n for n in range(len(theirs))}
    converted = LlamaTokenizer(vocabulary, generate_merges(vocabulary), legacy=legacy)
    keys = keys_of(Tokenizer(converted.backend_tokenizer, converted.special_tokens_map, None))
    assert keys[KEY + "token_type"][:4] == [2, 3, 3, 6]
    texts = [text for text in TEXTS if not text.startswith(" ")]  # where transformers differs
    assert [tokenizer_of(keys).encode(text, False) for text in texts] == theirs.encode(texts)


def changed(**parts):
    backend = byte_level()
    for name, part in parts.items():
        setattr(backend, name, part)
    return backend


@pytest.mark.parametrize(
    ("backend", "message"),
    [
        (Backend(models.WordLevel({"a": 0}, "a")), "it is WordLevel, not BPE"),
        (changed(pre_tokenizer=pre_tokenizers.ByteLevel(False, use_regex=False)), "no known name"),
        (changed(pre_tokenizer=pre_tokenizers.Whitespace()), "no tokens for bytes"),
        (changed(normalizer=normalizers.Lowercase()), "other ids for ordinary text"),
    ],
)
def test_a_tokenizer_that_a_file_cannot_hold_is_refused(backend, message):
    with pytest.raises(ValueError, match=message):
        keys_of(Tokenizer(backend, {}, None))


def test_a_token_that_swallows_spaces_gets_a_warning():
    (backend := byte_level()).add_special_tokens([AddedToken("<|end|>", rstrip=True)])
    with pytest.warns(UserWarning, match="white space around its special tokens"):
        keys_of(Tokenizer(backend, {}, None))
