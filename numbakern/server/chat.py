"""/v1/chat/completions."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from ..engine import Answer, Engine
from ..engine.choosing import Logprob
from ..engine.markup import ANSWER
from ..engine.reading import Part
from ..engine.request import Request
from .choices import Choices, ChoicesBody
from .exchange import Json
from .fields import Count, Fields, Function, Top, only, or_text


class Text(Fields):
    type: Annotated[str, only("text", otherwise="this server reads only text")]
    text: str
    cache_control: Any = None  # all is cached anyway


class Called(Fields):
    name: str
    arguments: Any = ""
    parsed_arguments: Any = None  # which OpenAI's client adds, as it does `index` and `parsed`


class Call(Fields):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Called
    index: int | None = None


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Text], or_text(lambda text: {"type": "text", "text": text})] = []
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] = []
    tool_call_id: str | None = None
    annotations: Annotated[Any, only([])] = Field(None, exclude=True)
    parsed: Any = Field(None, exclude=True)
    cache_control: Any = Field(None, exclude=True)


class Tool(Fields):
    type: Annotated[str, only("function", otherwise="this server's tools are functions")]
    function: Function
    cache_control: Any = None


class ChatBody(ChoicesBody):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    tools: list[Tool] = []
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    modalities: Annotated[Any, only(["text"])] = None
    verbosity: Annotated[Any, only("medium")] = None


class Chat(Choices):
    prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: ChatBody, engine: Engine, model: str) -> None:
        super().__init__(body, engine, model)
        self._body, self._calls = body, [0] * body.n
        self._logprobs: list[list[Json]] = [[] for _ in range(body.n)]

    def requests(self) -> list[Request]:
        body = self._body
        if body.top_logprobs and not body.logprobs:
            raise ValueError("top_logprobs needs logprobs; set that to true")
        prompt = self.engine.prompt(
            [message.model_dump(exclude_unset=True) for message in body.messages],
            tools=[tool.model_dump() for tool in body.tools],
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            response_format=body.response_format,
            reasoning_effort=body.reasoning_effort,
            chat_template_kwargs=body.chat_template_kwargs,
        )
        most = min(filter(None, (body.max_completion_tokens, body.max_tokens)), default=None)
        logprobs = body.top_logprobs if body.logprobs else None
        return body.requests(self.engine, prompt, most, logprobs, body.n)

    def opening(self) -> Iterable[Json]:
        delta = {"role": "assistant", "content": ""}
        return (self.chunk(index, delta=delta) for index in range(self.places))

    def _wrapped(self, logprobs: list[Json]) -> Json | None:
        return {"content": logprobs, "refusal": None} if self._body.logprobs else None

    def part(self, index: int, part: Part, logprobs: list[Logprob]) -> Iterable[Json]:
        if part.call:
            call = {"index": self._calls[index]} | part.call.record
            self._calls[index] += 1
            yield self.chunk(index, delta={"tool_calls": [call]})
        elif part.channel == ANSWER:
            self._logprobs[index] += (listed := self.listed(logprobs))
            yield self.chunk(index, delta={"content": part.text}, logprobs=self._wrapped(listed))
        else:
            yield self.chunk(index, delta={"reasoning_content": part.text})

    def end(self, index: int, answer: Answer) -> Iterable[Json]:
        yield self.chunk(index, delta={}, finish_reason=answer.finish_reason)

    def choice(self, index: int, answer: Answer) -> Json:
        content = None if answer.tool_calls and not answer else answer.text
        message = answer.message | {"content": content, "refusal": None}
        return {"message": message, "logprobs": self._wrapped(self._logprobs[index])}
