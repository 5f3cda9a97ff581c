"""The forms that a row may have, each checked and read as a `Chat` or a `Text`."""

import json
from typing import Any, NamedTuple

from ..engine.messages import read_messages, read_tools

Message = dict[str, Any]
_FORMS = (("messages",), ("prompt", "completion"), ("text",))


class Chat(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the numbers of the messages to learn
    tools: list[dict[str, Any]]
    variables: dict[str, Any]  # for the template


class Text(NamedTuple):
    prompt: str
    completion: str


def _fields(what: str, value: Any) -> dict[str, Any]:
    """A data set has None for what a row lacks."""
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not an object; write it as {{...}}")
    given = {name: item for name, item in value.items() if item is not None}
    if len(found := {name.strip().lower(): item for name, item in given.items()}) < len(given):
        raise ValueError(f"{what} has a name twice, in different letter case; keep one")
    return found


def _text(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{what} is {value!r:.40}, which is not text; put it in quotes")
    return value


def _parsed(what: str, value: Any, kind: type) -> Any:
    """OpenAI's files and data sets keep nested values as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        value = None
    if not isinstance(value, kind):
        raise ValueError(f"{what} must be a JSON {'array' if kind is list else 'object'}")
    return value


def _message(what: str, value: Any) -> Message:
    """In the form that the engine takes, which checks the rest."""
    message = _fields(what, value)
    if calls := _parsed(f"{what}.tool_calls", message.pop("tool_calls", []), list):
        message = {"content": ""} | message | {"tool_calls": calls}
    if missing := [name for name in ("role", "content") if name not in message]:
        raise ValueError(f'{what} has no {missing[0]}; write {{"role": ..., "content": ...}}')
    role = _text(f"{what}.role", message["role"]).strip().lower()
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise ValueError(f"{what} has the role {role!r:.40}; use system, user, assistant or tool")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"{what} has the weight {message['weight']!r:.40}; use 0 or 1")
    return message | {"role": role}


def _without_strict(function: dict[str, Any]) -> dict[str, Any]:
    """That is for the engine, which does not show it to the model."""
    return {key: value for key, value in function.items() if key != "strict"}


def _chat(context: list[Any], rest: list[Any], row: dict[str, Any]) -> Chat:
    """Only the answers in `rest` are learned."""
    given = [_message(f"messages[{n}]", each) for n, each in enumerate([*context, *rest])]
    messages = read_messages(given) if given else []
    answers = [
        number
        for number, message in enumerate(messages)
        if number >= len(context) and message["role"] == "assistant" and message.get("weight", 1)
    ]
    if not answers:
        raise ValueError("it has no answer to learn; add a message with the role assistant")
    if answers[0] == 0:
        raise ValueError("messages[0] is an answer to nothing; put a user's message before it")
    for number in answers:
        if not (messages[number]["content"].strip() or messages[number].get("tool_calls")):
            raise ValueError(f"messages[{number}] is an empty answer; fill it in, or remove it")
    variables = _parsed("chat_template_kwargs", row.get("chat_template_kwargs", {}), dict)
    functions = read_tools(_parsed("tools", row.get("tools", []), list)).values()
    tools = [{"type": "function", "function": _without_strict(each)} for each in functions]
    return Chat(messages, answers, tools, variables)


def _as_messages(row: dict[str, Any], name: str, role: str) -> list[Any]:
    value = row[name]
    return value if isinstance(value, list) else [{"role": role, "content": _text(name, value)}]


def read_form(value: Any, is_raw: bool) -> Chat | Text:
    """Unless `is_raw`, a prompt and its completion are a user's message and the answer."""
    row = _fields("it", value)
    form = next((names for names in _FORMS if names[-1] in row), None)
    if form is None or form[0] not in row or ("prompt" in row and form == ("text",)):
        raise ValueError(
            f"it has {', '.join(map(repr, row)) or 'nothing':.200}; give it messages, or prompt "
            "and completion, or text"
        )
    if form == ("messages",):
        if "completion" in row:
            raise ValueError("it has both messages and a completion; keep one")
        return _chat([], _parsed("messages", row["messages"], list), row)
    if form == ("text",) or (is_raw and not any(isinstance(row[name], list) for name in form)):
        text = Text(_text("prompt", row.get("prompt", "")), _text(form[-1], row[form[-1]]))
        if not text.completion.strip():
            raise ValueError(f"its {form[-1]} is empty; fill it in, or remove the row")
        return text
    context = _as_messages(row, "prompt", "user")
    return _chat(context, _as_messages(row, "completion", "assistant"), row)
