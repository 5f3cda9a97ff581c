"""Tokenizers from files, against transformers' own classes and SentencePiece."""

import json
import unicodedata

import pytest
import sentencepiece
import transformers
from hypothesis import given
from hypothesis import strategies as st
from jinja2.exceptions import SecurityError
from transformers import AutoTokenizer

import numbakern
from numbakern.models.gguf import deferred
from numbakern.models.gguf.errors import GGUFError
from numbakern.models.gguf.splitting import SPLITTINGS
from synthetic.gguf_files import (
    FAMILIES,
    SPECIAL_TOKENS,
    TEXTS,
    Contents,
    byte_level_vocabulary,
    converted,
    original,
    own_tokenizer,
    read,
    read_tokenizer,
    tiny_gguf,
    tokenizer_keys,
    train_sentencepiece,
    write,
)

SIZE = 700
MIXED = [*TEXTS, "<|im_start|>user\n hi <|im_end|>\n<|endoftext|>x"]


def from_keys(folder, keys, architecture="llama", **changes):
    """`changes` are keys under `tokenizer.ggml`; None removes one."""
    keys = keys | {f"tokenizer.ggml.{name}": value for name, value in changes.items()}
    metadata = {key: value for key, value in keys.items() if value is not None}
    contents = Contents({"general.architecture": architecture, **metadata}, {})
    return read_tokenizer(write(folder / "a.gguf", contents))


@pytest.mark.parametrize(
    ("pre", "name"),
    [
        ("gpt-2", "GPT2Tokenizer"),
        ("olmo", "GPTNeoXTokenizer"),
        ("qwen2", "Qwen2Tokenizer"),
        ("qwen35", "Qwen3_5Tokenizer"),
    ],
)
def test_ids_are_those_of_the_familys_own_tokenizer(pre, name, tmp_path):
    tokens, merges = byte_level_vocabulary(SIZE)
    expected = getattr(transformers, name)(
        vocab={token: i for i, token in enumerate(tokens)},
        merges=list(merges),
        extra_special_tokens=SPECIAL_TOKENS,
    )
    # The converter records that the original normalises.
    changes = {"normalizer.nfc": True} if pre == "qwen35" else {}
    tokenizer = from_keys(tmp_path, tokenizer_keys(pre, SIZE), **changes)
    assert tokenizer(MIXED).input_ids == expected(MIXED).input_ids


@pytest.mark.parametrize(
    ("pre", "said", "is_composed"),
    [
        ("qwen35", None, False),
        ("qwen35", True, True),
        ("qwen2", None, True),
        ("qwen2", False, False),
    ],
)
def test_accents_are_composed_as_the_file_says(pre, said, is_composed, tmp_path):
    tokenizer = from_keys(tmp_path, tokenizer_keys(pre), **{"normalizer.nfc": said})
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == ("\xe9" if is_composed else "e\u0301")


