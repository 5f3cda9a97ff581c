"""An answer's tokens as text, piece by piece, with its reasoning and its calls set apart."""

import codecs
from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import regex

from ..models.tokenizer import Tokenizer
from .calls import ToolCall, read_calls
from .markup import ANSWER, CALL, REASONING, Form, Switch

_SURROGATES = 0xD800


class Part(NamedTuple):
    channel: str  # "answer", "reasoning" or "call"
    text: str = ""
    tokens: tuple[int, ...] = ()  # the places in the answer of those that the text brings
    call: ToolCall | None = None


class _Held:
    """Text that cannot be given out yet, and the tokens that each character came from."""

    def __init__(self) -> None:
        self.text = ""
        self._sources: list[tuple[int, ...]] = []

    def add(self, text: str, sources: list[tuple[int, ...]]) -> None:
        self.text += text
        self._sources += sources

    def take(self, count: int) -> tuple[str, list[tuple[int, ...]]]:
        taken = self.text[:count], self._sources[:count]
        self.text, self._sources = self.text[count:], self._sources[count:]
        return taken


def _search(patterns: Sequence[Any], text: str, at: int, is_last: bool) -> tuple[int, int, int]:
    """The first match's start, end and pattern. If there is none, where one may yet start."""
    for is_partial in (False,) if is_last else (False, True):
        found = [pattern.search(text, at, partial=is_partial) for pattern in patterns]
        if matches := [(match.start(), i) for i, match in enumerate(found) if match]:
            start, number = min(matches)
            return start - at, found[number].end() - at, -1 if is_partial else number
    return len(text) - at, 0, -1


