"""Each family's calls are read, written and enforced."""

import json
from typing import Literal

import pydantic
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numbakern.engine.calls import read_calls, write_calls
from numbakern.engine.markup import CALLS, HERMES, THOUGHTS, Form
from synthetic.chat import END, marked_engine, parrot_engine, row, tool, user

ARGUMENTS = {"city": "7", "days": [1, True]}
TOOLS = [tool(city={"type": "string"}, days={"type": "array"}), tool("find_all")]
JSON = json.dumps(ARGUMENTS)
THINK = row(THOUGHTS, "</think>")


def deepseek(text):
    return text.replace("<", "<\uff5ctool_").replace(">", "\uff5c>").replace("_", "\u2581")


V3 = deepseek("<calls_begin>")
SAID = [
    ("<tool_call>", f'<tool_call>\n{{"name": "find", "arguments": {JSON}}}\n</tool_call>'),
    ("<tool_call>", f'<tool_call>{{"arguments":{json.dumps(JSON)},"name":"find"}}'),
    ("ipython", f'{{"type": "function", "name": "find", "parameters": {JSON}}}'),
    ("[TOOL_CALLS]", f'[TOOL_CALLS] [{{"name": "find", "arguments": {JSON}, "id": "a"}}]'),
    ("[ARGS]", f"[TOOL_CALLS]find[ARGS]{JSON}"),
    ("[ARGS]", f"[TOOL_CALLS]find[CALL_ID]abcdefghi[ARGS]{JSON}"),
    ("<|tool_call|>", f'<|tool_call|>[{{"arguments": {JSON}, "name": "find"}}]'),
    ("<|tool_call|>", f'<tool_call>[{{"arguments": {JSON}, "name": "find"}}]'),
    ("<|/tool|>", f'<|tool_call|>[{{"name": "find", "arguments": {JSON}}}]<|/tool_call|>'),
    (
        "<parameter=",
        "<tool_call>\n<function=find>\n<parameter=city>\n7\n</parameter>\n"
        "<parameter=days>\n[1, true]\n</parameter>\n</function>\n</tool_call>",
    ),
    (
        "<parameter=",
        "<function=find><parameter=city>7</parameter><parameter=days>[1, True]</parameter>"
        "</function>",
    ),
    (
        "<arg_key>",
        "<tool_call>find\n<arg_key>city</arg_key>\n<arg_value>7</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>[1, true]</arg_value>\n</tool_call>",
    ),
    ("<|tool_call>", '<|tool_call>call:find{city:<|"|>7<|"|>,days:[1,true]}<tool_call|>'),
    ("<|tool_call_start|>", "<|tool_call_start|>[find(city='7', days=[1, True])]<|tool_call_end|>"),
    (V3, deepseek(f"<calls_begin><call_begin>find<sep>{JSON}<call_end><calls_end>")),
    (
        "```json' + ",
        deepseek(f"<calls_begin><call_begin>function<sep>find\n```json\n{JSON}\n```<call_end>"),
    ),
    (
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:12"
        f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|><|tool_calls_section_end|>",
    ),
    ("<|channel|>", f" to=functions.find<|channel|>commentary json<|message|>{JSON}"),
    (
        "<|channel|>",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{JSON}",
    ),
]
each_format = pytest.mark.parametrize("calls", CALLS, ids=range(len(CALLS)))


def engine_for(calls, **options):
    is_harmony = calls.sign == "<|channel|>"
    return marked_engine(calls, row(THOUGHTS, calls.sign) if is_harmony else THINK, **options)


def called(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]


@pytest.mark.parametrize("has_specials", [True, False])
@pytest.mark.parametrize(("sign", "said"), SAID, ids=range(len(SAID)))
def test_calls_as_models_write_them(sign, said, has_specials):
    engine = engine_for(row(CALLS, sign), has_specials=has_specials)
    engine.parrot.say(said)
    answer = engine.chat([user()], tools=TOOLS)
    assert (called(answer), answer, answer.finish_reason) == (
        [("find", ARGUMENTS)],
        "",
        "tool_calls",
    )


TEXTS = st.lists(st.sampled_from([*"a \n\"'\\{}(),:=<字", "1", "null", "</parameter>x"])).map(
    "".join
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)


