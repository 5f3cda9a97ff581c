"""An answer's tokens as text, piece by piece, with any reasoning set apart."""

from collections.abc import Iterator
from typing import NamedTuple

from ..models.tokenizer import Tokenizer

ANSWER, REASONING = "answer", "reasoning"
_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


class Part(NamedTuple):
    channel: str
    text: str


class _Speller:
    """What tokens spell in the middle of a text. At its start, a tokenizer may drop a space."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._waiting: list[int] = []
        self._lead = tokenizer.encode("a", add_special_tokens=False)
        self._skipped, self._given = len(tokenizer.decode(self._lead)), 0

    def _text(self) -> str:
        return self._tokenizer.decode(self._lead + self._waiting)[self._skipped :]

    def add(self, token: int) -> str:
        """Holds back a character whose other bytes may be still to come."""
        self._waiting.append(token)
        if not (text := self._text()).endswith(_UNFINISHED):
            return self.flush(text)
        ready = text[self._given : len(text.rstrip(_UNFINISHED))]
        self._given += len(ready)
        return ready

    def flush(self, text: str | None = None) -> str:
        rest = (self._text() if text is None else text)[self._given :]
        self._waiting, self._given = [], 0
        return rest


class _Channels:
    """gpt-oss writes `<|channel|>NAME<|message|>TEXT<|end|>`, and other models only an answer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        ids = {token.content: number for number, token in tokenizer.added.items()}
        self._opening, self._message, self._end = (
            ids.get(f"<|{name}|>") for name in ("channel", "message", "end")
        )
        self._tokenizer, self._channel = tokenizer, ANSWER
        self._header: list[int] | None = None

    def of(self, token: int) -> str | None:
        """The channel of the next token, or None if it is part of a header."""
        if self._opening is None or self._message is None:
            return ANSWER
        if token in (self._opening, self._end):
            self._header = []
        elif self._header is None:
            return self._channel
        elif token == self._message:
            is_final = self._tokenizer.decode(self._header).strip() == "final"
            self._channel, self._header = ANSWER if is_final else REASONING, None
        else:
            self._header.append(token)
        return None


class Reader:
    """`has_stopped` once the answer has come to one of `stop`, which is no part of it."""

    def __init__(self, tokenizer: Tokenizer, stop: tuple[str, ...]) -> None:
        self._speller, self._channels, self._stop = _Speller(tokenizer), _Channels(tokenizer), stop
        self._channel, self._held, self.has_stopped = ANSWER, "", False

    def _parts(self, text: str, is_last: bool) -> Iterator[Part]:
        text, self._held = self._held + text, ""
        if self._channel == ANSWER and self._stop:
            if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
                text, self.has_stopped = text[: min(found)], True
            elif not is_last:  # hold back what may turn out to start one
                starts = (n for s in self._stop for n in range(len(s)) if text.endswith(s[:n]))
                cut = len(text) - max(starts)
                text, self._held = text[:cut], text[cut:]
        if text:
            yield Part(self._channel, text)

    def add(self, token: int) -> Iterator[Part]:
        if (channel := self._channels.of(token)) is None:
            yield from self.finish()
        else:
            self._channel = channel
            yield from self._parts(self._speller.add(token), is_last=False)

    def finish(self) -> Iterator[Part]:
        if not self.has_stopped:
            yield from self._parts(self._speller.flush(), is_last=True)
