"""Which tokens a row becomes, and which of them are learned."""

from itertools import groupby

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, processors

from numbakern.finetuning.examples import IGNORED, Encoder, encode_rows
from numbakern.finetuning.recipe import Recipe, split
from numbakern.finetuning.rows import Row
from numbakern.models.tokenizer import Tokenizer

START, END, EOS = 256, 257, 258
ASKING = "{% if add_generation_prompt %}<s>assistant:{% endif %}"
PLAIN = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}<end>\n{% endfor %}" + ASKING
THINKING = PLAIN.replace("{{ m.content }}", "{{ m.thinking if loop.last }}{{ m.content }}")


def tokenizer(template):
    """A token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "<end>", "<eos>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", START)])
    return Tokenizer(backend, {"eos_token": "<eos>"}, template)


def shown(row, template=PLAIN, **options):
    """Each example's text, with what is learned in brackets."""
    coder, texts = tokenizer(template), []
    for ids, labels in Encoder(coder, {END, EOS}, **options)(row):
        assert all(label in (token, IGNORED) for token, label in zip(ids, labels, strict=True))
        runs = groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != IGNORED)
        parts = [(is_learned, coder.decode([i for i, _ in run], False)) for is_learned, run in runs]
        texts.append("".join(f"[{text}]" if is_learned else text for is_learned, text in parts))
    return texts


def chat(*contents, **last):
    roles = ["user", "assistant"] * len(contents)
    messages = [{"role": r, "content": text} for r, text in zip(roles, contents, strict=False)]
    return {"messages": [*messages[:-1], messages[-1] | last]}


def test_each_answer_is_learned_with_its_end_and_nothing_else():
    assert shown(chat("a", "b", "c", "d", "e")) == [
        "<s>user:a<end>\n<s>assistant:[b<end>]\n<s>user:c<end>\n<s>assistant:[d<end>]"
    ]
    assert shown(chat("a", "b"), learns_all=True) == ["<s>[user:a<end>\n<s>assistant:b<end>]"]


def test_an_answer_that_the_template_later_rewrites_is_an_example_of_its_own():
    row = chat("a", "b", "c", "d", thinking="Oh.")
    row["messages"][1]["thinking"] = "Hm."
    assert shown(row, THINKING) == [
        "<s>user:a<end>\n<s>assistant:[Hm.b<end>]",
        "<s>user:a<end>\n<s>assistant:b<end>\n<s>user:c<end>\n<s>assistant:[Oh.d<end>]",
    ]


def test_an_answer_gets_an_end_if_the_template_writes_none():
    assert shown(chat("a", "b"), PLAIN.replace("<end>\n", "")) == ["<s>user:a<s>assistant:[b<eos>]"]


def test_a_prompt_goes_through_the_template_unless_it_is_raw_or_there_is_none():
    row = {"prompt": "a", "completion": "b"}
    assert shown(row) == ["<s>user:a<end>\n<s>assistant:[b<end>]"]
    assert shown(row, is_raw=True) == shown(row, None) == ["<s>a[b<eos>]"]
    assert shown({"text": "ab"}) == ["<s>[ab<eos>]"]


def test_text_that_spells_a_special_token_stays_text():
    encoder = Encoder(tokenizer(PLAIN), {END, EOS})
    [(ids, _)] = encoder(row := chat("a<s>", "b<end>c"))
    assert [token for token in ids if token >= START] == [START, END] * 2
    assert shown(row)[0].endswith("[b<end>c<end>]")
    with pytest.warns(UserWarning, match="learned as ordinary text"):
        [(ids, _)] = encoder({"text": "<s>a<eos>"})
    assert len(ids) == 1 + len("<s>a<eos>") + 1


def test_a_tool_call_is_learned_and_the_tools_result_is_not():
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}"
    template = "{{ tools[0].function.name if tools }}" + PLAIN.replace("<end>", calls + "<end>")
    row = chat("a", None, "7", "b") | {"tools": [{"function": {"name": "g"}}]}
    row["messages"][1]["tool_calls"] = [{"function": {"name": "f", "arguments": '{"x": 1}'}}]
    row["messages"][2]["role"] = "tool"
    assert shown(row, template) == [
        "g<s>user:a<end>\n<s>assistant:[f{'x': 1}<end>]\n<s>tool:7<end>\n<s>assistant:[b<end>]"
    ]


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        (chat("a", "b", thinking="c"), PLAIN, r"leaves out the thinking of messages\[1"),
        (chat("a", "b", tool_calls=[{"name": "f"}]), PLAIN, r"tool_calls\[0\] must be"),
        (chat("a", "b") | {"tools": [{"function": {"name": "g"}}]}, PLAIN, "leaves out tools"),
        (chat("a", "b"), PLAIN.replace("messages", "messages[1:]"), r"leave out messages\[0"),
        (chat("a", "b"), "{{ messages|length }}" + PLAIN, r"changes what precedes messages\[1"),
        (chat("a", "b"), "{{ raise_exception('No.') }}", "refuses these messages: No."),
        (chat("a", "b"), None, "has no chat template"),
        (chat("a", "\ud800"), PLAIN, "not Unicode"),
    ],
)
def test_what_the_template_cannot_write_is_refused(row, template, message):
    with pytest.raises(ValueError, match=message):
        shown(row, template)


def test_the_prompt_is_the_engines_where_that_rewrites_it():
    row = chat("a", "b")
    row["messages"].insert(0, {"role": "developer", "content": "s"})
    without_system = PLAIN.replace("in messages", "in messages if m.role != 'system'")
    assert shown(row)[0].startswith("<s>system:s<end>")
    assert shown(row, without_system)[0].startswith("<s>user:s<end>\n<s>user:a<end>")


def test_no_example_is_cut_in_silence():
    sizes = (1, 1), (1, 20), (20, 1)
    values = [{"prompt": "p" * before, "completion": "c" * after} for before, after in sizes]
    rows = [Row(f"line {n}", value) for n, value in enumerate(values, 1)]
    encoder = Encoder(tokenizer(None), {EOS})

    def lengths(limit, too_long):
        return [len(row[0].ids) for row in encode_rows(rows, encoder, limit, too_long)]

    assert lengths(23, "refuse") == [4, 23, 23]
    with pytest.raises(ValueError, match=r"line 2: it has 23 tokens.*--too-long.*1 more"):
        lengths(22, "refuse")
    with pytest.warns(UserWarning, match="2 of 3 rows .* line 2: 0 are cut, and 2 skipped"):
        assert lengths(10, "skip") == [4]
    with pytest.warns(UserWarning, match="1 are cut, and 1 skipped"):
        assert lengths(10, "cut") == [4, 10]
    with pytest.raises(ValueError, match="no row has an answer within 2 tokens"):
        lengths(2, "cut")


def test_no_held_out_row_is_trained_on():
    encoder = Encoder(tokenizer(None), {EOS})
    rows = [encoder({"text": str(number)}) for number in [*range(20), *[20] * 30]]
    trained, held = split(rows, Recipe())
    assert (len(trained), len(held)) == (48, 2)
    assert not any(example in trained for example in held)
    assert rows[-1][0] not in split(rows, Recipe(held_out=20))[1]
    assert split(rows, Recipe())[1] == held != split(rows, Recipe(seed=1))[1]
    with pytest.raises(ValueError, match="can spare only 20 rows"):
        split(rows, Recipe(held_out=21))
