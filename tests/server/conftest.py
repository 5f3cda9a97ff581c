from functools import partial

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from numbakern.engine.markup import HERMES, THOUGHTS
from synthetic.chat import marked_engine, row, user
from tests.server.support import MODEL, served


@pytest.fixture(scope="module")
def engine():
    return marked_engine(HERMES, row(THOUGHTS, "</think>"))


@pytest.fixture(scope="module")
def client(engine):
    with served(engine) as client:
        yield client


@pytest.fixture
def say(engine):
    engine.parrot.say("One two three")
    return engine.parrot.say


@pytest.fixture
def read(engine, monkeypatch):
    """The texts of the prompts that the engine has been given."""
    texts, submit = [], engine.submit

    def spy(request, *more):
        texts.append(engine.tokenizer.decode(request.prompt.tokens, False))
        return submit(request, *more)

    monkeypatch.setattr(engine, "submit", spy)
    return texts


@pytest.fixture(params=["whole", "streamed"])
def chat(client, say, request):
    """A stream is put together by OpenAI's client."""
    ask = partial(client.chat.completions.create, model=MODEL, messages=[user()])

    def streamed(**options):
        state = ChatCompletionStreamState()
        for chunk in ask(stream=True, stream_options={"include_usage": True}, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask if request.param == "whole" else streamed
