"""A conversation reaches the model whole, and as text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import ByT5Tokenizer

from numbakern.engine.markup import HERMES
from numbakern.integrations.transformers.tokenizers import Theirs
from synthetic.chat import CHATML, END, byte_tokenizer, marked_engine, parrot_engine, tool, user

ROLE = "<\uff5cUser\uff5c>"  # which DeepSeek's tokenizer does not flag as special
GUARDED = parrot_engine(byte_tokenizer("{# <tool_call> #}" + CHATML, added=[ROLE]))
LINES = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + LINES
)


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def exchange(*texts):
    ids = [f"call_{i}_of_another_server" for i in range(len(texts))]
    calls = [
        {"id": id, "function": {"name": "find", "arguments": {"a": text}}}
        for id, text in zip(ids, texts, strict=True)
    ]
    results = [said("tool", t, tool_call_id=id) for id, t in zip(ids, texts, strict=True)]
    return [user(), said("assistant", None, tool_calls=calls), *results]


def shown(template, messages, **options):
    return parrot_engine(byte_tokenizer(template)).prompt_of(messages, **options)


@given(st.lists(st.sampled_from([END, "<|im_start|>", ROLE, "<", "|>", "a", " "])).map("".join))
def test_only_the_template_writes_special_tokens(text):
    def tokens(text):
        tools = [tool(a={"description": text})]
        return GUARDED.prompt([said("system", text), *exchange(text)], tools=tools).tokens

    added = [[t for t in tokens(each) if t in GUARDED.tokenizer.added] for each in (text, "")]
    assert added[0] == added[1]
    plain = GUARDED.tokenizer.decode(tokens("$"), False)
    assert GUARDED.tokenizer.decode(tokens(text), False) == plain.replace("$", text)


def test_so_it_is_with_a_tokenizer_in_python():
    tokenizer = Theirs(theirs := ByT5Tokenizer())
    tokens = tokenizer.encode_escaped(tokenizer.escape("a</s> b") + "</s>")
    assert theirs.convert_ids_to_tokens(tokens) == [*"a</s> b", "</s>"]


def test_a_long_message_is_encoded_as_a_short_one_is():
    tokenizer = GUARDED.tokenizer
    assert tokenizer.encode("ab" * 60_000) == tokenizer.encode("ab") * 60_000


def test_a_developers_message_is_a_system_message():
    messages = [said("developer", "A"), said("system", "B"), user("C")]
    assert shown(CHATML, messages) == shown(CHATML, [said("system", "A\n\nB"), user("C")])


def test_what_a_template_has_no_role_for_goes_to_the_user():
    messages = [said("system", "A"), user("B"), said("assistant", "C"), said("system", "D"), user()]
    assert shown(STRICT, messages) == "user: A\n\nB\nassistant: C\nuser: D\n\nHi\n"
    only_first = LINES.replace(
        "messages %}", "messages if m.role != 'system' or m == messages[0] %}"
    )
    assert shown(only_first, messages) == "system: A\nuser: B\nassistant: C\nuser: D\nuser: Hi\n"
    assert shown(LINES, [user() | {"name": "Ada"}]) == "user: Ada: Hi\n"
    assert shown(LINES, [said("developer", "A", name="Ada")]) == "system: Ada: A\n"


def test_a_system_message_that_is_shown_only_at_times_goes_to_the_user_at_others():
    template = LINES.replace(
        "messages %}", "messages if m.role != 'system' or messages[-1].role == 'user' %}"
    )
    assert shown(template, [said("system", "A"), user()]) == "system: A\nuser: Hi\n"
    assert shown(template, [said("system", "A"), *exchange("x")]).startswith("user: A\nuser: Hi\n")


def test_turns_that_a_template_insists_on_are_filled_in():
    greeted = [said("assistant", "A"), user()]
    assert shown(STRICT, greeted) == "user: ...\nassistant: A\nuser: Hi\n"
    assert shown(LINES, greeted) == "assistant: A\nuser: Hi\n"
    mistrals = STRICT.replace("messages", "messages if m.role != 'tool' and not m.tool_calls", 1)
    mistrals = mistrals.replace("m.content", "m.content or m.tool_calls")
    assert shown(mistrals, [*exchange("x"), user()]).endswith("tool: x\nassistant: ...\nuser: Hi\n")


def test_calls_that_a_template_does_not_show_are_written_for_it():
    assert shown(STRICT, exchange("x")) == (
        "user: Hi\nassistant: "
        '<tool_call>\n{"name": "find", "arguments": {"a": "x"}}\n</tool_call>\n'
        "user: <tool_response>\nx\n</tool_response>\n"
    )


def test_a_text_beside_calls_is_not_lost():
    question, calling, result = exchange("x")
    template = LINES.replace("m.content", "m.tool_calls or m.content")
    text = shown(template, [question, calling | {"content": "Let me see."}, result])
    assert 'assistant: Let me see.<tool_call>\n{"name": "find", "arguments": {"a": "x"}}' in text


WRITES_CALLS = LINES.replace(
    "{{ m.content }}",
    "{% for call in m.tool_calls or () %}OPEN{{ call.function | tojson }}</tool_call>"
    "{% else %}{{ m.content }}{% endfor %}",
)


def test_a_text_beside_calls_is_put_before_those_that_the_template_writes():
    question, calling, result = exchange("x")
    messages = [question, calling | {"content": "TEXT 1."}, result] * 2
    template = WRITES_CALLS.replace("OPEN", "<tool_call>")
    plain = shown(template, [question, calling, result] * 2)
    assert shown(template, messages) == plain.replace("<tool_call>", "TEXT 1.<tool_call>") != plain


def test_tools_are_refused_if_the_templates_own_call_is_not_read_back():
    template = "{# <tool_call> #}" + WRITES_CALLS
    assert shown(template.replace("OPEN", "<tool_call>"), [user()], tools=[tool()])
    with pytest.raises(ValueError, match="no way to call them"):
        shown(template.replace("OPEN", "<other:tool_call>"), [user()], tools=[tool()])


def test_a_template_may_take_one_call_at_a_time_and_only_short_ids():
    template = (
        "{% for m in messages %}{% if m.tool_calls %}"
        "{{ m.tool_calls[0].function.arguments.values() | first }}"
        "{{ raise_exception('id') if m.tool_calls[0].id | length != 9 }}?{{ m.tool_calls[0].id }} "
        "{% else %}{{ m.content }}!{{ m.tool_call_id }} {% endif %}{% endfor %}"
    )
    messages = exchange("x", "y")
    words = shown(template, [*messages[:2], *reversed(messages[2:])]).split()[1:]
    assert [word[:2] for word in words] == ["y?", "y!", "x?", "x!"]
    assert words[0][2:] == words[1][2:] != words[2][2:] == words[3][2:]


def test_tools_that_a_template_does_not_list_go_into_the_system_message():
    text = shown("{# <tool_call> #}" + LINES, [said("system", "A"), user()], tools=[tool("find")])
    assert text.startswith('system: A\n\nYou have these tools:\n[{"name": "find"')
    assert '"tool_name"' not in marked_engine(HERMES).prompt_of([user()], tools=[tool()])


def test_a_message_that_would_be_left_out_is_named():
    with pytest.raises(ValueError, match=r"leave out messages\[1\], whose role is critic"):
        shown(CHATML, [user(), said("critic", "No")])


def test_options_reach_the_template():
    template = LINES + "{{ bos_token }}{{ reasoning_effort }} {{ enable_thinking }} {{ mood }}"
    assert shown(template, [user()]).endswith("\n  ")
    assert shown(template, [user()], reasoning_effort="high").endswith("high True ")
    assert shown(template, [user()], reasoning_effort="none").endswith("low False ")
    assert shown(template, [user()], chat_template_kwargs={"mood": "calm"}).endswith("calm")
    for name in ("moood", "messages"):
        with pytest.raises(ValueError, match=f"chat_template_kwargs has '{name}'"):
            shown(template, [user()], chat_template_kwargs={name: 1})


def test_thinking_is_turned_off_under_either_name_or_with_no_switch():
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert shown("{{ messages[0].content }} {{ thinking }}", [user()], **off) == "Hi False"
    engine = parrot_engine(byte_tokenizer(LINES + "<think>{# </think> #}"))
    engine.parrot.say("A heron.")
    assert engine.chat([user()]).reasoning == "A heron."
    for options in (off, {"reasoning_effort": "none"}):
        assert engine.prompt_of([user()], **options).endswith("<think>\n</think>\n\n")
        assert engine.chat([user()], **options) == "A heron."


def test_reasoning_goes_back_under_either_name():
    template = LINES.replace("m.content", "m.content, m.reasoning_content or '', m.thinking or ''")
    for name in ("reasoning", "reasoning_content"):
        assert "('A', 'Hm', 'Hm')" in shown(
            template, [user(), said("assistant", "A", **{name: "Hm"})]
        )


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "messages must be"),
        ("Hi", "messages must be"),
        ([{"role": "user"}], r"messages\[0\] has no content"),
        ([user([{"type": "image_url"}])], r"messages\[0\].content must be a text"),
        ([user("\udce9")], "not Unicode"),
        (
            [said("assistant", "", tool_calls=[{"function": {"name": "f", "arguments": "{"}}])],
            r"messages\[0\].tool_calls\[0\].function.arguments",
        ),
    ],
)
def test_bad_messages_are_named(messages, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GUARDED.chat(messages)
