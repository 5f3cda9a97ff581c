"""/v1/responses, with no stored state."""

from collections.abc import Iterable
from copy import deepcopy
from itertools import count
from typing import Any, NamedTuple

from ..engine import Answer, Engine, ToolCall
from ..engine.choosing import Logprob
from ..engine.markup import ANSWER, REASONING
from ..engine.reading import Part
from ..engine.request import Request
from .errors import Refusal, encoded
from .exchange import Exchange, Json, new_id
from .items import LOGPROBS, ResponseBody

_ECHOED = """
    instructions max_output_tokens metadata parallel_tool_calls reasoning temperature text
    tool_choice tools top_p truncation
"""


class _Kind(NamedTuple):
    """The item that holds a channel's text."""

    prefix: str
    item: Json
    part: Json


_KINDS = {
    ANSWER: _Kind(
        "msg_",
        {"type": "message", "role": "assistant"},
        {"type": "output_text", "annotations": [], "logprobs": []},
    ),
    REASONING: _Kind("rs_", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}),
}


class Responding(Exchange):
    def __init__(self, body: ResponseBody, engine: Engine, model: str) -> None:
        super().__init__(body, engine, model, places=1)
        self._body, self._id, self._numbers = body, new_id("resp_"), count()
        self._output: list[Json] = []
        self._channel: str | None = None  # of the last item, while it is open

    def requests(self) -> list[Request]:
        body = self._body
        try:
            encoded(self._response("in_progress"))  # which repeats parts of the request
        except ValueError:
            raise ValueError("the request has NaN or Infinity; give finite numbers") from None
        prompt = self.engine.prompt(body.messages(), **body.chat_options())
        logprobs = body.top_logprobs if body.top_logprobs or LOGPROBS in body.include else None
        return body.requests(self.engine, prompt, body.max_output_tokens, logprobs)

    def _event(self, name: str, /, **fields: Any) -> Json:
        head = {"type": f"response.{name}", "sequence_number": next(self._numbers)}
        return head | deepcopy(fields)

    def _of_item(self, name: str) -> Json:
        index = len(self._output) - 1
        return self._event(f"output_item.{name}", output_index=index, item=self._output[index])

    def _within(self, name: str, /, **fields: Any) -> Json:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        return self._event(name, **place, **fields)

    def _response(self, status: str, **fields: Any) -> Json:
        head = {"id": self._id, "object": "response", "created_at": self.created, "status": status}
        usual = {"model": self.model, "store": False, "error": None, "incomplete_details": None}
        echoed = self._body.model_dump(include={*_ECHOED.split()})
        return head | usual | echoed | {"output": self._output, "usage": None} | fields

    def opening(self) -> Iterable[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def _open(self, channel: str) -> Iterable[Json]:
        kind, self._channel = _KINDS[channel], channel
        item = {"id": new_id(kind.prefix), **kind.item, "status": "in_progress", "content": []}
        self._output.append(item)
        yield self._of_item("added")
        item["content"] = [part := deepcopy(kind.part) | {"text": ""}]
        yield self._within("content_part.added", content_index=0, part=part)

    def _close(self, status: str = "completed") -> Iterable[Json]:
        if self._channel:
            self._channel, self._output[-1]["status"] = None, status
            (part,) = self._output[-1]["content"]
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._within(f"{part['type']}.done", content_index=0, **whole)
            yield self._within("content_part.done", content_index=0, part=part)
            yield self._of_item("done")

    def _call(self, call: ToolCall) -> Iterable[Json]:
        item = {"id": new_id("fc_"), "type": "function_call", "call_id": call.id, "name": call.name}
        self._output.append(item | {"arguments": "", "status": "in_progress"})
        yield self._of_item("added")
        self._output[-1] |= {"arguments": call.arguments, "status": "completed"}
        yield self._within("function_call_arguments.delta", delta=call.arguments)
        yield self._within("function_call_arguments.done", name=call.name, arguments=call.arguments)
        yield self._of_item("done")

    def part(self, index: int, part: Part, logprobs: list[Logprob]) -> Iterable[Json]:
        if part.channel != self._channel:
            yield from self._close()
            yield from self._call(part.call) if part.call else self._open(part.channel)
        if not part.call:
            (own,) = self._output[-1]["content"]
            more = {"logprobs": self.listed(logprobs)} if "logprobs" in own else {}
            for name, added in (more | {"text": part.text}).items():
                own[name] += added
            yield self._within(f"{own['type']}.delta", content_index=0, delta=part.text, **more)

    def end(self, index: int, answer: Answer) -> Iterable[Json]:
        return self._close("incomplete" if answer.finish_reason == "length" else "completed")

    def closing(self, answers: list[Answer]) -> Iterable[Json]:
        response = self.whole(answers)
        yield self._event(response["status"], response=response)

    def failure(self, refusal: Refusal) -> Json:
        error = {"code": "server_error", "message": str(refusal)}
        return self._event("failed", response=self._response("failed", error=error))

    def whole(self, answers: list[Answer]) -> Json:
        (answer,) = answers
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens},
            "output_tokens": len(answer.tokens),
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + len(answer.tokens),
        }
        if answer.finish_reason != "length":
            return self._response("completed", usage=usage)
        details = {"reason": "max_output_tokens"}
        return self._response("incomplete", usage=usage, incomplete_details=details)
