"""Fitting a conversation to a chat template, many of which drop or refuse what they do not know.

Small probes find out what a template shows. What it would not show is rewritten into what it does:

    the template has no                     the model reads
    system role, or none after the start    a user's message
    two messages of one role in a row       one message
    assistant's message at the start,       "..." as the turn that is missing
      or user's straight after a result
    `name` of a user or system message      "name: text"
    calls or results                        calls in its own markup, and results as the user's
    text beside calls                       the text, put in before the calls
    several calls in a message              each call with its result
    list of tools, though it has calls      the list in the system message
"""

import hashlib
import json
import secrets
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from ..models.tokenizer import Tokenizer
from .calls import ID_LENGTH, read_calls, write_calls
from .markup import CALLS, HERMES, THOUGHTS, Calls, Form, find
from .messages import Record

_PROBE = "Probe7"
_FILLER = "..."  # a turn that a template insists on; some refuse an empty one
_TOOL = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}


def _said(role: str, content: str = "Hello", **more: Any) -> Record:
    return {"role": role, "content": content, **more}


def _exchange(*ids: str) -> list[Record]:
    """A question, calls with those ids, and their results."""
    function = {"name": "find", "arguments": {"key": _PROBE}}
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    results = [_said("tool", "Result7", tool_call_id=id, name="find") for id in ids]
    return [_said("user"), _said("assistant", "", tool_calls=calls), *results]


def _joined(first: Record, second: Record) -> Record:
    content = "\n\n".join(filter(None, (first["content"], second["content"])))
    return first | second | {"content": content}


def _short_id(id: str) -> str:
    is_short = len(id) == ID_LENGTH and id.isalnum()
    return id if is_short else hashlib.sha256(id.encode(errors="replace")).hexdigest()[:ID_LENGTH]


def _one_call_each(messages: list[Record]) -> Iterator[Record]:
    """Each further call of a message gets one of its own, just before its result."""
    later: list[Record] = []
    for message in messages:
        if message["role"] != "tool":
            yield from (_said("assistant", "", tool_calls=[call]) for call in later)
            later = []
        if len(calls := message.get("tool_calls", ())) > 1:
            results = [m.get("tool_call_id") for m in messages if m["role"] == "tool"]
            order = {id: place for place, id in enumerate(results)}
            first, *later = sorted(calls, key=lambda call: order.get(call["id"], len(order)))
            message = message | {"tool_calls": [first]}
        yield message
        if message["role"] == "tool" and later:
            yield _said("assistant", "", tool_calls=[later.pop(0)])


