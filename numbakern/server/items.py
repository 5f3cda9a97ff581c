"""A request to /v1/responses, and the same as a chat's messages and options."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from .exchange import Json
from .fields import Body, Count, Fields, Function, Top, only, or_text

_TEXTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
_STATELESS = "this server stores nothing, so send the whole conversation as input"
LOGPROBS = "message.output_text.logprobs"


class Text(Fields):
    type: Annotated[str, only(*_TEXTS, otherwise="this server reads only text")]
    text: str
    annotations: Any = None
    logprobs: Any = None
    parsed: Any = None


Texts = Annotated[list[Text], or_text(lambda text: {"type": "input_text", "text": text})]


def _joined(texts: list[Text]) -> str:
    return "\n".join(each.text for each in texts)


class Item(Fields):
    id: str | None = None
    status: str | None = None


class Message(Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts
    phase: str | None = None


class Thought(Item):
    type: Literal["reasoning"]
    content: Texts = []
    summary: Texts = []
    encrypted_content: Annotated[Any, only("", otherwise="only its maker can read it")] = None


class Call(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class Result(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Texts


def _typed(item: Any) -> Any:
    return {"type": "message"} | item if isinstance(item, dict) else item


class Tool(Function):
    type: Literal["function"]


def _function(tool: Any) -> Any:
    if isinstance(tool, dict) and (kind := tool.get("type")) != "function":
        raise ValueError(f"{kind!r:.80} is not supported; give only tools of the type function")
    return tool


def _nested(choice: Any) -> Any:
    """A chat's `tool_choice` has its fields one level down."""
    match choice:
        case {"type": "allowed_tools", "tools": [*tools]}:
            return {"allowed_tools": choice | {"tools": [*map(_nested, tools)]}}
        case dict():
            return {"function": choice}
    return choice


class Reasoning(Fields):
    effort: str | None = None
    summary: str | None = None  # all of the reasoning is sent, in place of one


class TextOptions(Fields):
    format: Json = {"type": "text"}
    verbosity: Annotated[Any, only("medium")] = None


Input = Annotated[
    Message | Thought | Call | Result, Field(discriminator="type"), BeforeValidator(_typed)
]


class ResponseBody(Body):
    input: Annotated[
        list[Input], Field(min_length=1), or_text(lambda text: {"role": "user", "content": text})
    ]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[Annotated[Tool, BeforeValidator(_function)]] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: list[Annotated[str, only(LOGPROBS, "reasoning.encrypted_content")]] = []
    top_logprobs: Top = 0
    chat_template_kwargs: Json = {}
    truncation: Annotated[Any, only("disabled")] = "disabled"
    background: Annotated[Any, only(False, otherwise=_STATELESS)] = False
    previous_response_id: Annotated[Any, only(otherwise=_STATELESS)] = None
    conversation: Annotated[Any, only(otherwise=_STATELESS)] = None

    def messages(self) -> list[Json]:
        """A thought, a text and the calls that follow one another are one assistant's message."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})

        def answer(*later: str) -> Json:
            """The last message, if it can still take what comes before the `later` fields."""
            if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & later:
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in self.input:
            match item:
                case Thought():
                    own = answer("reasoning_content", "content", "tool_calls")
                    own["reasoning_content"] = _joined(item.content or item.summary)
                case Message(role="assistant"):
                    answer("content")["content"] = _joined(item.content)
                case Message():
                    messages.append({"role": item.role, "content": _joined(item.content)})
                case Call():
                    function = {"name": item.name, "arguments": item.arguments}
                    call = {"id": item.call_id, "function": function}
                    answer().setdefault("tool_calls", []).append(call)
                case Result():
                    result = {"tool_call_id": item.call_id, "content": _joined(item.output)}
                    messages.append({"role": "tool"} | result)
        return messages

    def chat_options(self) -> Json:
        format = self.text.format
        return {
            "tools": [{"function": tool.model_dump(exclude={"type"})} for tool in self.tools],
            "tool_choice": _nested(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": {"type": format.get("type"), "json_schema": format},
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