@pytest.mark.parametrize(
    ("pre", "architecture", "words"),
    [
        ("refact", "llama", "IT|'|S| aBc|  |1|2|3|4|;|\n|/"),
        ("refact", "granitemoe", "IT|'|S| aBc| | 1234|;|\n|/"),
        ("llama-bpe", "llama", "IT|'S| aBc| | |123|4|;\n|/"),
        ("tekken", "llama", "IT|'S| a|Bc| | |1|2|3|4|;\n/"),
        ("gpt-4o", "gpt-oss", "IT'S| a|Bc| | |123|4|;\n/"),
        ("tekken-num3", "llama", "IT|'S| a|Bc| | |1|234|;\n/"),
        ("minicpm5", "llama", "IT|'S| aBc|  |123|4|;\n|/"),
        ("seed-coder", "llama", "IT|'S| aBc| | |1|2|3|4|;|\n|/"),
        ("ufakzeka", "llama", "IT|'Sa| aBc| | |1|2|3|4|;\n|/"),
        ("falcon", "llama", "IT|'|S| aBc| | |123|4|;|\n|/"),
        ("bloom", "llama", "IT'S| aBc| | 1234;|\n|/|,"),
        ("viking", "llama", "IT'S| aBc| | |1|2|3|4|;|\n|/|,"),
        ("deepseek-coder", "llama", "IT|'|S| aBc|  |1|2|3|4|;|\n|/| |中文|я"),
        ("deepseek-llm", "llama", "IT|'|S| aBc|  |1234|;|\n|/| |中文|я"),
        ("deepseek-v3", "llama", "IT|'S| aBc|  |123|4|;\n|/| |中文|я"),
    ],
)
def test_text_is_cut_into_these_words(pre, architecture, words, tmp_path):
    backend = from_keys(tmp_path, tokenizer_keys(pre), architecture).backend_tokenizer
    text = words.replace("|", "")
    spans = [span for _, span in backend.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(text[start:stop] for start, stop in spans) == words


@pytest.mark.parametrize("pre", SPLITTINGS)
def test_decoding_gives_the_text_back(pre, tmp_path):
    tokenizer = from_keys(tmp_path, tokenizer_keys(pre, SIZE))
    expected = [unicodedata.normalize("NFC", t) if SPLITTINGS[pre].nfc else t for t in MIXED]
    assert [tokenizer.decode(ids) for ids in tokenizer(MIXED).input_ids] == expected


def extended(keys, tokens):
    keys["tokenizer.ggml.tokens"] += tokens.keys()
    keys["tokenizer.ggml.token_type"] += tokens.values()
    return keys


@pytest.mark.parametrize(("pre", "is_whole"), [("llama-bpe", True), ("qwen2", False)])
def test_llama3_takes_a_word_that_no_merge_makes(pre, is_whole, tmp_path):
    tokenizer = from_keys(tmp_path, extended(tokenizer_keys(pre), {"zzz": 1}))
    assert (tokenizer.encode("zzz") == [320]) == is_whole


def test_an_added_letter_that_also_spells_a_byte_decodes_as_the_letter(tmp_path):
    keys = tokenizer_keys("deepseek-llm")
    letter = keys["tokenizer.ggml.tokens"].index("ü")
    keys["tokenizer.ggml.token_type"][letter] = 4
    tokenizer = from_keys(tmp_path, keys)
    assert letter in (ids := tokenizer.encode("für é"))
    assert tokenizer.decode(ids) == "für é"


def test_added_tokens_are_text_and_fillers_are_left_out(tmp_path):
    keys = extended(tokenizer_keys(), {"[PAD320]": 5, "<think>": 4, "   ": 4, "[PAD323]": 5})
    tokenizer = from_keys(tmp_path, keys)
    assert (ids := tokenizer.encode("<|im_start|><think>   ")) == [1, 321, 322]
    assert tokenizer.decode([*ids, 323], skip_special_tokens=True) == "<think>   "
    assert len(tokenizer) == 323


@pytest.mark.parametrize(
    ("changes", "before", "after"),
    [
        ({"add_bos_token": None}, [], []),
        ({"add_bos_token": None, "pre": "llama-bpe"}, [1], []),
        ({"add_bos_token": False, "pre": "llama-bpe"}, [], []),
        ({"add_bos_token": True, "add_eos_token": True}, [1], [0]),
    ],
)
def test_ends_are_added_as_the_file_says_also_after_saving(changes, before, after, tmp_path):
    tokenizer = from_keys(tmp_path, tokenizer_keys(), bos_token_id=1, **changes)
    expected = before + tokenizer.encode("Hello", add_special_tokens=False) + after
    tokenizer.save_pretrained(tmp_path)
    assert tokenizer.encode("Hello") == expected
    assert AutoTokenizer.from_pretrained(tmp_path).encode("Hello") == expected


def assert_same(saved, tokenizer):
    expected = tokenizer(MIXED).input_ids
    assert saved(MIXED).input_ids == expected
    assert saved.decode(expected) == tokenizer.decode(expected)
    assert saved.get_vocab() == tokenizer.get_vocab()
    assert saved.special_tokens_map == tokenizer.special_tokens_map
    assert saved.chat_template == tokenizer.chat_template


@pytest.mark.parametrize("family", FAMILIES)
def test_saved_beside_any_model_any_tokenizer_is_the_same(family, pieces, tmp_path):
    config = read(tiny_gguf(tmp_path / "a.gguf", family)).config
    kinds = {pre: tokenizer_keys(pre, SIZE) for pre in ("qwen2", "qwen35", "llama-bpe", "gpt-2")}
    kinds["with bos"] = kinds["llama-bpe"] | {"tokenizer.ggml.add_bos_token": True}
    for name, keys in (kinds | {"pieces": pieces[1]}).items():
        for part in (tokenizer := from_keys(tmp_path, keys), config):
            part.save_pretrained(tmp_path / name)
        assert_same(AutoTokenizer.from_pretrained(tmp_path / name), tokenizer)


def test_saving_again_mends_a_folder_that_does_not_ask_for_its_own_tokenizer(tmp_path):
    contents = converted(original("qwen2"))
    contents.metadata["tokenizer.ggml.pre"] = "llama-bpe"
    model, tokenizer = numbakern.load(write(tmp_path / "a.gguf", contents))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "old")
    settings = json.loads((file := tmp_path / "old/tokenizer_config.json").read_text())
    kept = {key: value for key, value in settings.items() if value and key != "trust_remote_code"}
    file.write_text(json.dumps(kept))
    for part in numbakern.load(tmp_path / "old"):
        part.save_pretrained(tmp_path / "new")
    assert_same(AutoTokenizer.from_pretrained(tmp_path / "new"), tokenizer)