@given(
    st.sampled_from(CALLS), st.lists(st.dictionaries(st.sampled_from("abc"), VALUES), max_size=3)
)
def test_what_is_written_is_read_back(calls, arguments):
    written = [(f"f{i}", each) for i, each in enumerate(arguments)]
    tools = {
        name: {"properties": {k: {"type": "string"} for k, v in own.items() if isinstance(v, str)}}
        for name, own in written
    }
    found, end = read_calls(text := write_calls(calls, written), Form(calls=calls, tools=tools))
    assert [(call.name, json.loads(call.arguments)) for call in found] == written
    assert end == len(text) * bool(written)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, '"1"', '"1"'),
        ({"type": "integer"}, "1", 1),
        ({"type": "integer"}, "many", "many"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "1", "1"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "1", "1"),
        ({}, "NaN", "NaN"),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(schema, text, value):
    calls = row(CALLS, "<parameter=")
    tools = {"f": {"properties": {"a": schema}, "$defs": {"Code": {"type": "string"}}}}
    (call,), _ = read_calls(
        write_calls(calls, [("f", {"a": text})]), Form(calls=calls, tools=tools)
    )
    assert json.loads(call.arguments) == {"a": value}


@each_format
def test_text_and_several_calls(calls):
    engine, both = engine_for(calls), [("find", ARGUMENTS), ("find_all", {})]
    both, text = (both[:1], "") if calls.between is None else (both, "Let me see.")
    engine.parrot.say(text + "\n\n" * bool(text) + write_calls(calls, both))
    answer = engine.chat([user()], tools=TOOLS)
    assert (answer, called(answer)) == (text, both)
    assert len({call.id for call in answer.tool_calls}) == len(both)
    first = engine.chat([user()], tools=TOOLS, parallel_tool_calls=False)
    assert (first, called(first), first.finish_reason) == (text, both[:1], "tool_calls")
    assert len(both) == 1 or len(first.tokens) < len(answer.tokens) - len("find_all")


@each_format
def test_a_call_is_streamed_once_it_is_whole(calls):
    engine, first = engine_for(calls), ("find", ARGUMENTS)
    engine.parrot.say(write_calls(calls, [first] * (1 if calls.between is None else 3)))
    stream = engine.chat([user()], tools=TOOLS, stream=True)
    call = next(stream.parts()).call
    assert (call.name, json.loads(call.arguments)) == first
    assert len(stream.times) - 1 <= len(engine.tokenizer.encode(write_calls(calls, [first])))
    assert stream.result().tool_calls[0] == call


@each_format
def test_a_call_that_is_cut_short_is_text(calls):
    engine, said = engine_for(calls), write_calls(calls, [("find", {"city": "Paris"})])
    engine.parrot.say(said)
    start = said[: said.index("Paris") + 3]
    answer = engine.chat([user()], tools=TOOLS, max_new_tokens=len(engine.tokenizer.encode(start)))
    assert answer == start.replace("<|constrain|>", "")
    assert (answer.tool_calls, answer.finish_reason) == ([], "length")


def test_what_only_looks_like_a_call_is_text():
    engine, call = marked_engine(HERMES), write_calls(HERMES, [("find", {})])
    engine.parrot.say(f"I write <tool_call> first.\n{call}\nDone.")
    answer = engine.chat([user()], tools=TOOLS)
    assert (answer, called(answer)) == ("I write <tool_call> first.Done.", [("find", {})])
    engine.parrot.say(text := call.replace("</tool_call>", "would be one."))
    answer = engine.chat([user()], tools=TOOLS)
    assert (answer, answer.tool_calls) == (text, [])
    engine.parrot.say(call)
    assert engine.chat([user()]) == engine.chat([user()], tools=TOOLS, tool_choice="none") == call
    engine = marked_engine(row(CALLS, "ipython"))
    engine.parrot.say(text := '{"name": "Ada"}')
    assert engine.chat([user()], tools=TOOLS) == text


class Place(pydantic.BaseModel, extra="forbid", strict=True):
    floor: int = pydantic.Field(ge=-3, le=40)


class Trip(pydantic.BaseModel, extra="forbid", strict=True):
    note: str | None = pydantic.Field(None, max_length=3)
    city: str = pydantic.Field(min_length=2, max_length=5)
    code: str = pydantic.Field(pattern="^[0-9]{2}$")
    by: Literal["air", "1"] = "air"
    places: list[Place] = pydantic.Field(max_length=2)


TRIP = {"type": "function", "function": {"name": "go", "parameters": Trip.model_json_schema()}}
AS_TRIP = {"type": "json_schema", "json_schema": {"schema": Trip.model_json_schema()}}


def babbled(engine, **options):
    """Answers of a model that has learned nothing, but that ends where it may."""
    bias = dict(zip(engine.tokenizer.encode(f"] \t\n{END}"), (3, -1, -2, -2, 50), strict=True))
    options |= {"temperature": 1, "top_k": 0, "logit_bias": bias}
    answers = engine.chat([[user()]] * 2, max_new_tokens=600, **options)
    ended = [answer for answer in answers if answer.finish_reason != "length"]
    assert ended
    return ended


