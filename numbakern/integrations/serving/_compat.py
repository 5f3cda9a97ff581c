"""The parts of `transformers serve` that we build on. None of them is a public interface."""

from collections.abc import Callable
from typing import Any

try:
    import fastapi  # noqa: F401
    import openai  # noqa: F401
    import uvicorn  # noqa: F401
    from transformers.cli.serving.chat_completion import ChatCompletionHandler
    from transformers.cli.serving.completion import CompletionHandler
    from transformers.cli.serving.model_manager import ModelLoader, ModelManager
    from transformers.cli.serving.server import build_server
    from transformers.cli.serving.utils import GenerationState
except ImportError as error:
    raise ImportError(
        "serving needs transformers 5.27 or later, fastapi, openai and uvicorn; "
        "run: pip install 'transformers>=5.27,<6' gguf fastapi openai uvicorn"
    ) from error

__all__ = [
    "Adjusting",
    "ChatCompletionHandler",
    "CompletionHandler",
    "GenerationState",
    "ModelLoader",
    "ModelManager",
    "build_server",
]


class Adjusting:
    """Mixed into a handler, it calls `adjust` between tokenizing a request and answering it."""

    adjust: Callable[[Any, list[int], dict[str, Any]], None]

    def _check_prompt_length(self, engine: Any, inputs: Any) -> None:
        """Left to `adjust`, since the server's own message names a flag that we do not have."""

    def _streaming(self, request: str, engine: Any, inputs: Any, options: Any, *rest: Any) -> Any:
        self.adjust(engine, inputs["input_ids"][0].tolist(), options)
        return super()._streaming(request, engine, inputs, options, *rest)  # type: ignore[misc]

    def _non_streaming(
        self, request: str, engine: Any, inputs: Any, options: Any, *rest: Any, **named: Any
    ) -> Any:
        self.adjust(engine, inputs["input_ids"][0].tolist(), options)
        return super()._non_streaming(request, engine, inputs, options, *rest, **named)  # type: ignore[misc]
