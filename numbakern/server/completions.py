"""/v1/completions."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AfterValidator

from ..engine import Answer, Engine
from ..engine.choosing import Logprob
from ..engine.prompts import Prompt
from ..engine.reading import Part
from ..engine.request import Request
from .choices import Choices, ChoicesBody
from .exchange import Json
from .fields import Count, Top, only


def _prompts(given: Any) -> list[Any]:
    def is_one(value: Any) -> bool:
        is_list = isinstance(value, list)
        return isinstance(value, str) or (is_list and all(type(each) is int for each in value))

    prompts = [given] if is_one(given) else given
    if not (isinstance(prompts, list) and all(map(is_one, prompts))):
        raise ValueError("give a text, a list of token ids, or a list of those")
    return prompts


class CompletionBody(ChoicesBody):
    prompt: Annotated[Any, AfterValidator(_prompts)]
    logprobs: Top | None = None
    echo: bool = False
    best_of: Count | None = None
    suffix: Annotated[Any, only("", otherwise="put the model's own markup into the prompt")] = None


class Completion(Choices):
    prefix, objects = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, body: CompletionBody, engine: Engine, model: str) -> None:
        super().__init__(body, engine, model, len(body.prompt))
        self._body, self._texts = body, list[str]()  # of the prompts
        self._logprobs: dict[int, list[tuple[Json, int]]] = {}  # each with its offset

    def requests(self) -> list[Request]:
        body, tokenizer, requests = self._body, self.engine.tokenizer, []
        if body.best_of not in (None, body.n):
            raise ValueError("best_of is not supported; ask for n answers with logprobs")
        if body.echo and body.logprobs is not None:
            raise ValueError("echo with logprobs is not supported; leave out one of the two")
        for given in body.prompt:
            prompt = Prompt(tokenizer.encode(given) if isinstance(given, str) else given)
            requests += body.requests(self.engine, prompt, body.max_tokens, body.logprobs, body.n)
            self._texts += [given if isinstance(given, str) else tokenizer.decode(given)] * body.n
        self._offsets = [*map(len, self._texts)]
        return requests

    def opening(self) -> Iterable[Json]:
        echoed = self._texts if self._body.echo else []
        return (self.chunk(index, text=text) for index, text in enumerate(echoed))

    def _columns(self, rows: list[tuple[Json, int]]) -> Json | None:
        if self._body.logprobs is None:
            return None
        tops = [[*row["top_logprobs"], row] for row, _ in rows]
        return {
            "tokens": [row["token"] for row, _ in rows],
            "token_logprobs": [row["logprob"] for row, _ in rows],
            "top_logprobs": [{each["token"]: each["logprob"] for each in top} for top in tops],
            "text_offset": [offset for _, offset in rows],
        }

    def part(self, index: int, part: Part, logprobs: list[Logprob]) -> Iterable[Json]:
        rows, before = [], b""
        for row in self.listed(logprobs):
            rows.append((row, self._offsets[index] + len(before.decode(errors="ignore"))))
            before += bytes(row["bytes"])
        self._offsets[index] += len(part.text)
        self._logprobs.setdefault(index, []).extend(rows)
        yield self.chunk(index, text=part.text, logprobs=self._columns(rows))

    def end(self, index: int, answer: Answer) -> Iterable[Json]:
        yield self.chunk(index, text="", finish_reason=answer.finish_reason)

    def choice(self, index: int, answer: Answer) -> Json:
        text = self._texts[index] * self._body.echo + answer
        return {"text": text, "logprobs": self._columns(self._logprobs.get(index, []))}
