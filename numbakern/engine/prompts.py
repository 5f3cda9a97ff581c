"""From a conversation to a prompt's tokens, and the form that its answer has or must have."""

import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from .grammar import grammar_of
from .markup import ANSWER, REASONING, Form
from .messages import Record, read_messages, read_tools
from .opening import Model
from .reuse import shared
from .template import Template

if TYPE_CHECKING:
    from .guidance import Guide, Vocabulary

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # templates know three
_SWITCHES = ("enable_thinking", "thinking")  # synonyms, which clients send to every model
_OURS = ("messages", "tools", "add_generation_prompt")


class Prompt(NamedTuple):
    tokens: Sequence[int]
    marks: tuple[int, ...] = ()  # lengths at which a later prompt is likely to part from it
    form: Form = Form()
    guide: "Guide | None" = None


def _variables(template: Template, given: Any, effort: str | None) -> dict[str, Any]:
    if not isinstance(given or {}, Mapping):
        raise TypeError(f"chat_template_kwargs is a {type(given).__name__}; give a dict")
    for name in given or ():
        is_read = name in _SWITCHES or re.search(rf"\b{re.escape(name)}\b", template.source)
        if name in _OURS or not is_read:
            raise ValueError(
                f"chat_template_kwargs has {name!r}, which is no option of this model's chat "
                "template; leave it out"
            )
    given, implied = dict(given or {}), dict[str, Any]()
    if effort is not None:
        if effort not in EFFORTS:
            raise ValueError(f"reasoning_effort is {effort!r}; use one of {', '.join(EFFORTS)}")
        implied = dict.fromkeys(_SWITCHES, effort != "none")
        implied["reasoning_effort"] = _LEVELS.get(effort, effort)
    for switch in given.keys() & _SWITCHES:
        implied |= dict.fromkeys(_SWITCHES, given[switch])
    return implied | given


def _schema(response_format: Any) -> Any:
    """None for free text."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
            return schema
    raise ValueError(
        'response_format must be {"type": "json_object"}, or {"type": "json_schema", '
        '"json_schema": {"schema": {...}}}'
    )


def _named(tools: Mapping[str, Record], choice: Any) -> str:
    match choice:
        case {"function": {"name": str(name)}} if name in tools:
            return name
    raise ValueError(
        f"tool_choice is for {choice!r:.80}, which is none of the tools; name one as "
        '{"type": "function", "function": {"name": ...}}'
    )


def _callable(tools: Mapping[str, Record], choice: Any) -> tuple[list[str], bool, bool]:
    """The tools that may be called, whether one must be, and whether only once."""
    match choice:
        case None | "auto" | "none":
            return [] if choice == "none" else [*tools], False, False
        case "required" if tools:
            return [*tools], True, False
        case {"function": _}:
            return [_named(tools, choice)], True, True
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*some]}} if some:
            names = [_named(tools, each) for each in some]
            return [*dict.fromkeys(names)], mode == "required", False
    raise ValueError(
        f'tool_choice is {choice!r:.80}; give "auto" or "none", or with tools "required", '
        '{"type": "function", ...} or {"type": "allowed_tools", ...}'
    )


class Prompter:
    def __init__(self, model: Model, context: int) -> None:
        self._model, self._tokenizer, self._context = model, model.tokenizer, context
        self._templates: dict[tuple[str, bool], Template] = {}
        self._vocabulary: Vocabulary | None = None
        self._lock = threading.Lock()

    def _template(self, has_tools: bool) -> Template:
        if (key := (self._tokenizer.template(has_tools), has_tools)) not in self._templates:
            self._templates[key] = Template(self._tokenizer, has_tools)
        return self._templates[key]

    def _guide(self, grammar: str, subject: str) -> "Guide":
        from .guidance import Vocabulary

        with self._lock:  # it takes a second or two to make
            size, ends = self._model.runner.vocabulary, self._model.defaults.ends
            self._vocabulary = self._vocabulary or Vocabulary(self._tokenizer, size, ends)
        return self._vocabulary.guide(grammar, subject)

    def _marks(
        self,
        tokens: list[int],
        template: Template,
        messages: list[Record],
        variables: dict[str, Any],
    ) -> tuple[int, ...]:
        """Where it parts from the prompts of another conversation, an edit and the next turn."""
        users = [i for i, message in enumerate(messages) if message["role"] == "user"]
        other, answer = ({"role": role, "content": "\u2042"} for role in ("user", "assistant"))
        variants = [([*messages[:i], other], True) for i in {*users[:1], *users[-1:]}]
        variants += [([*messages, answer, other], True), (messages, False)]
        tokenizer, marks = self._tokenizer, set()
        for variant, is_asking in variants:
            with suppress(ValueError):  # then no such prompt can come
                text = template.render(variant, **variables, add_generation_prompt=is_asking)
                marks.add(shared(tokens[:-1], tokenizer.encode_escaped(text)))
        return tuple(sorted(marks))

    def __call__(
        self,
        messages: Any,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
        response_format: Any = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Any = None,
    ) -> Prompt:
        tokenizer, functions, schema = self._tokenizer, read_tools(tools), _schema(response_format)
        names, must_call, is_single = _callable(functions, tool_choice)
        template = self._template(bool(names))
        if names and not template.calls:
            raise ValueError(
                "tools are given, but the model's chat template has no way to call them that is "
                "known here; leave them out, or use a model that was trained for them"
            )
        listed = [
            {"type": "function", "function": {k: v for k, v in each.items() if k != "strict"}}
            for each in (functions.values() if names else ())
        ]
        variables = _variables(template, chat_template_kwargs, reasoning_effort)
        messages, listed, variables = tokenizer.escape([read_messages(messages), listed, variables])
        messages = template.fit(messages, listed, variables)
        variables |= {"tools": listed or None}
        text, thought = template.render(messages, **variables), template.thought
        is_off = variables.get("thinking") is False
        if is_off and thought and text.rstrip().endswith(thought.opening):
            text += f"\n{thought.closing}\n\n"  # the template has no such switch, as R1's
        tokens, ending = tokenizer.encode_escaped(text), text.rstrip()

        exact = {name for name in names if must_call or functions[name].get("strict")}
        if thought and not thought.answer and ending.endswith(thought.closing):
            thought = None if schema is not None or exact else thought  # it has been turned off
        form = Form(
            thought=thought,
            channel=REASONING if thought and ending.endswith(thought.opening) else ANSWER,
            calls=template.calls if names else None,
            tools={name: functions[name]["parameters"] for name in names},
            is_single=is_single or parallel_tool_calls is False,
            is_json=schema is not None,
            is_enforced=schema is not None or bool(exact) or 0 < len(names) < len(functions),
        )
        guide = None
        if form.is_enforced:
            subject = "tools" if must_call or schema is None else "response_format"
            try:
                grammar = grammar_of(form, tokenizer.specials, schema, must_call, exact)
            except (TypeError, AttributeError) as error:
                raise ValueError(f"{subject} has a schema that is not valid: {error}") from None
            guide = self._guide(grammar, subject)
        is_too_long = len(tokens) > self._context  # and so about to be refused
        marks = () if is_too_long else self._marks(tokens, template, messages, variables)
        return Prompt(tokens, marks, form, guide)
