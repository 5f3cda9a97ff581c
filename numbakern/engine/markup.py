"""How each family marks its reasoning and its calls of tools: a row of a table for each.

A row is a layout, with words in capitals for what varies. Reading an answer, writing a call for a
template that cannot, and the grammar that enforces one all follow from it. Its `sign` is a text by
which a chat template, or else the vocabulary, gives the format away. The first row that fits wins.
"""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any, NamedTuple, TypeVar

from regex import escape

ANSWER, REASONING, CALL = "answer", "reasoning", "call"  # the channels of what a model writes
NAME = r"[\w.:/-]+"  # of a tool


class Switch(NamedTuple):
    """Text that matches `pattern` in the channel `source` leads to the channel `target`."""

    source: str
    pattern: str  # in which \A is the start of that channel's text
    target: str


class Thought(NamedTuple):
    sign: str
    opening: str
    closing: str
    answer: str = ""  # what comes before an answer, though not before a call
    padding: str = "\n"  # next to those, it is markup too
    others: tuple[Switch, ...] = ()  # in place of the usual two

    @property
    def switches(self) -> tuple[Switch, ...]:
        return self.others or (
            Switch(ANSWER, rf"\A\s{{0,4}}{escape(self.opening)}", REASONING),
            Switch(REASONING, rf"\n{{0,4}}{escape(self.closing)}", ANSWER),
        )


class Pairs(NamedTuple):
    """Arguments that are written one by one, and not as a JSON object."""

    layout: str  # with KEY and VALUE
    between: str = ""
    quote: str | None = ""  # on both sides of a text, which is not escaped; None for JSON's texts


class Calls(NamedTuple):
    sign: str
    layout: str  # of one call, with NAME and ARGUMENTS
    between: str | None = ""  # None if an answer has only one
    opening: str = ""
    closing: str = ""
    pairs: Pairs | None = None
    head: str = ""  # a pattern for all up to the arguments, if a model has several ways to put it
    start: str = ""  # a pattern for how the calls start, if no tag tells
    alias: str = ""  # what a model may write in place of `marker`
    lead: str = ""  # what a template starts the calls with, if that is not `marker`
    remark: str = "TEXT"  # the layout of a text before them

    @property
    def marker(self) -> str:
        """The tag that the calls start with, if they have one."""
        text = self.opening + self.layout
        return text[: text.find({"<": ">", "[": "]"}[text[0]]) + 1] if text[0] in "<[" else ""

    def start_before(self, text: str, place: int) -> int:
        """Where the calls start that a template has written around `place`, or -1."""
        return text.rfind(self.lead or self.marker, 0, place)

    @property
    def trigger(self) -> str:
        tags = "|".join(map(escape, filter(None, (self.marker, self.alias))))
        return self.start or rf"(?:\A\s{{0,4}}|\n{{0,4}})(?:{tags})"


class Form(NamedTuple):
    """What one answer may hold beside its text."""

    thought: Thought | None = None
    channel: str = ANSWER  # in which the prompt leaves off
    calls: Calls | None = None
    tools: Mapping[str, Any] = {}  # each one's schema of parameters, by name
    is_single: bool = False  # whether the first call ends the answer
    is_json: bool = False  # whether the text is JSON, so that nothing within it is markup
    is_enforced: bool = False  # whether a grammar has seen to the calls


# gpt-oss puts a header before each message, whose words say what that is and whom it is for.
_MESSAGE = escape("<|message|>")
_HEADER = "(?:{})".format("|".join(map(escape, ("<|end|>", "<|start|>", "<|channel|>"))))
_HARMONY = tuple(
    Switch(source, f"{_HEADER}.*?{word}.*?{_MESSAGE}", target)
    for source in (ANSWER, REASONING)
    for word, target in (("analysis", REASONING), ("", ANSWER))
)
_THINK = Thought("</think>", "<think>", "</think>")
_RESPONSE = (Switch(ANSWER, r"\A\s{0,4}<response>|</response>", ANSWER),)

THOUGHTS = (
    Thought(
        sign="<|channel|>",
        opening="<|channel|>analysis<|message|>",
        closing="<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
        padding="",
        others=_HARMONY,
    ),
    Thought("<channel|>", "<|channel>thought", "<channel|>"),  # Gemma 4
    Thought("[/THINK]", "[THINK]", "[/THINK]"),  # Mistral
    _THINK._replace(sign="<response></response>", others=_THINK.switches + _RESPONSE),  # Granite 3
    Thought(  # Granite 3.2
        sign="Here is my thought process:",
        opening="Here is my thought process:",
        closing="Here is my response:",
        padding="\n ",
    ),
    _THINK,
    _THINK._replace(sign="<think>"),
)

