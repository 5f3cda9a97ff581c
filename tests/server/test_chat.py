"""/v1/chat/completions and /v1/completions, through the `openai` client."""

import json

import openai
import pydantic
import pytest

from numbakern.engine.calls import write_calls
from numbakern.engine.markup import CALLS, HERMES, THOUGHTS
from synthetic.chat import END, marked_engine, row, tool, user
from tests.server.support import MODEL, fetched, served

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions

CALLED = [("find", {"city": "Paris"}), ("find", {"city": "字"})]
TOOLS = [tool(city={"type": "string"})]


def only(completion):
    (choice,) = completion.choices
    return choice.message.content, choice.finish_reason


def test_an_answer_and_its_usage(chat, engine):
    chat()
    answer = chat()
    assert only(answer) == ("One two three", "stop")
    usage, length = answer.usage, len(engine.prompt([user()]).tokens)
    assert (usage.prompt_tokens, usage.completion_tokens) == (length, 4)
    assert (usage.total_tokens, usage.prompt_tokens_details.cached_tokens) == (
        length + 4,
        length - 1,
    )


def test_limits_and_stops(chat):
    assert only(chat(stop=["wo thr"])) == only(chat(stop="wo")) == ("One t", "stop")
    assert only(chat(max_tokens=2)) == only(chat(max_completion_tokens=2)) == ("One two", "length")


def test_an_answer_with_no_limit_is_not_cut(client, engine, say):
    say("x")
    bias = {engine.tokenizer.encode("y")[0]: 100}
    room = engine.context - len(engine.prompt([user("")]).tokens)
    messages = [user("a" * (room - 1100))]
    answer = client.chat.completions.create(model=MODEL, messages=messages, logit_bias=bias)
    assert (only(answer), answer.usage.total_tokens) == (("y" * 1100, "length"), engine.context)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model=MODEL, messages=[user("a" * room)])
    assert refusal.value.code == "context_length_exceeded"


def test_reasoning_and_calls_and_their_results(chat, say, read):
    say("<think>\nHm\n</think>\n\n" + write_calls(HERMES, CALLED))
    (choice,) = (answer := chat(tools=TOOLS)).choices
    calls = choice.message.tool_calls
    assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == CALLED
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Hm", "tool_calls")
    assert not choice.message.content
    assert answer.usage.completion_tokens_details.reasoning_tokens == 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Warm"} for call in calls]
    chat(messages=[user(), choice.message.model_dump(), *results], tools=TOOLS)
    assert write_calls(HERMES, CALLED) in read[-1] and read[-1].count("Warm") == 2


@pytest.mark.parametrize(
    ("rows", "opens", "said", "expected"),
    [
        (
            [row(THOUGHTS, "<|channel|>")],
            "",
            "<|channel|>analysis<|message|>Any will do.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>A heron.",
            ("A heron.", "Any will do.", None),
        ),
        (
            [row(THOUGHTS, "</think>")],
            "<think>\n",
            "Hm\n</think>\n\nA heron.",
            ("A heron.", "Hm", None),
        ),
        (
            [row(CALLS, "<parameter=")],
            "",
            "<tool_call>\n<function=find>\n<parameter=city>\nParis\n</parameter>\n</function>\n"
            "</tool_call>",
            (None, None, '{"city": "Paris"}'),
        ),
    ],
    ids=["gpt-oss", "R1-Distill", "Qwen3-Coder"],
)
def test_a_familys_markup_stays_out_of_the_answer(rows, opens, said, expected):
    (engine := marked_engine(*rows, opens=opens)).parrot.say(said)
    with served(engine) as client:
        options = {"model": MODEL, "messages": [user()], "tools": TOOLS * bool(expected[2])}
        message = client.chat.completions.create(**options).choices[0].message
        deltas = [
            c.choices[0].delta for c in client.chat.completions.create(**options, stream=True)
        ]
    arguments = message.tool_calls and message.tool_calls[0].function.arguments
    assert (message.content, getattr(message, "reasoning_content", None), arguments) == expected
    assert "".join(delta.content or "" for delta in deltas) == (expected[0] or "")


def test_structured_output(client, say):
    class Bird(pydantic.BaseModel):
        can_fly: bool

    say('{"can_fly": maybe')
    options = {"model": MODEL, "messages": [user()], "max_tokens": 200}
    bird = client.chat.completions.parse(**options, response_format=Bird).choices[0].message.parsed
    assert isinstance(bird, Bird)


def test_each_of_n_answers_is_drawn_by_itself_and_a_seed_repeats_them(chat, engine):
    engine.parrot.say("")
    options = {"n": 3, "temperature": 20, "max_tokens": 5, "logit_bias": {256: -100}}
    first, again, other = (
        [c.message.content for c in chat(seed=s, **options).choices] for s in (1, 1, 9)
    )
    assert first == again and len({*first, *other}) == 6
    usage = chat(**options).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (chat().usage.prompt_tokens, 15)


