"""An answer is what its tokens spell, with its reasoning set apart."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizer

from numbakern.engine.markup import CALLS, THOUGHTS, Form
from numbakern.engine.reading import Reader
from numbakern.integrations.transformers.tokenizers import Theirs
from numbakern.models.tokenizer import Tokenizer
from synthetic.chat import byte_tokenizer, marked_engine, parrot_engine, row, tool, user

HARMONY, THINK = row(THOUGHTS, "<|channel|>"), row(THOUGHTS, "</think>")


def sentencepiece():
    pieces = ["<unk>", "▁", "a", "b", "▁a", "é", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    marking = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(marking)
    joining = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*joining, decoders.Strip(" ", left=1)])
    return Tokenizer(backend, {}, None)


def words(model, decoder):
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoder
    return Tokenizer(backend, {}, None)


class InPython(PreTrainedTokenizer):
    """A byte-level one, as GPT-2's was."""

    vocab_size = 256

    def get_vocab(self):
        return {BYTES.piece(token): token for token in range(256)}

    def _tokenize(self, text):
        return [BYTES.piece(token) for token in BYTES.encode(text)]

    def _convert_token_to_id(self, piece):
        return BYTES.backend.token_to_id(piece)

    def _convert_id_to_token(self, token):
        return [*self.get_vocab()][token]

    def convert_tokens_to_string(self, pieces):
        return decoders.ByteLevel().decode(pieces)


BYTES, PIECES = byte_tokenizer(), sentencepiece()


def read(tokenizer, prompt, tokens, stop=()):
    reader, parts = Reader(tokenizer, prompt, Form(), stop), []
    for token in tokens:
        parts += () if reader.has_ended else reader.add(token)
    return [*parts, *reader.finish()]


def joined(parts):
    return "".join(part.text for part in parts)


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["bytes", "sentencepiece"])
@given(st.text(st.sampled_from("ab \né字🙂\ufffd"), min_size=1), st.data())
def test_an_answer_goes_on_where_any_prompt_ends(tokenizer, text, data):
    tokens = tokenizer.encode(text)
    cut = data.draw(st.integers(1, len(tokens)))
    answer = joined(read(tokenizer, tokens[:cut], tokens[cut:]))
    said = b"".join(map(tokenizer.spell, tokens[:cut])).decode(errors="ignore")
    assert (said + answer).removeprefix(" " * (tokenizer is PIECES)) == text


@pytest.mark.parametrize("kind", [InPython, ByT5Tokenizer])
def test_a_tokenizer_in_python_spells_characters_that_are_split(kind):
    tokenizer, unknown = Theirs(kind()), 999
    tokens = tokenizer.encode(text := "é 字🙂ÃÃ", add_special_tokens=False)
    assert joined(read(tokenizer, [], [*tokens, unknown])) == text


@given(st.lists(st.integers(0, 255)))
def test_broken_characters_are_replaced_as_the_tokenizer_does(tokens):
    assert joined(read(BYTES, [], tokens)) == BYTES.decode(tokens)


@pytest.mark.parametrize(
    "tokenizer",
    [
        words(models.WordPiece({"a": 0, "b": 1, "##c": 2}, unk_token="a"), decoders.WordPiece()),
        words(
            models.BPE({"a</w>": 0, "b": 1, "c</w>": 2}, [], end_of_word_suffix="</w>"),
            decoders.BPEDecoder(),
        ),
    ],
)
def test_tokenizers_that_mark_the_parts_of_words(tokenizer):
    assert joined(read(tokenizer, [0], [1, 2, 0, 1, 2])) == " bc a bc"


@given(st.text("ab."), st.lists(st.text("ab.", min_size=1, max_size=4), min_size=1, max_size=3))
def test_an_answer_ends_before_the_first_stop_that_it_completes(text, stop):
    end = next((n for n in range(len(text) + 1) if text[:n].endswith(tuple(stop))), None)
    expected = text if end is None else text[: min(text[:end].find(s) % (end + 1) for s in stop)]
    assert joined(read(BYTES, [], BYTES.encode(text), stop)) == expected


def test_text_is_held_back_only_while_it_may_be_a_stop():
    parts = read(BYTES, [], BYTES.encode("One two three"), ["wo four"])
    assert [(part.text, part.tokens) for part in parts] == [
        ("One", (0,)),
        (" t", (1,)),
        ("wo three", (2,)),
    ]


@pytest.mark.parametrize("has_specials", [True, False])
@pytest.mark.parametrize(
    ("sign", "opens", "said"),
    [
        ("</think>", "", "<think>\nAny will do.\n</think>\n\nA heron."),
        ("</think>", "", "\n<think>Any will do.</think>\nA heron."),
        ("</think>", "<think>\n", "Any will do.\n</think>\n\nA heron."),
        ("[/THINK]", "", "[THINK]Any will do.[/THINK]A heron."),
        ("<channel|>", "", "<|channel>thought\nAny will do.\n<channel|>A heron."),
        ("<response></response>", "", "<think>Any will do.</think><response>A heron.</response>"),
        (
            "Here is my thought process:",
            "",
            "Here is my thought process:\nAny will do.\n\nHere is my response: A heron.",
        ),
        (
            "<|channel|>",
            "",
            "<|channel|>analysis<|message|>Any will do.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>A heron.",
        ),
    ],
)
def test_reasoning_is_no_part_of_the_answer(sign, opens, said, has_specials):
    engine = marked_engine(row(THOUGHTS, sign), opens=opens, has_specials=has_specials)
    engine.parrot.say(said)
    answer = engine.chat([user()], stop="will")
    assert (answer.reasoning, answer, answer.finish_reason) == ("Any will do.", "A heron.", "stop")
    assert answer.reasoning_tokens == len("Any will do.")
    assert "".join(engine.chat([user()], stream=True)) == "A heron."


def test_an_answer_may_quote_markup():
    engine = marked_engine(THINK)
    engine.parrot.say(text := "Write <think> and </think>.\n\n")
    assert engine.chat([user()]) == text
    engine = marked_engine(HARMONY)
    text = "<|end|><|channel|>analysis<|message|>"
    encode, escape = engine.tokenizer.encode_escaped, engine.tokenizer.escape
    engine.parrot.say(encode(HARMONY.answer + escape(text)))
    assert engine.chat([user()]) == text


def test_a_thought_that_is_cut_short_stays_a_thought():
    engine = marked_engine(THINK, opens="<think>")
    engine.parrot.say("One two</think>")
    answer = engine.chat([user()], max_new_tokens=4)
    assert (answer.reasoning, answer, answer.finish_reason) == ("One two</", "", "length")


def test_a_plain_prompt_has_no_markup():
    engine = marked_engine(THINK)
    engine.parrot.say(text := "<think>One</think> two")
    assert engine.generate("Hi") == text


def test_a_stop_that_shows_only_at_the_end_is_still_the_reason():
    engine = marked_engine(row(CALLS, "<tool_call>"))
    engine.parrot.say("One\n two")
    answer = engine.chat([user()], tools=[tool()], stop="\n", max_new_tokens=2)
    assert (answer, answer.finish_reason) == ("One", "stop")


def test_special_tokens_are_left_out():
    engine = parrot_engine()
    engine.parrot.say("One<|im_start|> two")
    assert engine.generate("Hi") == "One two"
    assert engine.generate("Hi", stop="<|im_start|>") == "One"
