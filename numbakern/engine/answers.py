"""An answer as it comes, and whole."""

from collections.abc import Callable, Iterator

from .calls import ToolCall
from .choosing import Logprob
from .markup import ANSWER, REASONING
from .reading import Part
from .sequence import Sequence


class Answer(str):
    """The text, which also tells how it came about."""

    reasoning: str  # what the model marked as such, which is no part of the text
    tool_calls: list[ToolCall]
    tokens: list[int]  # all that it wrote, with any that ended the answer
    logprobs: list[Logprob]  # of each of those, if they were asked for
    reasoning_tokens: int  # how many of those
    finish_reason: str  # "stop", "length", "tool_calls", or "cancelled" for a closed stream
    prompt_tokens: int
    cached_tokens: int  # of those, how many another request had computed

    @property
    def text(self) -> str:
        return str(self)

    @property
    def message(self) -> dict[str, object]:
        """The assistant's message, to append to the conversation."""
        calls = [call.record for call in self.tool_calls]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in more.items() if v}


class Stream(Iterator[str]):
    """The pieces of an answer's text. Close it, or let go of it, to end the answer early."""

    def __init__(self, sequence: Sequence, wait: Callable[[Sequence], None]) -> None:
        self._sequence, self._wait = sequence, wait
        self._taken: list[Part] = []

    def ready(self) -> Iterator[Part]:
        """The parts that have come and have not been taken. It computes nothing."""
        while self._sequence.parts:
            self._taken.append(self._sequence.parts.popleft())
            yield self._taken[-1]

    @property
    def has_ended(self) -> bool:
        """Whether no parts will come beyond those that are ready."""
        return self._sequence.finish_reason is not None

    def parts(self) -> Iterator[Part]:
        """All that are left, of the reasoning and the calls too, each with its `channel`."""
        while not self.has_ended or self._sequence.parts:
            self._wait(self._sequence)
            yield from self.ready()
        if self._sequence.error:
            raise self._sequence.error

    def __next__(self) -> str:
        return next(part.text for part in self.parts() if part.channel == ANSWER)

    def logprobs(self, part: Part) -> list[Logprob]:
        """Of its tokens, if they were asked for."""
        every = self._sequence.chooser.logprobs
        return [every[place] for place in part.tokens] if every else []

    @property
    def times(self) -> list[float]:
        """By `time.perf_counter`: when it was asked for, and when each token came."""
        return self._sequence.times

    def result(self) -> Answer:
        """The whole answer, once it has ended."""
        for _ in self.parts():
            pass
        sequence, taken = self._sequence, self._taken
        answer = Answer("".join(part.text for part in taken if part.channel == ANSWER))
        thoughts = [part for part in taken if part.channel == REASONING]
        answer.reasoning = "".join(part.text for part in thoughts)
        answer.reasoning_tokens = sum(len(part.tokens) for part in thoughts)
        answer.tool_calls = [part.call for part in taken if part.call]
        answer.prompt_tokens, answer.cached_tokens = len(sequence.prompt), sequence.cached_tokens
        answer.tokens = sequence.tokens[answer.prompt_tokens :]
        answer.logprobs = sequence.chooser.logprobs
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