class Reader:
    """`has_ended` once the answer has come to one of `stop`, or has made its only call.

    In the text that is searched for markup, a special token is a lone surrogate. No token spells
    one, so an answer that only quotes such a token is not mistaken for it.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], form: Form, stop: Sequence[str]
    ) -> None:
        self._tokenizer, self._form, self._channel = tokenizer, form, form.channel
        self._stops = [regex.compile("|".join(map(regex.escape, stop)))] if stop else []
        self._stand_ins: dict[int, str] = {}
        switches = list(form.thought.switches if form.thought else ())
        if calls := form.calls:
            has_headers = form.thought and form.thought.answer  # which any message may follow
            sources = (ANSWER, REASONING) if has_headers else (ANSWER,)
            switches = [Switch(source, calls.trigger, CALL) for source in sources] + switches
        self._switches = [(switch, self._compiled(switch.pattern)) for switch in switches]
        self._unread, self._unstopped = _Held(), _Held()
        self._is_fresh = True  # whether this channel has had no text yet
        self._padding = form.thought.padding if form.thought and form.channel == REASONING else ""
        self._count, self._given, self._waiting = 0, 0, tuple[int, ...]()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._last: list[int] = []
        self._calls_given = 0  # of those in the text that is held
        for token in prompt[-4:]:  # which may end within a character
            self._spell(token)
        self.has_ended = self.has_called = False

    def _compiled(self, pattern: str) -> Any:
        bare = pattern.replace("\\", "")
        for token, spelling in self._tokenizer.specials.items():
            if spelling in bare and spelling[0] in "<[":
                self._stand_ins.setdefault(token, chr(_SURROGATES + len(self._stand_ins)))
                pattern = pattern.replace(regex.escape(spelling), self._stand_ins[token])
        return regex.compile(pattern, regex.DOTALL)

    def _spell(self, token: int) -> str:
        if (spelling := self._tokenizer.specials.get(token)) is not None:
            return self._stand_ins.get(token, spelling if self._channel == CALL else "")
        data, self._last = self._tokenizer.spell(token, self._last), [token]
        return self._decoder.decode(data)

    def _spelled_out(self, text: str) -> str:
        specials = self._tokenizer.specials
        return text.translate({ord(s): specials[token] for token, s in self._stand_ins.items()})

    def add(self, token: int) -> Iterator[Part]:
        self._waiting += (self._count,) if token not in self._tokenizer.specials else ()
        self._count += 1
        self._hold(text := self._spell(token))
        yield from self._read(is_last=False)
        if self._channel == CALL and not set(text).isdisjoint("})]>"):  # one may be whole
            is_single, held = self._form.is_single, self._spelled_out(self._unread.text)
            yield from self._give_calls(calls := read_calls(held, self._form, is_single)[0])
            self.has_ended |= is_single and bool(calls)

    def finish(self) -> Iterator[Part]:
        """What has been held back."""
        if self.has_ended and self._channel != CALL:
            return
        self.has_ended = False
        self._hold(self._decoder.decode(b"", final=True))
        yield from self._read(is_last=True)
        while self._channel == CALL and not self.has_ended:
            yield from self._read_calls()
            yield from self._read(is_last=True)
        if not self.has_ended:
            yield from self._unstop(is_last=True)

    def _hold(self, text: str) -> None:
        self._unread.add(text, [self._waiting] * len(text))
        self._waiting = () if text else self._waiting

    def _read(self, is_last: bool) -> Iterator[Part]:
        """Follow the switches, up to any calls, which are read once they are whole."""
        unread, form = self._unread, self._form
        while unread.text and self._channel != CALL and not self.has_ended:
            if self._is_fresh:
                unread.take(len(unread.text) - len(unread.text.lstrip(self._padding)))
            is_in_json = form.is_json and self._channel == ANSWER and not self._is_fresh
            own = [(s, p) for s, p in self._switches if s.source == self._channel]
            at = int(not self._is_fresh)  # so that \A does not match
            patterns = [] if is_in_json else [pattern for _, pattern in own]
            start, end, number = _search(patterns, " " * at + unread.text, at, is_last)
            if form.is_json and self._channel == ANSWER and unread.text[:start].strip():
                start, number = len(unread.text), -1
            yield from self._give(*unread.take(start))
            if number < 0 or self.has_ended:
                return
            yield from self._unstop(is_last=True)
            self._channel, self._is_fresh = own[number][0].target, True
            self._padding = form.thought.padding if form.thought else ""
            if self._channel != CALL:
                unread.take(end - start)

    def _read_calls(self) -> Iterator[Part]:
        """Markup that is no whole call is text, so that nothing which the model wrote is lost."""
        text, sources = self._unread.take(len(self._unread.text))
        spelled = [*map(self._spelled_out, text)]
        calls, end = read_calls("".join(spelled), self._form)
        self._channel, self._is_fresh, self._padding = ANSWER, bool(calls), "\n"
        if calls:
            yield from self._give_calls(calls)
            self._calls_given, is_single = 0, self._form.is_single
            end = len(text) if is_single else bisect([*accumulate(map(len, spelled))], end)
        else:
            trigger = self._switches[0][1]
            later = trigger.search(text, trigger.match(text).end())
            end = later.start() if later else len(text)
            each = [sources[i] for i in range(end) for _ in spelled[i]]
            yield from self._give("".join(spelled[:end]), each)
        if text[end:].strip():
            self._unread.add(text[end:], sources[end:])

    def _give_calls(self, calls: list[ToolCall]) -> Iterator[Part]:
        """Of all that the held text has, those that are new."""
        for call in calls[self._calls_given : 1 if self._form.is_single else None]:
            self._calls_given, self.has_called = self._calls_given + 1, True
            yield Part(CALL, call=call)

    def _give(self, text: str, sources: list[tuple[int, ...]]) -> Iterator[Part]:
        kept = [i for i, character in enumerate(text) if character not in self._stand_ins.values()]
        self._unstopped.add("".join(text[i] for i in kept), [sources[i] for i in kept])
        self._is_fresh &= not text
        yield from self._unstop(is_last=False)

    def _unstop(self, is_last: bool) -> Iterator[Part]:
        """Give out the text that is known to start no stop string."""
        stops = self._stops if self._channel == ANSWER else []
        start, _, number = _search(stops, self._unstopped.text, 0, is_last)
        self.has_ended |= number >= 0
        text, sources = self._unstopped.take(start)
        places = sorted({place for each in sources for place in each if place >= self._given})
        self._given = places[-1] + 1 if places else self._given
        if text:
            yield Part(self._channel, text, tuple(places))