def test_chat_templates_run_in_the_sandbox(tmp_path):
    keys = tokenizer_keys() | {"tokenizer.chat_template.unsafe": "{{ messages.append(1) }}"}
    tokenizer, chat = from_keys(tmp_path, keys), [{"role": "user", "content": "Hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<|im_start|>user\nHi<|im_end|>\n"
    with pytest.raises(SecurityError):
        tokenizer.apply_chat_template(chat, chat_template="unsafe")


def test_a_templates_name_is_no_path(tmp_path):
    with pytest.raises(GGUFError, match="'a/b' is no name"):
        from_keys(tmp_path, tokenizer_keys() | {"tokenizer.chat_template.a/b": "text"})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre": "new"}, "pre is 'new', and the known pre-tokenizers are gpt-2"),
        ({"pre": "default"}, "pre is 'default'"),
        ({"pre": None}, "no tokenizer.ggml.pre"),
        ({"model": "t5"}, "model is 't5'"),
        ({"normalizer.lowercase": True}, "lowercase is True"),
        ({"add_space_prefix": True}, "add_space_prefix is True"),
        ({"merges": ["a zzz"]}, "the merge 'a zzz'"),
        ({"tokens": ["a"] * 320}, "'a' appears 320 times"),
        ({"add_bos_token": True, "bos_token_id": None}, "without a bos_token_id"),
    ],
)
def test_what_would_give_other_ids_is_refused(changes, cause, tmp_path):
    with pytest.raises(GGUFError, match=f"a.gguf .*{cause}"):
        from_keys(tmp_path, tokenizer_keys(), **changes)


@pytest.fixture(scope="module")
def pieces():
    """A SentencePiece model that is set up like Llama 2's, and its keys."""
    processor = sentencepiece.SentencePieceProcessor(
        model_proto=train_sentencepiece(TEXTS[:7], 450)
    )
    ids = range(processor.vocab_size())
    return processor, {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [processor.id_to_piece(i) for i in ids],
        "tokenizer.ggml.scores": [processor.get_score(i) for i in ids],
        "tokenizer.ggml.token_type": [2, 3, 3]
        + [6 if processor.is_byte(i) else 1 for i in ids[3:]],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }


@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece_ids_are_the_originals_also_after_saving(has_scores, pieces, tmp_path):
    processor, keys = pieces
    tokenizer = from_keys(tmp_path, keys, **({} if has_scores else {"scores": [-1000.0] * 450}))
    tokenizer.save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)

    @given(st.lists(st.sampled_from(TEXTS) | st.text(" the1\né🙂"), max_size=3).map("".join))
    def check(text):
        assert tokenizer.encode(text) == saved.encode(text) == [1, *processor.encode(text)]
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text

    check()


