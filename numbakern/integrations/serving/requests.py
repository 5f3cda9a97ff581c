"""What a request may hold. transformers' server checks little, and ignores what it cannot do."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError, model_validator

Count = Annotated[int, Field(ge=1)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Bias = Annotated[float, Field(ge=-100, le=100)]
# Fields that the server would ignore, with the value at which that does no harm.
_UNSUPPORTED = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "logprobs": False,
    "top_logprobs": 0,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "store": False,
}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _Open(BaseModel):
    model_config = ConfigDict(strict=True)


class _Text(_Open):
    type: Literal["text"]
    text: str


class _Function(_Open):
    name: str
    arguments: Json[dict[str, Any]] | dict[str, Any]


class _ToolCall(_Open):
    function: _Function


class _Message(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    tool_calls: list[_ToolCall] | None = None

    @model_validator(mode="after")
    def _has_content(self) -> "_Message":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


class _TemplateOptions(_Strict):
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None


class Request(_Strict):
    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Annotated[float, Field(gt=-1, le=2)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: dict[str, bool] | None = None
    user: str | None = None


class Completion(Request):
    prompt: str


class Chat(Request):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Bias] | None = None
    tools: list[dict[str, Any]] | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: _TemplateOptions | None = None


def checked(kind: type[Request], body: dict[str, Any]) -> dict[str, Any]:
    """The body without the fields that ask for nothing, or a ValueError that names a bad one."""
    body = {name: value for name, value in body.items() if value not in (None, [], {})}
    try:
        json.dumps(body, ensure_ascii=False).encode()
    except UnicodeError:
        raise ValueError("the request has half of a surrogate pair; send valid Unicode") from None
    for name, harmless in _UNSUPPORTED.items():
        if body.pop(name, harmless) != harmless:
            raise ValueError(f"{name} is not supported; leave it out")
    try:
        request = kind.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if isinstance(request, Chat) and request.logit_bias:
        body["logit_bias"] = request.logit_bias  # as floats, since transformers takes no others
    return body