@pytest.mark.parametrize("has_specials", [True, False])
@each_format
def test_a_required_call_always_validates(calls, has_specials):
    is_off = "<think></think>" * (calls is not CALLS[0])  # or it would think for ever
    engine = engine_for(calls, has_specials=has_specials, opens=is_off)
    for answer in babbled(engine, tools=[TRIP], tool_choice="required"):
        assert (answer, answer.finish_reason) == ("", "tool_calls")
        assert all(Trip.model_validate_json(call.arguments) for call in answer.tool_calls)


@each_format
def test_the_grammar_allows_what_a_model_would_write(calls):
    engine, tools = engine_for(calls), [tool(strict=True, city={"type": "string"}), TOOLS[1]]
    thought = engine.prompt([user()]).form.thought
    thinking = f"{thought.opening}Is it <tool_call>?{thought.closing}"
    both = [("find_all", {}), ("find", {"city": "a\n<b>"})][calls.between is None :]
    for choice in ("auto", "required"):
        engine.parrot.say(thinking + write_calls(calls, both))
        assert called(engine.chat([user()], tools=tools, tool_choice=choice)) == both
    engine.parrot.say(f"{thinking}{thought.answer}No <b> {{need}}.")
    assert engine.chat([user()], tools=tools) == "No <b> {need}."


@each_format
def test_a_strict_tool_is_enforced_once_it_is_called(calls):
    engine = engine_for(calls)
    engine.parrot.say(write_calls(calls, [("find", {"on": "maybe"})]))
    tools = [tool(strict=True, required=["on"], on={"const": 1})]
    assert called(engine.chat([user()], tools=tools, parallel_tool_calls=False)) == [
        ("find", {"on": 1})
    ]


def test_only_the_allowed_tools_are_called():
    allowed = {"mode": "required", "tools": [{"function": {"name": "find_all"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    for answer in babbled(marked_engine(HERMES), tools=TOOLS, tool_choice=choice):
        assert {call.name for call in answer.tool_calls} == {"find_all"}


def test_a_named_tool_is_called_once():
    choice = {"type": "function", "function": {"name": "find_all"}}
    for answer in babbled(marked_engine(HERMES), tools=TOOLS, tool_choice=choice):
        assert called(answer) == [("find_all", {})]


@pytest.mark.parametrize("thought", THOUGHTS, ids=range(len(THOUGHTS)))
def test_json_always_validates_and_may_follow_a_thought(thought):
    engine = marked_engine(thought)
    assert all(map(Trip.model_validate_json, babbled(engine, response_format=AS_TRIP)))
    engine.parrot.say(f'{thought.opening}Hm{thought.closing}{thought.answer}{{"a": "</response>"}}')
    answer = engine.chat([user()], response_format={"type": "json_object"})
    assert (answer.reasoning, answer) == ("Hm", '{"a": "</response>"}')


def test_json_cannot_end_early_or_within_a_thought():
    engine = marked_engine(THINK, opens="<think>")
    engine.parrot.say('Hm</think>{"floor": 1')
    torch.manual_seed(0)
    format = {"type": "json_schema", "json_schema": {"schema": Place.model_json_schema()}}
    assert Place.model_validate_json(engine.chat([user()], response_format=format))
    engine.parrot.say("Hm")
    assert engine.chat([user()], response_format=format, max_new_tokens=9).finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": {"type": "xml"}}, "response_format must"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice is"),
        ({"tool_choice": "required"}, "tool_choice is"),
        ({"tools": [tool(), tool()]}, r"tools\[1\] is named"),
        ({"tools": [tool('a"b')]}, r"tools\[0\] is named"),
        ({"tools": [{"name": "find"}]}, r"tools\[0\] must be"),
        ({"tools": [tool(strict=True, a={"uniqueItems": True})]}, "tools cannot.*uniqueItems"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "response_format cannot be enforced",
        ),
    ],
)
def test_what_cannot_be_done_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        marked_engine(HERMES).chat([user()], **options)


@pytest.mark.parametrize("more", [{"minProperties": 1}, {"properties": {"a": {"$ref": "#"}}}])
def test_what_tags_cannot_enforce_is_refused(more):
    tools = [{"function": {"name": "find", "parameters": more}}]
    with pytest.raises(ValueError, match="the parameters of find have"):
        engine_for(row(CALLS, "<parameter=")).chat([user()], tools=tools, tool_choice="required")


def test_a_model_with_no_markup_refuses_tools():
    with pytest.raises(ValueError, match="no way to call them"):
        parrot_engine().chat([user()], tools=TOOLS)
