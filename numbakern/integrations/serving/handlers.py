"""transformers' two handlers, with requests checked and answers kept within the context."""

from typing import Any

from jinja2 import TemplateError

from . import requests
from ._compat import Adjusting, ChatCompletionHandler, CompletionHandler


class _Fitting(Adjusting):
    generation_state: Any

    def adjust(self, engine: Any, tokens: list[int], options: dict[str, Any]) -> None:
        if not tokens:
            raise ValueError("the prompt has no tokens; give the model some text")
        if positions := self.generation_state.context_length(engine.model_config):
            options["max_new_tokens"] = min(options["max_new_tokens"], positions - len(tokens))


class Completions(_Fitting, CompletionHandler):
    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        return await super().handle_request(requests.checked(requests.Completion, body), request_id)


class Chats(_Fitting, ChatCompletionHandler):
    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        body = requests.checked(requests.Chat, body)
        if not self.model_manager.get_engine(body.get("model")).processor.chat_template:
            raise ValueError("this model has no chat template; use /v1/completions")
        try:
            return await super().handle_request(body, request_id)
        except TemplateError as error:
            raise ValueError(f"the model's chat template refuses these messages: {error}") from None
