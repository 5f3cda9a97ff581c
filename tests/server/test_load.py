"""A full queue, clients that leave, failures, and memory."""

import gc
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from numbakern.server import exchange, worker
from synthetic.chat import parrot_engine, user
from tests.server.support import MODEL, fetched, opened, served, wait_until

CHAT = "/v1/chat/completions"


def open_answers(client):
    return json.loads(fetched(client, "/health").text)["open_answers"]


def ask(client, text="Hi", **options):
    return client.chat.completions.create(model=MODEL, messages=[user(text)], **options)


@pytest.fixture
def engine():
    engine = parrot_engine(max_sequences=2)
    engine.parrot.say("One two three")
    return engine


@pytest.fixture
def gate(engine):
    """No step ends before it is set."""
    engine.parrot.before_step = lambda _: gate.wait(20) or gate.set()  # so that a failure ends
    return (gate := threading.Event())


def test_a_full_queue_gets_429_and_those_in_it_their_answers(engine, gate):
    with served(engine, max_queue=1) as client, ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(ask, client) for _ in range(3)]
        wait_until(lambda: open_answers(client) == 3)
        with pytest.raises(openai.RateLimitError) as refusal:
            ask(client, stream=True)
        gate.set()
        assert refusal.value.response.headers["retry-after"]
        assert {each.result().choices[0].message.content for each in answers} == {"One two three"}
        with pytest.raises(openai.BadRequestError, match="has 3 places"):
            ask(client, n=4)
        assert len(ask(client, n=3).choices) == 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(engine, gate, stream):
    scheduler = engine.scheduler
    with served(engine) as client:
        with closing(opened(client, CHAT, {"messages": [user()], "stream": stream, "n": 3})):
            wait_until(lambda: len(scheduler.running) + len(scheduler.waiting) == 3)
            sequences = [*scheduler.running, *scheduler.waiting]
        wait_until(lambda: open_answers(client) == 0)
        gate.set()
        wait_until(lambda: all(sequence.finish_reason for sequence in sequences))
    assert all(each.finish_reason == "cancelled" and each.answered <= 1 for each in sequences)


def test_a_stream_sends_a_token_before_the_next_is_computed(engine, gate):
    engine.parrot.before_step = lambda feeds: len(feeds[0].ids) > 1 or gate.wait(60)
    with served(engine) as client:
        chunks = ask(client, stream=True)
        assert next(text for chunk in chunks if (text := chunk.choices[0].delta.content)) == "One"
        assert engine.scheduler.running[0].answered == 1
        gate.set()
        chunks.close()


def test_a_quiet_stream_shows_that_it_is_alive(engine, gate, monkeypatch):
    for module in (worker, exchange):
        monkeypatch.setattr(module, "QUIET_SECONDS", 0.01)
    body = {"messages": [user()], "stream": True}
    with served(engine) as client, closing(opened(client, CHAT, body)) as connection:
        assert b": waiting\n" in connection.getresponse()
        gate.set()


def test_an_answer_that_fails_is_reported_and_harms_no_other(engine):
    (bad,) = engine.tokenizer.encode("!")
    engine.parrot.before_step = lambda feeds: [1 / (bad not in feed.ids) for feed in feeds]
    with served(engine) as client:
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            ask(client, "!")
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            [*ask(client, "!", stream=True)]
        last = [*client.responses.create(model=MODEL, input="!", stream=True)][-1]
        assert (last.type, last.response.error.code) == ("response.failed", "server_error")
        assert ask(client).choices[0].message.content == "One two three"
        assert open_answers(client) == 0


@pytest.mark.long
def test_memory_is_flat_over_thousands_of_requests(engine):
    def blocks_after(numbers):
        for number in numbers:
            body = {"messages": [user(f"{number}")], "stream": number % 2 == 0}
            if number % 5:
                fetched(client, CHAT, body | {"top_p": number % 3})  # of which 2 is refused
            else:
                opened(client, CHAT, body).close()
        wait_until(lambda: open_answers(client) == 0)
        gc.collect()
        return sys.getallocatedblocks()

    with served(engine) as client:
        before = blocks_after(range(400))
        assert blocks_after(range(400, 2400)) - before < 1000
