"""A transformers model in the decoder's place, for the families and adapters that only it runs.

Only `generate()` knows how to feed every architecture. So each sequence has a call of its own, in a
thread, whose last logits processor hands the scores to the engine and waits for its choice.
"""

import copy
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from ..decoder import Feed

# The engine samples and stops. With sampling off, transformers warns of any other values here.
_ONLY_SCORES = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
    "num_return_sequences": 1,
    **dict.fromkeys(("min_p", "top_h", "cache_implementation", "prompt_lookup_num_tokens")),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0.0),
    **dict.fromkeys(("use_cache", "return_dict_in_generate"), True),
}
_ENDLESS = 1 << 30


class _Call:
    """One call of `generate`. It answers with scores, and at its end with its output or error."""

    def __init__(self, model: Any, tokens: list[int], cache: dict[str, Any]) -> None:
        self._choices: SimpleQueue[int | None] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()
        self._is_over = False
        threading.Thread(target=self._run, args=(model, tokens, cache), daemon=True).start()

    def _run(self, model: Any, tokens: list[int], cache: dict[str, Any]) -> None:
        try:
            with torch.inference_mode():
                ids = torch.tensor([tokens])
                result = model.generate(
                    input_ids=ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=_ENDLESS,
                    logits_processor=[self._hand_over],
                    stopping_criteria=[lambda *_, **__: torch.tensor([self._is_over])],
                    **_ONLY_SCORES | cache,
                )
        except Exception as error:
            result = error
        self._results.put(result)

    def _hand_over(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._results.put(scores[0])
        self._is_over = (token := self._choices.get()) is None
        return torch.zeros_like(scores).index_fill_(1, torch.tensor([token or 0]), 1)

    def choose(self, token: int | None) -> None:
        """None ends the call."""
        self._choices.put(token)

    def result(self) -> Any:
        if isinstance(result := self._results.get(), Exception):
            raise result
        return result


def _layers(cache: Any) -> list[Any]:
    """Those of a cache that holds only keys and values. No other takes several tokens at once."""
    is_plain = type(cache) is DynamicCache and all(
        isinstance(x, DynamicLayer) for x in cache.layers
    )
    return cache.layers if is_plain else []


class Sequence:
    """Stands in for a `Cache`. Its tokens are computed when their logits are first wanted."""

    batch, saved, needs_saving = 1, (), False

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.call: _Call | None = None
        self.cache: dict[str, Any] = {}  # transformers', under its keyword, between two calls

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def is_torn(self) -> bool:
        return False

    @property
    def nbytes(self) -> int:
        layers = (layer for cache in self.cache.values() for layer in cache.layers)
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)

    def rest(self) -> None:
        """End the call, and keep its cache if that can be used again."""
        if call := self.call:
            self.call = None
            call.choose(None)
            output = call.result()
            name = "cache" if "cache" in output else "past_key_values"  # it may have both
            self.cache = {name: output[name]} if _layers(output.get(name)) else {}

    def __del__(self) -> None:
        if self.call:
            self.call.choose(None)

    def nearest(self, length: int) -> int:
        for cache in self.cache.values():
            windows = (layer.sliding_window for layer in cache.layers if layer.is_sliding)
            is_whole = cache.get_seq_length() == self.length
            if is_whole and (length == self.length or all(self.length < w for w in windows)):
                return length
        return 0

    def crop(self, length: int) -> None:
        self.rest()
        if not length:
            self.cache = {}
        with torch.inference_mode():
            for cache in self.cache.values() if length < self.length else ():
                cache.crop(length - self.length)
        del self.tokens[length:]

    def fork(self, length: int) -> "Sequence":
        """It starts again if the model has put something in its cache that cannot be copied."""
        other = Sequence()
        with suppress(TypeError, RuntimeError), torch.inference_mode():
            other.cache, other.tokens = copy.deepcopy(self.cache), [*self.tokens]
        other.crop(min(length, other.length))
        return other


class Modules:
    def __init__(self, model: Any) -> None:
        self.model, self.vocabulary = model, len(model.get_input_embeddings().weight)

    def new_cache(self) -> Sequence:
        return Sequence()

    def _logits(self, ids: list[int], sequence: Sequence) -> Tensor:
        call, sequence.call = sequence.call, None  # so that an error or an interrupt drops it
        if call:
            call.choose(*ids)
        else:
            call, sequence.cache = _Call(self.model, sequence.tokens + ids, sequence.cache), {}
        try:
            return call.result()
        except BaseException:
            call.choose(None)
            call = None
            raise
        finally:
            sequence.call = call

    def step(self, feeds: list[Feed]) -> Tensor:
        logits = []
        for ids, cache, keep, _ in feeds:
            sequence: Any = cache
            logits += [self._logits(ids, sequence)] if keep else []
            sequence.tokens += ids
        return torch.stack(logits) if logits else torch.empty(0)
