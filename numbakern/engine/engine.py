"""`numbakern.Engine`."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

from ..runtime.machine import memory_bytes
from . import sequence
from .answers import Stream
from .defaults import SAMPLING
from .opening import around, open_model
from .prompts import Prompt, Prompter
from .request import ContextError, Request, check_count
from .reuse import Kept
from .scheduler import Scheduler

_OF_REQUESTS = ("seed", "stop", "logit_bias", "presence_penalty", "frequency_penalty", "logprobs")
_ENDLESS = 1 << 30


def _listed(prompt: Any) -> Sequence[Any]:
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(prompt, list | tuple):
        raise TypeError(f"prompt is a {type(prompt).__name__}; give a text, or a list of ids")
    return prompt


class Engine:
    """A model that answers prompts and conversations. Threads may share it.

    Answers that are under way share each pass over the weights, and a prompt computes only what no
    kept sequence has. A native family is read from its files, with no transformers model.

    Args:
        source, file, options: as for `numbakern.load`. With `tokenizer`, `source` is a
            transformers model that is in memory.
        adapter: a PEFT adapter's folder or name on the hub, or llama.cpp's adapter file.
        context: how many tokens a prompt and its answer may have. The default is the model's.
        max_sequences: how many answers are computed at once. Further ones wait.
        kept_bytes: memory for the caches of earlier requests. The default is an eighth of all,
            or the last request's if that is more.
    """

    def __init__(
        self,
        source: Any,
        file: str | None = None,
        *,
        adapter: str | os.PathLike[str] | None = None,
        tokenizer: Any = None,
        context: int | None = None,
        max_sequences: int = 16,
        kept_bytes: int | None = None,
        **options: Any,
    ) -> None:
        budget = (memory_bytes() or 8 << 30) // 8 if kept_bytes is None else kept_bytes
        check_count("kept_bytes", budget, 0)
        check_count("max_sequences", max_sequences, 1)
        check_count("context", 1 if context is None else context, 1)
        if tokenizer is None and not hasattr(source, "generate"):
            self.model = open_model(source, file, adapter, options)
        elif tokenizer is None or not hasattr(source, "generate") or file or adapter or options:
            raise TypeError("give a model in memory with tokenizer=, and no options of loading")
        else:
            self.model = around(source, tokenizer)
        # A folder's config may lack the token with which its template ends a turn.
        tokenizer, defaults = self.model.tokenizer, self.model.defaults
        ends = {t for t, s in tokenizer.specials.items() if s == tokenizer.roles.get("eos_token")}
        self.model = self.model._replace(defaults=defaults._replace(ends=defaults.ends | ends))
        self.tokenizer, positions = self.model.tokenizer, self.model.positions or _ENDLESS
        self.context = context or positions
        if self.model.has_fixed_positions:
            self.context = min(self.context, positions)
        self.scheduler = Scheduler(
            self.model.runner, max_sequences, Kept(budget, kept_bytes is None)
        )
        self.prompt = Prompter(self.model, self.context)
        self._turn, self._is_stepping = threading.Condition(), False

    def generate(
        self, prompt: Any, *, max_new_tokens: int | None = 128, stream: bool = False, **options: Any
    ) -> Any:
        """Continue a text or a list of token ids, as an `Answer`, or with `stream` a `Stream`.

        A list of prompts is answered together, as a list. `max_new_tokens=None` allows the whole
        context. The options are `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`,
        `presence_penalty`, `frequency_penalty`, `seed`, `stop`, `logit_bias` and `logprobs`. Those
        that are not given follow the model's generation config.

        Bad input raises ValueError or TypeError before anything is computed.
        """
        prompt = prompt if isinstance(prompt, str) else _listed(prompt)
        is_one = isinstance(prompt, str) or all(isinstance(each, Integral) for each in prompt)
        prompts = (
            Prompt(self.tokenizer.encode(one) if isinstance(one, str) else _listed(one))
            for one in ([prompt] if is_one else prompt)
        )
        requests = [self.request(one, max_new_tokens, **options) for one in prompts]
        return self._answer(requests, is_one, stream)

    def chat(
        self,
        messages: Any,
        *,
        max_new_tokens: int | None = 2048,
        stream: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        response_format: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """As `generate`, for the next answer in a list of {"role": ..., "content": ...}.

        Messages, tools and their options have OpenAI's form and meaning. A message stays text even
        if it spells a special token. `chat_template_kwargs` go to the model's template, such as
        {"enable_thinking": False}.
        """
        is_list = isinstance(messages, list | tuple)
        is_one = not (is_list and messages and isinstance(messages[0], list | tuple))
        prompts = (
            self.prompt(
                one,
                tools=tools,
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                response_format=response_format,
                reasoning_effort=reasoning_effort,
                chat_template_kwargs=chat_template_kwargs,
            )
            for one in ([messages] if is_one else messages)
        )
        requests = [self.request(prompt, max_new_tokens, **options) for prompt in prompts]
        return self._answer(requests, is_one, stream)

    def request(self, prompt: Prompt, max_new_tokens: int | None, **options: Any) -> Request:
        """A checked one, for `submit`. The last token of an answer takes no position."""
        if unknown := sorted(options.keys() - {*SAMPLING, *_OF_REQUESTS}):
            known = ", ".join(SAMPLING + _OF_REQUESTS)
            raise TypeError(f"there is no option {unknown[0]!r}; use {known}")
        if (length := len(prompt.tokens)) > self.context:
            raise ContextError(
                f"the prompt has {length} tokens, but the model has {self.context} positions; "
                "shorten it"
            )
        check_count("max_new_tokens", 1 if max_new_tokens is None else max_new_tokens, 1)
        given = {name: options[name] for name in _OF_REQUESTS if options.get(name) is not None}
        stop = given.pop("stop", ())
        request = Request(
            prompt=prompt,
            max_new_tokens=min(max_new_tokens or _ENDLESS, self.context - length + 1),
            sampling=self.model.defaults.sampling_with({n: options.get(n) for n in SAMPLING}),
            stop=tuple(stop) if isinstance(stop, list | tuple) else (stop,),
            **given,
        )
        request.check(self.model.runner.vocabulary)
        return request

    def submit(
        self, request: Request, on_change: Callable[[bool], None] = lambda _: None
    ) -> Stream:
        """The thread that steps calls `on_change(has_ended)` after each token and at the end."""
        self.scheduler.waiting.append(own := sequence.Sequence(request, self.model, on_change))
        return Stream(own, self._wait)

    def work(self, is_enough: Callable[[], Any]) -> None:
        """Take steps until then. Whoever waits does the next step, for all."""
        while not is_enough():
            is_mine = False
            try:
                with self._turn:
                    if is_enough():
                        return
                    if self._is_stepping:
                        self._turn.wait()
                        continue
                    self._is_stepping = is_mine = True
                self.scheduler.step()
            finally:
                if is_mine:
                    with self._turn:
                        self._is_stepping = False
                        self._turn.notify_all()

    def _wait(self, own: sequence.Sequence) -> None:
        self.work(lambda: own.parts or own.finish_reason)

    def _answer(self, requests: list[Request], is_one: bool, is_streamed: bool) -> Any:
        results: list[Any] = [*map(self.submit, requests)]
        if not is_streamed:
            streams = results
            try:
                results = [stream.result() for stream in streams]
            finally:
                for stream in streams:
                    stream.close()
        return results[0] if is_one else results
