"""Rows as tokens, with the ones to learn marked.

An answer is learned after exactly the tokens that the model gets when it is asked for one. So a
conversation is one example, unless its template rewrites an answer once another follows, as those
that drop earlier thoughts do. Then there is an example for each.
"""

import warnings
from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import Any, Literal, NamedTuple

from ..engine.template import Template
from ..models.tokenizer import Tokenizer
from .forms import Chat, Message, Text, read_form
from .rows import Row

IGNORED = -100  # the label of a token that is not learned, as in transformers
TooLong = Literal["refuse", "skip", "cut"]
_THOUGHT = ("reasoning_content", "thinking")  # templates know it by either name


class Example(NamedTuple):
    ids: list[int]
    labels: list[int]  # each is its token, or IGNORED


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the start that they have in common."""
    differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _example(ids: list[int], first_learned: int) -> Example:
    start = max(first_learned, 1)  # nothing predicts the very first
    return Example(ids, [IGNORED] * start + ids[start:])


def _altered(message: Message, name: str) -> Message:
    """A template that writes this field must then write something else."""
    if name != "tool_calls":
        names = _THOUGHT if name in _THOUGHT else (name,)
        return message | dict.fromkeys(names, f"{message[name]}?")
    *others, last = message[name]  # some write only the first
    function = last["function"] | {"name": f"{last['function']['name']}?"}
    return message | {name: [*others, last | {"function": function}]}


class Encoder:
    """`ends` are the tokens at which the model stops. `learns_all` is for prompts too."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        ends: Collection[int],
        is_raw: bool = False,
        learns_all: bool = False,
    ) -> None:
        self._tokenizer, self._learns_all = tokenizer, learns_all
        self._is_raw = is_raw or not tokenizer.templates
        eos = tokenizer.roles.get("eos_token")
        named = [i for i, text in tokenizer.specials.items() if text == eos]
        if not (candidates := [i for i in named if i in ends] or sorted(ends) or named):
            raise ValueError("the model has no token that ends a text; give it an eos_token_id")
        self._end, self._ends = candidates[0], {*ends, *candidates} & tokenizer.specials.keys()
        self._template = cache(partial(Template, tokenizer))  # by whether there are tools
        bare, framed = (tokenizer.encode("x", is_framed) for is_framed in (False, True))
        self._start = framed[: framed.index(bare[0])] if bare else []

    def _text(self, text: Text) -> Example:
        def encode(content: str) -> list[int]:
            return self._start + self._tokenizer.encode_escaped(self._tokenizer.escape(content))

        prompt, whole = encode(text.prompt), encode(text.prompt + text.completion)
        if any(self._tokenizer.escape(part) != part for part in text):
            warnings.warn(
                "some rows spell special tokens, which are learned as ordinary text; to train on "
                "conversations, give them as messages",
                stacklevel=1,
            )
        return _example([*whole, self._end], 0 if self._learns_all else _shared(prompt, whole))

    def _render(self, messages: list[Message], chat: Chat, asks: bool = False) -> str:
        """As the engine does, which rewrites what the template would not show."""
        template = self._template(bool(chat.tools))
        fitted = template.fit(messages, chat.tools if template.calls else [], chat.variables)
        own = {"tools": chat.tools or None, "add_generation_prompt": asks}
        return template.render(fitted, **chat.variables | own)

    def _check_nothing_is_left_out(self, chat: Chat) -> None:
        """Each message is looked for when the next answer is written, which an answer itself is."""
        for first, last in zip([-1, *chat.answers], chat.answers, strict=False):
            messages = chat.messages[: last + 1]
            whole = self._render(messages, chat)
            for number in range(first + 1, last + 1):
                message, is_answer = messages[number], number == last
                for name in filter(message.get, ("content", "tool_calls", *_THOUGHT * is_answer)):
                    changed = [*messages]
                    changed[number] = _altered(message, name)
                    if self._render(changed, chat) == whole:
                        raise ValueError(
                            f"the chat template leaves out the {name} of messages[{number}] "
                            f"({message['role']}); move it elsewhere, or remove it"
                        )
        if chat.tools:
            without = chat._replace(tools=[])
            if self._render(chat.messages, without) == self._render(chat.messages, chat):
                raise ValueError("the model's chat template leaves out tools; remove them")

    def _turn(self, chat: Chat, number: int) -> Example:
        before, including = chat.messages[:number], chat.messages[: number + 1]
        context, asking = (self._render(before, chat, asks) for asks in (False, True))
        context = context[: _shared(context, asking)]
        if not (whole := self._render(including, chat)).startswith(context.rstrip()):
            raise ValueError(
                f"the model's chat template changes what precedes messages[{number}] once that "
                "is there, so the answer cannot be told apart; merge any system message into the "
                "user's, and answers that follow one another into one"
            )
        asked, ids = map(self._tokenizer.encode_escaped, (asking, whole))
        start = _shared(asked, ids)
        stop = next((n for n in range(start, len(ids)) if ids[n] in self._ends), None)
        ids = [*ids, self._end] if stop is None else ids[: stop + 1]
        return _example(ids, 0 if self._learns_all else start)

    def _chat(self, chat: Chat) -> list[Example]:
        self._check_nothing_is_left_out(chat := Chat(*self._tokenizer.escape(chat)))
        examples: list[Example] = []
        for turn in (self._turn(chat, number) for number in chat.answers):
            if examples and turn.ids[: len(examples[-1].ids)] == examples[-1].ids:
                earlier = examples.pop().labels
                turn = Example(turn.ids, earlier + turn.labels[len(earlier) :])
            examples.append(turn)
        return examples

    def __call__(self, value: Any) -> list[Example]:
        form = read_form(value, self._is_raw)
        return self._chat(form) if isinstance(form, Chat) else [self._text(form)]


def _within(examples: list[Example], limit: int) -> list[Example]:
    cut = [Example(ids[:limit], labels[:limit]) for ids, labels in examples]
    return [example for example in cut if set(example.labels) != {IGNORED}]


def encode_rows(
    rows: list[Row], encoder: Encoder, limit: int, too_long: TooLong = "refuse"
) -> list[list[Example]]:
    """The examples of each row that is kept. Raises ValueError, which names the first bad row."""
    kept, faults, long = [], [], []
    for place, value in rows:
        try:
            examples = encoder(value)
            if (length := max(len(example.ids) for example in examples)) > limit:
                if too_long == "refuse":
                    raise ValueError(
                        f"it has {length} tokens, and --max-tokens is {limit}; shorten it, raise "
                        "that, or pass --too-long skip or --too-long cut"
                    )
                long.append(place)
                examples = _within(examples, limit) if too_long == "cut" else []
            kept += [examples] if examples else []
        except (ValueError, TypeError) as error:
            faults.append(f"{place}: {error}")
    if faults:
        raise ValueError(faults[0] + f" ({len(faults) - 1} more rows are bad)" * (len(faults) > 1))
    if not kept:
        raise ValueError(f"no row has an answer within {limit} tokens; raise --max-tokens")
    if long:
        skipped = len(rows) - len(kept)
        warnings.warn(
            f"{len(long)} of {len(rows)} rows have more than {limit} tokens, the first being "
            f"{long[0]}: {len(long) - skipped} are cut, and {skipped} skipped",
            stacklevel=1,
        )
    return kept
