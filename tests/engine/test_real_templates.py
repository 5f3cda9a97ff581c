"""The families' own chat templates, from a checkout of llama.cpp that LLAMA_CPP names."""

import json
import os
import re
from pathlib import Path

import pytest

from numbakern.engine.reuse import shared
from synthetic.chat import END, TAGS, byte_tokenizer, parrot_engine, tool, user

pytestmark = pytest.mark.long

FOLDER = Path(os.environ.get("LLAMA_CPP", "llama.cpp"), "models/templates")
THINKERS = """
    GLM-4.6 GLM-4.7-Flash LFM2.5-8B-A1B Qwen-Qwen3-0.6B Qwen3.5-4B google-gemma-4-31B-it
    openai-gpt-oss-120b
"""
CALLERS = """
    Mistral-Small-3.2-24B-Instruct-2506 mistralai-Mistral-Nemo-Instruct-2407 Qwen3-Coder
    mistralai-Ministral-3-14B-Reasoning-2512 Qwen-Qwen2.5-7B-Instruct ibm-granite-granite-4.0
    meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct deepseek-ai-DeepSeek-V3.1
    deepseek-ai-DeepSeek-R1-Distill-Qwen-32B
"""
WITHOUT_CALLS = "ibm-granite-granite-3.3-2B-Instruct LFM2-8B-A1B LFM2.5-Instruct"  # in history
WITHOUT_TOOLS = "google-gemma-2-2b-it microsoft-Phi-3.5-mini-instruct HuggingFaceTB-SmolLM3-3B"
ENDS = r"<\|(im_end|eot_id|end_of_text|call|observation)\|>|<\|tool_response>|<.end.of.sentence.>"
ARGUMENTS = {"city": "Saint\nDenis", "days": [1, True, {"a": "b"}], "is_hot": True}
TOOLS = [tool(city={"type": "string"}, days={"type": "array"}, is_hot={"type": "boolean"})]


def engine_for(name):
    if not (path := FOLDER / f"{name}.jinja").exists():
        pytest.skip(f"{path} is missing; set LLAMA_CPP to a checkout of llama.cpp")
    specials = re.findall(TAGS, source := path.read_text())
    specials += ["<|tool_call_start|>"] * name.startswith("LFM")
    return parrot_engine(byte_tokenizer(source, specials))


def call(id, arguments):
    return {"id": id, "function": {"name": "find", "arguments": json.dumps(arguments)}}


@pytest.mark.parametrize("name", (THINKERS + CALLERS).split())
def test_a_templates_own_call_is_read_back(name):
    engine, options = engine_for(name), {"tools": TOOLS}
    options["reasoning_effort"] = "high" if (thinks := name in THINKERS) else "none"
    said = {"role": "assistant", "tool_calls": [call("a", ARGUMENTS)]}
    said |= {"reasoning_content": "Hm"} if thinks else {}
    result = {"role": "tool", "tool_call_id": "a", "content": "Warm"}
    before, after = (engine.prompt_of([user(), *more], **options) for more in ([], [said, result]))
    engine.parrot.say(re.split(ENDS, after[shared([*before], [*after]) :])[0])
    if "R1" in name:  # whose prompt goes on with a tag that starts as the calls' does
        engine.parrot.say(re.findall("<.tool.calls.begin.*?calls.end.>", after, re.DOTALL)[-1])
    answer = engine.chat([user()], **options)
    assert [json.loads(each.arguments) for each in answer.tool_calls] == [ARGUMENTS]
    assert (answer, answer.reasoning) == ("", "Hm" * thinks)

    engine.parrot.script = None
    options |= {"tools": [tool(required=["on"], on={"const": 1})], "tool_choice": "required"}
    bias = dict.fromkeys(engine.tokenizer.encode(END), 50)
    options |= {"reasoning_effort": "none", "logit_bias": bias, "max_new_tokens": 300}
    answers = engine.chat([[user()]] * 8, **options)
    assert {each.arguments for answer in answers for each in answer.tool_calls} == {'{"on": 1}'}


@pytest.mark.parametrize("name", f"{THINKERS} {CALLERS} {WITHOUT_CALLS} {WITHOUT_TOOLS}".split())
def test_nothing_of_an_agents_conversation_is_lost(name):
    calls = [call(f"call_{n}_of_another_server", {"city": f"Word{n}"}) for n in (4, 5)]
    messages = [
        {"role": "system", "content": "Word0"},
        {"role": "developer", "content": "Word1"},
        user("Word2"),
        user("Word3"),
        {"role": "assistant", "content": "Word11", "tool_calls": calls},
        *(
            {"role": "tool", "tool_call_id": each["id"], "content": f"Word{6 + i}"}
            for i, each in enumerate(calls)
        ),
        {"role": "assistant", "content": "Word8"},
        {"role": "developer", "content": "Word9"},
        user("Word10"),
    ]
    tools = None if name in WITHOUT_TOOLS else [tool("Word12"), *TOOLS]
    text = engine_for(name).prompt_of(messages, tools=tools)
    assert {*map(int, re.findall(r"Word(\d+)", text))} == {*range(13 if tools else 12)}


@pytest.mark.parametrize("name", f"{THINKERS} {CALLERS} {WITHOUT_CALLS} {WITHOUT_TOOLS}".split())
def test_a_conversation_may_open_with_a_greeting_and_stop_or_go_on_at_a_result(name):
    engine, tools = engine_for(name), None if name in WITHOUT_TOOLS else TOOLS
    messages = [
        {"role": "system", "content": "Word0"},
        {"role": "assistant", "content": "Word1"},
        user("Word2"),
        {"role": "assistant", "tool_calls": [call("a", ARGUMENTS)]},
        {"role": "tool", "tool_call_id": "a", "content": "Word3"},
    ]
    for more in ([], [user("Word4")]):
        text = engine.prompt_of(messages + more, tools=tools)
        assert {*map(int, re.findall(r"Word(\d+)", text))} == {*range(4 + len(more))}


@pytest.mark.parametrize("name", ["ByteDance-Seed-OSS", "MiniMax-M2", "unsloth-Apriel-1.5"])
def test_markup_that_only_resembles_a_known_one_is_refused(name):
    with pytest.raises(ValueError, match="no way to call them"):
        engine_for(name).chat([user()], tools=TOOLS)


@pytest.mark.parametrize("name", f"{THINKERS} {CALLERS} {WITHOUT_CALLS}".split())
def test_a_mark_lies_just_before_where_the_next_turn_parts(name):
    engine, thought = engine_for(name), {"role": "assistant", "reasoning_content": "Hm " * 50}
    result = {"role": "tool", "tool_call_id": "a", "content": "Warm " * 50}
    messages = [user("Why? " * 50), thought | {"tool_calls": [call("a", ARGUMENTS)]}, result]
    first = engine.prompt(messages, tools=TOOLS)
    second = engine.prompt([*messages, thought | {"content": "So"}, user()], tools=TOOLS)
    common = shared(first.tokens, second.tokens)
    assert any(common - 16 <= mark <= common for mark in first.marks)
