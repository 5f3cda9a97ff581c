"""Conversations and tools in OpenAI's form, checked and made uniform."""

import json
from collections.abc import Mapping
from typing import Any

import regex

from .markup import NAME

Record = dict[str, Any]


def _text(content: Any, where: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list | tuple) else [content]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise ValueError(f'{where} must be a text, or a list of {{"type": "text", "text": ...}}')
    return "\n".join(part["text"] for part in parts)


def _function(given: Any, where: str) -> Record:
    function = given.get("function") if isinstance(given, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise ValueError(f'{where} must be {{"type": "function", "function": {{"name": ...}}}}')
    return {key: value for key, value in function.items() if value is not None}


def _call(given: Any, where: str) -> Record:
    function = _function(given, where)
    if isinstance(arguments := function.get("arguments") or {}, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"{where}.function.arguments is no JSON object; give a whole one")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": given.get("id") or where, "type": "function", "function": function}


def _message(given: Mapping[str, Any], where: str, names: dict[str, str]) -> Record:
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("role") == "developer":
        message["role"] = "system"
    if "content" not in given and message["role"] != "assistant":
        raise ValueError(f"{where} has no content; give it a text")
    message["content"] = _text(message.get("content"), f"{where}.content")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
        names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
    if message["role"] == "tool" and message.get("tool_call_id") in names:
        message.setdefault("name", names[message["tool_call_id"]])
    if thought := message.pop("reasoning", None) or message.pop("reasoning_content", None):
        message["reasoning_content"] = thought
        message.setdefault("thinking", thought)  # gpt-oss's name for it
    return message


def read_messages(messages: Any) -> list[Record]:
    """A content is a text, arguments are a dict, and a developer's message is a system message."""
    is_list = isinstance(messages, list | tuple) and messages
    if not is_list or not all(isinstance(m, Mapping) and m.get("role") for m in messages):
        raise TypeError('messages must be a list of {"role": ..., "content": ...}, not empty')
    names: dict[str, str] = {}
    return [_message(message, f"messages[{i}]", names) for i, message in enumerate(messages)]


def read_tools(tools: Any) -> dict[str, Record]:
    """Each one's function by its name, with the description and parameters that templates need."""
    if not isinstance(tools or [], list | tuple):
        raise TypeError(f"tools is a {type(tools).__name__}; give a list")
    functions: dict[str, Record] = {}
    for i, tool in enumerate(tools or ()):
        function = _function(tool, f"tools[{i}]")
        if not regex.fullmatch(NAME, name := function["name"]) or name in functions:
            raise ValueError(
                f"tools[{i}] is named {name!r}; give it a name of its own, "
                "of letters, digits and _-.:/"
            )
        function.setdefault("description", "")
        schema = function["parameters"] = function.get("parameters") or {"type": "object"}
        if not (isinstance(schema, Mapping) and schema.get("type", "object") == "object"):
            raise ValueError(f"tools[{i}].function.parameters must be the schema of an object")
        function["parameters"] = schema = {**schema, "properties": schema.get("properties") or {}}
        if not isinstance(schema["properties"], Mapping):
            raise ValueError(f"tools[{i}].function.parameters.properties must be an object")
        functions[name] = function
    return functions
