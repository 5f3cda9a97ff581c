"""An answer as it comes, and whole."""

from collections.abc import Callable, Iterator

from .reading import ANSWER, REASONING, Part
from .scheduler import Sequence


class Answer(str):
    """The text, which also tells how it came about."""

    reasoning: str  # what the model marked as such, which is no part of the text
    tokens: list[int]  # all that it wrote, with any that ended the answer
    finish_reason: str  # "stop", "length", or "cancelled" for a stream that was closed
    prompt_tokens: int
    cached_tokens: int  # of those, how many an earlier request had computed

    @property
    def text(self) -> str:
        return str(self)


class Stream(Iterator[str]):
    """The pieces of an answer's text. Close it, or let go of it, to end the answer early."""

    def __init__(self, sequence: Sequence, wait: Callable[[Sequence], None]) -> None:
        self._sequence, self._wait = sequence, wait
        self._taken: list[Part] = []

    def parts(self) -> Iterator[Part]:
        """The pieces that are left, of the reasoning too, each with its `channel`."""
        sequence = self._sequence
        while True:
            self._wait(sequence)
            if not sequence.parts:
                break
            self._taken.append(sequence.parts.popleft())
            yield self._taken[-1]
        if sequence.error:
            raise sequence.error

    def __next__(self) -> str:
        return next(part.text for part in self.parts() if part.channel == ANSWER)

    @property
    def times(self) -> list[float]:
        """By `time.perf_counter`: when it was asked for, and when each token came."""
        return self._sequence.times

    def result(self) -> Answer:
        """The whole answer, once it has ended."""
        for _ in self.parts():
            pass
        sequence, prompt_tokens = self._sequence, len(self._sequence.request.prompt)
        text, reasoning = (
            "".join(part.text for part in self._taken if part.channel == channel)
            for channel in (ANSWER, REASONING)
        )
        answer = Answer(text)
        answer.reasoning, answer.tokens = reasoning, sequence.tokens[prompt_tokens:]
        answer.prompt_tokens, answer.cached_tokens = prompt_tokens, sequence.cached_tokens
        answer.finish_reason = sequence.finish_reason or ""
        return answer

    def close(self) -> None:
        """No further token is computed. Any thread may call it, and so may a signal's handler."""
        self._sequence.is_cancelled = True

    __del__ = close

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
