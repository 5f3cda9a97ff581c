"""`numbakern.Engine`."""

import os
import threading
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from ..models.tokenizer import Message
from ..runtime.machine import memory_bytes
from . import scheduler
from .answers import Stream
from .defaults import SAMPLING
from .opening import around, open_model
from .request import Request
from .reuse import shared

_OPTIONS = (*SAMPLING, "seed", "stop", "logit_bias")
_ENDLESS = 1 << 30


def _check_count(name: str, value: Any, least: int) -> None:
    if not (isinstance(value, Integral) and value >= least):
        raise ValueError(f"{name} is {value!r}; give a whole number from {least} up")


class Engine:
    """A model that answers prompts and conversations. Threads may share it.

    Answers that are under way share each pass over the weights, and a prompt computes only what no
    kept sequence has. A native family is read from its files, with no transformers model.

    Args:
        source, file, options: as for `numbakern.load`. With `tokenizer`, `source` is a
            transformers model that is in memory.
        adapter: a PEFT adapter's folder, or its name on the hub.
        context: how many tokens a prompt and its answer may have. The default is the model's.
        max_sequences: how many answers are computed at once. Further ones wait.
        kept_bytes: memory for the caches of earlier requests. The default is an eighth of all.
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
        kept_bytes = (memory_bytes() or 8 << 30) // 8 if kept_bytes is None else kept_bytes
        _check_count("kept_bytes", kept_bytes, 0)
        _check_count("max_sequences", max_sequences, 1)
        _check_count("context", 1 if context is None else context, 1)
        if tokenizer is None and not hasattr(source, "generate"):
            self.model = open_model(source, file, adapter, options)
        elif tokenizer is None or not hasattr(source, "generate") or file or adapter or options:
            raise TypeError("give a model in memory with tokenizer=, and no options of loading")
        else:
            self.model = around(source, tokenizer)
        self.tokenizer, positions = self.model.tokenizer, self.model.positions or _ENDLESS
        self.context = context or positions
        if self.model.has_fixed_positions:
            self.context = min(self.context, positions)
        self.scheduler = scheduler.Scheduler(self.model, max_sequences, kept_bytes)
        self._turn, self._is_stepping = threading.Condition(), False

    def generate(
        self, prompt: Any, *, max_new_tokens: int | None = 128, stream: bool = False, **options: Any
    ) -> Any:
        """Continue a text or a list of token ids, as an `Answer`, or with `stream` a `Stream`.

        A list of prompts is answered together, as a list. `max_new_tokens=None` allows the whole
        context. The options are `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`,
        `seed`, `stop` and `logit_bias`. Those that are not given follow the model's generation
        config. Bad input raises ValueError or TypeError before anything is computed.
        """
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(prompt, str | list | tuple):
            raise TypeError(f"prompt is a {type(prompt).__name__}; give a text, or a list of ids")
        is_one = isinstance(prompt, str) or all(isinstance(each, Integral) for each in prompt)
        prompts = (
            self.tokenizer.encode(one) if isinstance(one, str) else one
            for one in ([prompt] if is_one else prompt)
        )
        requests = [self.request(tokens, max_new_tokens, **options) for tokens in prompts]
        return self._answer(requests, is_one, stream)

    def chat(
        self,
        messages: Any,
        *,
        max_new_tokens: int | None = 2048,
        stream: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """As `generate`, for the next answer in a list of {"role": ..., "content": ...}.

        A message stays text even if it spells a special token. `chat_template_kwargs` go to the
        model's template, such as {"enable_thinking": False}.
        """
        is_list = isinstance(messages, list | tuple)
        is_one = not (is_list and messages and isinstance(messages[0], list | tuple))
        requests = []
        for one in [messages] if is_one else messages:
            tokens, marks = self.encode_chat(one, **chat_template_kwargs or {})
            requests.append(self.request(tokens, max_new_tokens, marks, **options))
        return self._answer(requests, is_one, stream)

    def encode_chat(
        self, messages: Sequence[Message], **variables: Any
    ) -> tuple[list[int], tuple[int, ...]]:
        """Its tokens, and the place before the assistant's header, which a template may rewrite."""
        is_list = isinstance(messages, list | tuple) and messages
        if not is_list or not all(isinstance(m, Mapping) and "role" in m for m in messages):
            raise TypeError('messages must be a list of {"role": ..., "content": ...}, not empty')
        tokens = self.tokenizer.encode_chat(messages, **variables)
        before = self.tokenizer.encode_chat(
            messages, **variables | {"add_generation_prompt": False}
        )
        return tokens, (min(shared(tokens, before), len(tokens) - 1),)

    def request(
        self,
        prompt: Sequence[int],
        max_new_tokens: int | None,
        marks: tuple[int, ...] = (),
        **options: Any,
    ) -> Request:
        """A checked one, for `submit`. The last token of an answer takes no position."""
        if unknown := sorted(options.keys() - set(_OPTIONS)):
            raise TypeError(f"there is no option {unknown[0]!r}; use {', '.join(_OPTIONS)}")
        if len(prompt) > self.context:
            raise ValueError(
                f"the prompt has {len(prompt)} tokens, but the model has {self.context} positions; "
                "shorten it"
            )
        _check_count("max_new_tokens", 1 if max_new_tokens is None else max_new_tokens, 1)
        stop = () if options.get("stop") is None else options["stop"]
        request = Request(
            prompt=prompt,
            max_new_tokens=min(max_new_tokens or _ENDLESS, self.context - len(prompt) + 1),
            sampling=self.model.defaults.sampling_with({n: options.get(n) for n in SAMPLING}),
            seed=options.get("seed"),
            stop=(stop,) if isinstance(stop, str) else tuple(stop),
            logit_bias=dict(options.get("logit_bias") or {}),
            marks=marks,
        )
        request.check(self.model.runner.vocabulary)
        return request

    def submit(self, request: Request) -> Stream:
        self.scheduler.waiting.append(sequence := scheduler.Sequence(request, self.model))
        return Stream(sequence, self._wait)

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

    def _wait(self, sequence: scheduler.Sequence) -> None:
        """Until it has more to say, or has ended. Whoever waits does the next step, for all."""
        while not (sequence.parts or sequence.finish_reason):
            is_mine = False
            try:
                with self._turn:
                    if sequence.parts or sequence.finish_reason:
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