def test_gemma4_has_the_ids_of_its_own_tokenizer(pieces, tmp_path):
    keys = as_gemma4(pieces[1])
    ids = {token: i for i, token in enumerate(keys["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split(" ")) for merge in keys["tokenizer.ggml.merges"]]
    expected, tokenizer = transformers.GemmaTokenizer(ids, merges), from_keys(tmp_path, keys)
    ids = tokenizer(TEXTS, add_special_tokens=False).input_ids
    assert ids == expected(TEXTS, add_special_tokens=False).input_ids
    assert [tokenizer.decode(each) for each in ids] == TEXTS


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "▁a</s>▁b"),
        ({"metaspace.prepend_scheme": "first"}, "▁a</s>b"),
        ({"add_space_prefix": False}, "a</s>b"),
    ],
)
def test_sentencepiece_puts_spaces_where_the_file_says(changes, expected, pieces, tmp_path):
    assert "".join(from_keys(tmp_path, pieces[1], **changes).tokenize("a</s>b")) == expected


def as_gemma4(keys):
    """Its merges are in another order than the scores', which must not count."""
    tokens = keys["tokenizer.ggml.tokens"]
    cuts = [(token[:cut], token[cut:]) for token in tokens[::-1] for cut in range(1, len(token))]
    merges = [" ".join(pair) for pair in cuts if set(pair) <= set(tokens)]
    return keys | {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": merges}


def test_gemma4_always_has_its_beginning_and_may_be_named_as_a_pre_tokenizer(pieces, tmp_path):
    usual = from_keys(tmp_path, keys := as_gemma4(pieces[1]))(TEXTS).input_ids
    assert {ids[0] for ids in usual} == {1}
    assert from_keys(tmp_path, keys, add_bos_token=False)(TEXTS).input_ids == usual
    assert from_keys(tmp_path, keys, model="gpt2", pre="gemma4")(TEXTS).input_ids == usual


@pytest.mark.parametrize(("architecture", "rest"), [("phi3", " b"), ("llama", " \n b")])
def test_phi3s_marks_swallow_white_space(architecture, rest, pieces, tmp_path):
    tokenizer = from_keys(tmp_path, pieces[1], architecture)
    ids = tokenizer.encode("</s>\n b<s>\n b", add_special_tokens=False)
    assert tokenizer.decode(ids) == f"</s>{rest}<s> \n b"


@pytest.mark.parametrize(
    "kind", ["qwen2", "llama-bpe", "deepseek-v3", "llama", "phi3", "first", "gemma4"]
)
def test_ids_are_the_same_before_the_merges_are_indexed(kind, pieces, tmp_path):
    if kind in SPLITTINGS:
        keys = extended(tokenizer_keys(kind, SIZE), {"zzz": 1, "<think>": 4, "[PAD702]": 5})
    else:
        keys = as_gemma4(pieces[1]) if kind == "gemma4" else pieces[1]
    changes = {"metaspace.prepend_scheme": kind} if kind == "first" else {}
    whole = from_keys(tmp_path, keys, kind, add_eos_token=True, **changes).backend_tokenizer
    ours = own_tokenizer(tmp_path / "a.gguf")
    odd = ["zzz", "<think>", "</s>", "<s> ", "<0x0A>", "<|im_end|>\u0338", "e\u0301"]
    parts = st.sampled_from(MIXED + odd) | st.text(" the1\né🙂")

    @given(st.lists(parts, max_size=4).map("".join), st.lists(st.integers(0, 710)), st.booleans())
    def check(text, ids, flag):
        ours.backend._patience = deferred.PATIENCE
        assert ours.encode(text, flag) == whole.encode(text, add_special_tokens=flag).ids
        assert ours.decode(ids, flag) == whole.decode(ids, flag)

    check()
    assert ours.encode("zzz") == whole.encode("zzz").ids
    assert ours.added == whole.get_added_tokens_decoder()
    assert "whole" not in vars(ours.backend)
    long = "the " * (deferred.PATIENCE // 4)
    assert ours.encode(long) == whole.encode(long).ids
    assert "whole" in vars(ours.backend)


def test_a_damaged_merge_is_refused_when_it_is_first_met(tmp_path):
    keys = tokenizer_keys() | {"general.architecture": "llama", "tokenizer.ggml.merges": ["q z"]}
    with pytest.raises(GGUFError, match="the merge 'q z'"):
        own_tokenizer(write(tmp_path / "a.gguf", Contents(keys, {}))).encode("qz")
