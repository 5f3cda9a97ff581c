"""What the two completions routes share: a list of choices, and its usage."""

from collections.abc import Iterable
from typing import Annotated, ClassVar

from pydantic import Field

from ..engine import Answer, Engine
from .exchange import Exchange, Json, new_id
from .fields import MAX_CHOICES, Body, Count


class ChoicesBody(Body):
    n: Annotated[Count, Field(le=MAX_CHOICES)] = 1
    max_tokens: Count | None = None


class Choices(Exchange):
    prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # the names of a whole reply and of a chunk

    def __init__(self, body: ChoicesBody, engine: Engine, model: str, prompts: int = 1) -> None:
        super().__init__(body, engine, model, prompts * body.n)
        self._n, self._has_usage = body.n, body.stream_options.include_usage
        self._head = {"id": new_id(self.prefix), "created": self.created, "model": model}

    def choice(self, index: int, answer: Answer) -> Json:
        """Of a whole reply."""
        raise NotImplementedError

    def chunk(self, index: int, **fields: object) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | fields
        usage = {"usage": None} if self._has_usage else {}
        return self._head | {"object": self.objects[1], "choices": [choice]} | usage

    def _usage(self, answers: list[Answer]) -> Json:
        """A prompt counts once, however many answers it has."""
        groups = [answers[start : start + self._n] for start in range(0, len(answers), self._n)]
        read = sum(group[0].prompt_tokens for group in groups)
        cached = sum(min(answer.cached_tokens for answer in group) for group in groups)
        written = sum(len(answer.tokens) for answer in answers)
        thought = sum(answer.reasoning_tokens for answer in answers)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }

    def closing(self, answers: list[Answer]) -> Iterable[Json]:
        if self._has_usage:
            yield self.chunk(0) | {"choices": [], "usage": self._usage(answers)}

    def whole(self, answers: list[Answer]) -> Json:
        choices = [
            {"index": index, "finish_reason": answer.finish_reason} | self.choice(index, answer)
            for index, answer in enumerate(answers)
        ]
        usage = self._usage(answers)
        return self._head | {"object": self.objects[0], "choices": choices, "usage": usage}
