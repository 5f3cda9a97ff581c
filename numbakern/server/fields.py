"""What the requests of all routes have in common. A field that is not known is refused."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ..engine import Engine
from ..engine.prompts import Prompt
from ..engine.request import MAX_LOGPROBS, ContextError, Request

MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_LENGTH = 64, 1000

Count = Annotated[int, Field(ge=1)]
Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]


def or_text(listed: Callable[[str], Any]) -> BeforeValidator:
    """For a list that may be given as just a text."""
    return BeforeValidator(lambda value: [listed(value)] if isinstance(value, str) else value)


def only(*allowed: Any, otherwise: str = "leave it out") -> AfterValidator:
    """For a field of which this server has only some values, or none."""

    def check(value: Any) -> Any:
        if value not in allowed:
            raise ValueError(f"{value!r:.80} is not supported; {otherwise}")
        return value

    return AfterValidator(check)


class Fields(BaseModel):
    """null is the same as a field that is left out."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: bool = False


class Body(Fields):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None  # other servers have -1 for all
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS), or_text(str)] = []
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    # These concern OpenAI's accounts and storage, and change no answer there either.
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, Any] = {}
    client_metadata: dict[str, Any] = {}
    store: bool = False
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None

    def requests(
        self, engine: Engine, prompt: Prompt, most: int | None, logprobs: int | None, count: int = 1
    ) -> list[Request]:
        """For so many answers, each with a seed of its own."""
        if (room := engine.context - len(prompt.tokens)) < 1:
            raise ContextError(
                f"the prompt has {len(prompt.tokens)} tokens, but the context has room for at most "
                f"{engine.context} with the answer; shorten it"
            )
        names = "temperature top_p min_p repetition_penalty presence_penalty frequency_penalty"
        options = {name: getattr(self, name) for name in (*names.split(), "stop", "logit_bias")}
        options |= {"top_k": self.top_k and max(self.top_k, 0), "logprobs": logprobs}
        if count > 1 and self.temperature is None:  # or a model that does not draw repeats itself
            options["temperature"] = engine.model.defaults.sampling.temperature
        request = engine.request(prompt, min(most or room, room), **options)
        seeds = (None if self.seed is None else (self.seed + i) % 2**64 for i in range(count))
        return [replace(request, seed=seed) for seed in seeds]


class Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
