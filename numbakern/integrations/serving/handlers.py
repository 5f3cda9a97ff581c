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
        for (token,) in options.get("sequence_bias", ()):
            if token >= (size := engine.model_config.get_text_config().vocab_size):
                raise ValueError(f"logit_bias has token {token}, but the model knows {size}")
        if positions := self.generation_state.context_length(engine.model_config):
            if len(tokens) >= positions:
                raise ValueError(
                    f"the prompt has {len(tokens)} tokens, but the model takes at most "
                    f"{positions} with the answer; shorten it"
                )
            options["max_new_tokens"] = min(options["max_new_tokens"], positions - len(tokens))


class Completions(_Fitting, CompletionHandler):
    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        return await super().handle_request(requests.checked(requests.Completion, body), request_id)


class Chats(_Fitting, ChatCompletionHandler):
    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        body = requests.checked(requests.Chat, body)
        tokenizer = self.model_manager.get_engine(body.get("model")).processor
        if not tokenizer.chat_template:
            raise ValueError("this model has no chat template; use /v1/completions")
        if "tools" in body and "tools" not in tokenizer.get_chat_template(tools=body["tools"]):
            raise ValueError("this model's chat template has no use for tools; leave them out")
        try:
            return await super().handle_request(body, request_id)
        except TemplateError as error:
            raise ValueError(f"the model's chat template refuses these messages: {error}") from None