class Template:
    """A model's, for conversations with tools or without."""

    def __init__(self, tokenizer: Tokenizer, has_tools: bool) -> None:
        self._tokenizer, self.source = tokenizer, tokenizer.template(has_tools)
        self._tools = [{"type": "function", "function": _TOOL | {"name": "find"}}] * has_tools
        vocabulary = " ".join(token.content for token in tokenizer.added.values())
        self.thought = find(THOUGHTS, self.source, vocabulary)
        user, answer, probe = _said("user"), _said("assistant"), _said("system", _PROBE)
        later = _said("system", f"{_PROBE} again")
        first, second = "a" * ID_LENGTH, "b" * ID_LENGTH
        self._has_system = self._shown([probe, user])
        self._has_later_system = self._shown([probe, user, answer, later, user]) > 1
        self._has_repeats = self._shown([_said("user", _PROBE), user])
        self._has_names = self._shown([user | {"name": _PROBE}])
        self._has_calls = self._shown(_exchange(first)) or self._shown(_exchange(first)[:2])
        self._has_results = self._shown(_exchange(first), "Result7")
        self._has_parallel_calls = self._shown(_exchange(first, second)) > 1
        self._has_long_ids = self._shown(_exchange(first + second))
        question, calling, result = _exchange(first)
        remarked = [question, calling | {"content": "Remark7"}, result, answer, user]
        self._drops_remarks = self._has_calls and not self._shown(remarked, "Remark7")
        signs = (self.source, vocabulary) if self._lists_tools else (self.source,)
        self.calls = find((row for row in CALLS if self._may_write(row)), *signs)
        self._needs_opener = not self._shown([_said("assistant", _PROBE), user])
        self._needs_reply = not self._shown([*_exchange(first), _said("user", "Next7")], "Next7")

    def _probed(self, messages: list[Record], **variables: Any) -> str:
        try:
            return self._tokenizer.render(messages, **{"tools": self._tools or None} | variables)
        except ValueError:
            return ""

    def _shown(self, messages: list[Record], word: str = _PROBE, **variables: Any) -> int:
        """How often."""
        return self._probed(messages, **variables).count(word)

    @cached_property
    def _own_call(self) -> str:
        messages = _exchange("a" * ID_LENGTH)
        return self._probed(messages) + self._probed(messages[:2])

    def _may_write(self, calls: Calls) -> bool:
        """A sign may mislead, so a call that the template writes must be read back."""
        if (place := self._own_call.rfind(_PROBE)) < 0:
            return True
        start, form = (
            calls.start_before(self._own_call, place),
            Form(calls=calls, tools={"find": {}}),
        )
        found, _ = read_calls(self._own_call[start:], form)
        return any(_PROBE in call.arguments for call in found)

    def render(self, messages: list[Record], **variables: Any) -> str:
        """Of messages that `fit`. A call's name is tagged to find the place of a text before it."""
        if not (self._drops_remarks and self.calls):
            return self._tokenizer.render(messages, **variables)
        remarks, messages = dict[str, str](), [*messages]
        for i, message in enumerate(messages):
            if message["content"] and message.get("tool_calls"):
                (call, *others), tag = message["tool_calls"], f"x{secrets.token_hex(8)}"
                call = call | {
                    "function": call["function"] | {"name": tag + call["function"]["name"]}
                }
                messages[i] = message | {"content": "", "tool_calls": [call, *others]}
                remarks[tag] = self.calls.remark.replace("TEXT", message["content"])
        text = self._tokenizer.render(messages, **variables)
        for tag, remark in remarks.items():
            start = self.calls.start_before(text, text.index(tag))
            text = text[:start] + remark + text[start:].replace(tag, "")
        return text

    @cached_property
    def _lists_tools(self) -> bool:
        return bool(self._shown([_said("user")], tools=[{"type": "function", "function": _TOOL}]))

    def _introduction(self, tools: list[Record]) -> Record:
        """A system message for a template that has calls but no list of tools, as DeepSeek's."""
        assert self.calls
        listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        if self._shown([_said("system", tools=_PROBE), _said("user")]):  # Phi-4-mini's way
            return _said("system", "", tools=listed)
        example = write_calls(self.calls, [("tool_name", {"argument": "value"})])
        return _said("system", f"You have these tools:\n{listed}\n\nCall one like this:\n{example}")

    def _rewritten(self, message: Record) -> Record:
        role, content, calls = message["role"], message["content"], message.get("tool_calls", ())
        if self._has_calls and not self._has_long_ids:
            if calls:
                calls = [call | {"id": _short_id(call["id"])} for call in calls]
                message = message | {"tool_calls": calls}
            if "tool_call_id" in message:
                message = message | {"tool_call_id": _short_id(message["tool_call_id"])}
        if calls and (not self._has_calls or (content and self._drops_remarks and not self.calls)):
            given = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            return message | {"content": content + write_calls(self.calls or HERMES, given)}
        if role == "tool" and not self._has_results:
            return _said("user", f"<tool_response>\n{content}\n</tool_response>")
        if role in ("user", "system") and message.get("name") and not self._has_names:
            return message | {"content": f"{message['name']}: {content}"}
        return message

    def _fitted(
        self, messages: list[Record], tools: list[Record], has_system: bool
    ) -> list[Record]:
        if tools and not self._lists_tools:
            start = next((i for i, m in enumerate(messages) if m["role"] != "system"), 0)
            messages = [*messages[:start], self._introduction(tools), *messages[start:]]
        if self._has_calls and not self._has_parallel_calls:
            messages = [*_one_call_each(messages)]
        fitted: list[Record] = []
        for message in map(self._rewritten, messages):
            is_first = all(earlier["role"] == "system" for earlier in fitted)
            is_known = has_system and (is_first or self._has_later_system)
            if message["role"] == "system" and not is_known:
                message = message | {"role": "user"}
            if message["role"] == "assistant" and is_first and self._needs_opener:
                fitted.append(_said("user", _FILLER))
            is_after_result = fitted and fitted[-1]["role"] == "tool"
            if message["role"] == "user" and is_after_result and self._needs_reply:
                fitted.append(_said("assistant", _FILLER))
            is_repeat = fitted and fitted[-1]["role"] == message["role"] != "tool"
            is_joined = message["role"] == "system" or not self._has_repeats
            if is_repeat and is_joined and "tool_calls" not in fitted[-1]:
                message = _joined(fitted.pop(), message)
            fitted.append(message)
        return fitted

    def fit(
        self, messages: list[Record], tools: list[Record], variables: Mapping[str, Any]
    ) -> list[Record]:
        """The same conversation, in messages that the template takes. All have been escaped.

        Raises ValueError if the template would still leave out a message.
        """
        words = {
            i: f"{_PROBE}x{i}x"
            for i, message in enumerate(messages)
            if message["content"] and "tool_calls" not in message
        }
        probes = [m | {"content": words.get(i, m["content"])} for i, m in enumerate(messages)]
        # Mistral Nemo's shows a system message only if the last message is a user's.
        for has_system in (True, False) if self._has_system else (False,):
            fitted = self._fitted(probes, tools, has_system)
            text = self.render(fitted, tools=tools or None, **variables)
            shown = {word.partition("x")[0] for word in text.split(f"{_PROBE}x")[1:]}
            if not (lost := [i for i in words if str(i) not in shown]):
                return self._fitted(messages, tools, has_system)
        raise ValueError(
            f"the model's chat template would leave out messages[{lost[0]}], whose role is "
            f"{messages[lost[0]]['role']}; put its text into another message"
        )
