"""/v1/responses, through the `openai` client."""

import json

import openai
import pydantic
import pytest

from numbakern.engine.calls import write_calls
from numbakern.engine.markup import HERMES
from synthetic.chat import tool, user
from tests.server.support import MODEL, fetched

TOOLS = [{"type": "function", **tool(city={"type": "string"})["function"]}]
CALLS = write_calls(HERMES, [("find", {"city": "Paris"}), ("find", {})])


@pytest.fixture(params=["whole", "streamed"])
def respond(client, say, request):
    def streamed(**options):
        with client.responses.stream(model=MODEL, **options) as stream:
            events = [*stream]
        response = events[-1].response
        assert [event.sequence_number for event in events] == [*range(len(events))]
        done = [event.item.id for event in events if event.type == "response.output_item.done"]
        assert done == [item.id for item in response.output]
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert "".join(deltas) == response.output_text
        return response

    if request.param == "streamed":
        return streamed
    return lambda **options: client.responses.create(model=MODEL, **options)


def test_a_text_and_its_limit(respond):
    response = respond(input="Hi", include=["message.output_text.logprobs"])
    assert (response.output_text, response.status) == ("One two three", "completed")
    assert [each.token for each in response.output[0].content[0].logprobs] == [
        "One",
        " two",
        " three",
    ]
    cut = respond(input="Hi", max_output_tokens=2)
    assert (cut.output_text, cut.status, cut.usage.output_tokens) == ("One two", "incomplete", 2)
    assert cut.incomplete_details.reason == "max_output_tokens"
    assert cut.usage.input_tokens_details.cached_tokens == cut.usage.input_tokens - 1


def test_an_agents_turn_gives_the_prompt_that_a_chat_would(respond, engine, say, read):
    say(f"<think>Hm</think>Wait.\n{CALLS}")
    options = {"tools": TOOLS, "instructions": "Be brief", "store": False}
    thought, text, *calls = output = respond(input=[user()], **options).output
    assert (thought.content[0].text, text.content[0].text) == ("Hm", "Wait.")
    assert [json.loads(call.arguments) for call in calls] == [{"city": "Paris"}, {}]
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Warm"} for c in calls
    ]
    respond(input=[user(), *(item.model_dump() for item in output), *results], **options)
    messages = [
        {"role": "system", "content": "Be brief"},
        user(),
        {"role": "assistant", "content": f"Wait.{CALLS}"},
        *[{"role": "tool", "content": "Warm"}] * 2,
    ]
    assert read[-1] == engine.prompt_of(messages, tools=[tool(city={"type": "string"})])


def test_a_schema_and_a_named_tool_are_enforced(client, respond, say):
    class Bird(pydantic.BaseModel):
        can_fly: bool

    say('{"can_fly": maybe')
    parsed = client.responses.parse(model=MODEL, input="Hi", text_format=Bird).output_parsed
    assert isinstance(parsed, Bird)
    say(CALLS)
    (call,) = respond(
        input="Hi", tools=TOOLS, tool_choice={"type": "function", "name": "find"}
    ).output
    assert call.name == "find"


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "resp_1"},
        {"background": True},
        {"tools": [{"type": "web_search"}]},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
        {"input": [user([{"type": "input_image"}])]},
    ],
)
def test_what_it_cannot_do_is_named(client, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(model=MODEL, input="Hi", extra_body=fields)
    assert refusal.value.param.startswith(next(iter(fields)))


def test_a_tool_that_is_not_allowed_is_not_called(client, say):
    say('<tool_call>\n{"name": "find", "arguments": {}}\n</tool_call>')
    rest = {"type": "function", "name": "rest"}
    response = client.responses.create(
        model=MODEL,
        input="Hi",
        tools=[*TOOLS, TOOLS[0] | rest | {"parameters": tool()["function"]["parameters"]}],
        tool_choice={"type": "allowed_tools", "mode": "required", "tools": [rest]},
        parallel_tool_calls=False,
    )
    assert [item.name for item in response.output] == ["rest"]


def test_a_number_that_the_response_could_not_repeat_is_refused(client):
    response = fetched(client, "/v1/responses", '{"input": "Hi", "metadata": {"a": NaN}}')
    assert (response.status, "NaN" in response.text) == (400, True)
