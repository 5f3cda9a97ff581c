"""Handing our model to the server, which runs it in a process of its own."""

from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import GenerationConfig

from ._compat import ModelLoader


class Served(NamedTuple):
    """It is pickled, and `load` is called in the model's process."""

    name: str
    config: Any
    tokenizer: Any
    positions: int | None
    load: Callable[[], Any]


class Loader(ModelLoader):
    """Gives the one model, whatever name it is asked for."""

    def __init__(self, served: Served) -> None:
        super().__init__(device="cpu")
        self._served = served

    def load_config(self, model_id: str) -> tuple[Any, Any]:
        # With an empty one, what a request leaves unset follows the loaded model's own.
        return self._served.config, GenerationConfig()

    def load_processor(self, model_id: str) -> Any:
        return self._served.tokenizer

    def load_model_and_processor(self, model_id: str, on_progress: Any = None) -> tuple[Any, Any]:
        return self._served.load(), self._served.tokenizer