def test_penalties_are_honoured(chat, engine, say):
    say("")
    first, second = engine.tokenizer.encode("ab")
    options = {"logit_bias": {first: 100, second: 98.5}, "max_tokens": 4}
    assert only(chat(presence_penalty=2, **options))[0] == "abaa"
    assert only(chat(frequency_penalty=1, **options))[0] == "aaba"


def test_logprobs_are_those_of_the_contents_tokens(chat, say):
    say("<think>Hm</think>One字")
    listed = chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(byte for each in listed for byte in each.bytes).decode() == "One字"
    assert [len(each.top_logprobs) for each in listed] == [2] * 4
    assert (listed[0].token, listed[0].top_logprobs[0].token) == ("One", "One")
    assert listed[0].top_logprobs[1].logprob == pytest.approx(listed[0].logprob - 20)


def test_all_of_a_request_reaches_the_prompt_as_text(chat, engine, read):
    parts = [{"type": "text", "text": text} for text in ("A", END)]
    answer = chat(messages=[{"role": "developer", "content": "Be brief"}, user(parts)])
    assert f"system\nBe brief{END}\n<|im_start|>user\nA\n{END}{END}" in read[0]
    assert answer.usage.prompt_tokens == len(engine.tokenizer.encode(read[0])) + len(END) - 1
    assert (
        only(chat(reasoning_effort="low", user="me", extra_body={"functions": None}))[1] == "stop"
    )


def test_completions(client, engine, say):
    def complete(**options):
        return client.completions.create(model=MODEL, **options)

    answer = complete(prompt=["Hi", engine.tokenizer.encode("Ho")], n=2, echo=True, stop="wo")
    assert [choice.text for choice in answer.choices] == ["HiOne t"] * 2 + ["HoOne t"] * 2
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (4, 8)
    assert "".join(c.choices[0].text for c in complete(prompt="Hi", stream=True)) == "One two three"
    logprobs = complete(prompt="Hi", logprobs=0).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["One", " two", " three"], [2, 5, 9])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat/completions", {"messages": [user()]}),
        ("completions", {"prompt": "Hi"}),
        ("responses", {"input": "Hi"}),
    ],
)
def test_every_stream_closes_with_done(client, say, path, body):
    response = fetched(client, f"/v1/{path}", body | {"stream": True})
    assert response.getheader("content-type").startswith("text/event-stream")
    assert response.text.endswith("}\n\ndata: [DONE]\n\n")
    assert path == "responses" or "usage" not in response.text


CUT_CALL = {"function": {"name": "f", "arguments": "{"}}


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": []},
        {"messages": "Hi"},
        {"messages": [{"content": "Hi"}]},
        {"messages": [user([{"type": "image_url"}])]},
        {"messages": [{"role": "user", "contents": "Hi"}]},
        {"messages": [{"role": "assistant", "tool_calls": [CUT_CALL]}]},
        {"tools": [{"type": "web_search"}]},
        {"tool_choice": "required"},
        {"response_format": {"type": "json_schema"}},
        {"logit_bias": {"7": 1, "9999": 1}},
        {"logit_bias": {"7": 1e308}},
        {"max_tokens": 0},
        {"temperature": -1},
        {"top_p": "high"},
        {"top_logprobs": 2},
        {"seed": 2**70},
        {"stop": [""]},
        {"n": 0},
        {"reasoning_effort": "some"},
        {"modalities": ["audio"]},
        {"generation_config": "{}"},
        {"chat_template_kwargs": {"tokenize": False}},
    ],
)
def test_a_bad_field_is_named(chat, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(extra_body=fields)
    assert refusal.value.type == "invalid_request_error"
    assert next(iter(fields)) in refusal.value.body["message"]
    assert refusal.value.param.startswith(next(iter(fields)))


def test_several_answers_are_drawn_unless_the_temperature_is_zero(chat, engine):
    engine.parrot.script = [0, 1]
    options = {"n": 8, "max_tokens": 1, "seed": 0, "logit_bias": {"0": -20}}
    assert len({each.message.content for each in chat(**options).choices}) > 1
    assert len({each.message.content for each in chat(temperature=0, **options).choices}) == 1


def test_malformed_bodies_get_400(client, say):
    bodies = [b"", b"{", b"[]", b"{}", b"\xff", b"[" * 100_000, rb'{"\ud800": 1}']
    fields = (rb'""', rb'"\ud800"', b"[]", b"[1.5]", b"[-1]", b'"a", "top_p": NaN')
    for body in bodies + [b'{"prompt": %s}' % field for field in fields]:
        response = fetched(client, "/v1/completions", body)
        assert (response.status, [*json.loads(response.text)]) == (400, ["error"]), body[:20]


def test_it_has_one_model(client, chat):
    assert [each.id for each in client.models.list()] == [client.models.retrieve(MODEL).id]
    with pytest.raises(openai.NotFoundError, match=MODEL):
        chat(model="other")
    assert fetched(client, "/docs").status == 404