_OBJECT = '{"name": "NAME", "arguments": ARGUMENTS}'
_BEGIN_ALL, _BEGIN, _SEPARATOR, _END, _END_ALL = (
    f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
_KIMI_BEGIN, _KIMI_MIDDLE = "<|tool_call_begin|>", "<|tool_call_argument_begin|>"
HERMES = Calls("<tool_call>", f"<tool_call>\n{_OBJECT}\n</tool_call>", between="\n")

CALLS = (
    Calls(  # gpt-oss
        sign="<|channel|>",
        layout="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        between=None,
        head=rf".*?to=(?:functions\.)?({NAME}).*?{_MESSAGE}",
        start=rf"(?:\A ?|{_HEADER}.*?)to=.*?{_MESSAGE}",
        lead=" to=",
        remark="<|channel|>commentary<|message|>TEXT<|end|><|start|>assistant",
    ),
    Calls(  # Qwen3-Coder, Qwen3.5
        sign="<parameter=",
        layout="<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        between="\n",
        pairs=Pairs("<parameter=KEY>\nVALUE\n</parameter>\n"),
        head=rf"(?:<tool_call>\s*)?<function=({NAME})>",
        alias="<function=",
    ),
    Calls(  # GLM-4.7
        sign="</arg_key><arg_value>",
        layout="<tool_call>NAMEARGUMENTS</tool_call>",
        pairs=Pairs("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"),
    ),
    Calls(  # GLM-4.5
        sign="<arg_key>",
        layout="<tool_call>NAME\nARGUMENTS</tool_call>",
        between="\n",
        pairs=Pairs("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n"),
    ),
    Calls(  # Gemma 4
        sign="<|tool_call>",
        layout="<|tool_call>call:NAME{ARGUMENTS}<tool_call|>",
        pairs=Pairs("KEY:VALUE", between=",", quote='<|"|>'),
    ),
    Calls(  # LFM2
        sign="<|tool_call_start|>",
        opening="<|tool_call_start|>[",
        layout="NAME(ARGUMENTS)",
        between=", ",
        closing="]<|tool_call_end|>",
        pairs=Pairs("KEY=VALUE", between=", ", quote=None),
    ),
    Calls(  # DeepSeek V3 and R1
        sign="```json' + ",
        opening=_BEGIN_ALL,
        layout=f"{_BEGIN}function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```{_END}",
        between="\n",
        closing=_END_ALL,
    ),
    Calls(  # DeepSeek V3.1
        sign=_BEGIN_ALL,
        opening=_BEGIN_ALL,
        layout=f"{_BEGIN}NAME{_SEPARATOR}ARGUMENTS{_END}",
        closing=_END_ALL,
    ),
    Calls(  # Kimi K2, which numbers its calls
        sign="<|tool_calls_section_begin|>",
        opening="<|tool_calls_section_begin|>",
        layout=f"{_KIMI_BEGIN}functions.NAME:0{_KIMI_MIDDLE}ARGUMENTS<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
        head=rf"{escape(_KIMI_BEGIN)}\s*(?:functions\.)?({NAME}):\d+\s*{escape(_KIMI_MIDDLE)}",
    ),
    Calls(  # Mistral since Small 3.2
        sign="[ARGS]",
        layout="[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
        head=rf"\[TOOL_CALLS\]\s*({NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]",
    ),
    Calls("[TOOL_CALLS]", _OBJECT, ", ", "[TOOL_CALLS][", "]"),  # Mistral, Mixtral
    Calls("<|/tool|>", _OBJECT, ", ", "<|tool_call|>[", "]<|/tool_call|>"),  # Phi-4-mini
    Calls("<|tool_call|>", _OBJECT, ", ", "<|tool_call|>[", "]", alias="<tool_call>"),  # Granite 3
    HERMES,  # Qwen2.5, Qwen3, Granite 4, SmolLM3
    Calls(  # Llama 3, which has no tag
        sign="ipython",
        layout='{"name": "NAME", "parameters": ARGUMENTS}',
        between=None,
        start=r'\A\s{0,4}\{\s*"(?:name|type)"',
        lead='{"name"',
    ),
)

_Row = TypeVar("_Row", Thought, Calls)


def find(rows: Iterable[_Row], *texts: str) -> _Row | None:
    """The row whose sign is in the first of the texts that has any."""
    return next((row for text, row in product(texts, rows) if row.sign in text), None)
