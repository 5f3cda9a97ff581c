"""One request and its reply, whole or streamed. Each route says how to write the two."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ..engine import Answer, Engine
from ..engine.choosing import Logprob
from ..engine.reading import Part
from ..engine.request import Request
from . import errors
from .fields import Body
from .worker import QUIET_SECONDS, Worker

Json = dict[str, Any]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_NEVER = -9999.0  # OpenAI's logprob for what JSON cannot spell


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Exchange:
    """Its methods return a stream's events. A whole reply goes through them too."""

    def __init__(self, body: Body, engine: Engine, model: str, places: int) -> None:
        self.engine, self.model, self.places = engine, model, places
        self.is_streamed, self.created = body.stream, int(time.time())
        self.fields = body.model_fields_set - {"model"}  # which messages use as a plain word

    def requests(self) -> list[Request]:
        raise NotImplementedError

    def opening(self) -> Iterable[Json]:
        return ()

    def part(self, index: int, part: Part, logprobs: list[Logprob]) -> Iterable[Json]:
        raise NotImplementedError

    def end(self, index: int, answer: Answer) -> Iterable[Json]:
        return ()

    def closing(self, answers: list[Answer]) -> Iterable[Json]:
        raise NotImplementedError

    def failure(self, refusal: errors.Refusal) -> Json:
        return {"error": refusal.fields}

    def whole(self, answers: list[Answer]) -> Json:
        raise NotImplementedError

    def scored(self, token: int, logprob: float) -> Json:
        data = self.engine.tokenizer.spell(token)
        text = data.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, _NEVER), "bytes": [*data]}

    def listed(self, logprobs: list[Logprob]) -> list[Json]:
        return [
            self.scored(token, logprob) | {"top_logprobs": [self.scored(*each) for each in top]}
            for token, logprob, top in logprobs
        ]


def _framed(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {errors.encoded(event)}\n\n"


class Reply(Response):
    """It holds its places in the queue until it has been sent, or its client has left."""

    def __init__(self, exchange: Exchange, worker: Worker) -> None:
        super().__init__()
        self._exchange, self._worker = exchange, worker
        self._answers: dict[int, Answer] = {}

    async def _events(self, requests: list[Request]) -> AsyncGenerator[list[Json], None]:
        exchange, answers = self._exchange, self._answers
        yield [*exchange.opening()]
        async with aclosing(self._worker.follow(requests, exchange.is_streamed)) as news:
            async for streams in news:
                events: list[Json] = []
                for index, stream in enumerate(streams):
                    has_ended = stream.has_ended  # before its last parts are taken
                    for part in stream.ready():
                        events += exchange.part(index, part, stream.logprobs(part))
                    if has_ended and index not in answers:
                        answers[index] = stream.result()
                        events += exchange.end(index, answers[index])
                yield events
                if len(answers) == len(streams):
                    break
        yield [*exchange.closing(self._in_order())]

    def _in_order(self) -> list[Answer]:
        return [self._answers[index] for index in range(len(self._answers))]

    async def _stream(self, events: AsyncGenerator[list[Json], None], send: Send) -> None:
        async def write(text: str, has_more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": has_more})

        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        last = time.monotonic()
        try:
            async for some in events:
                if some or time.monotonic() - last > QUIET_SECONDS / 2:
                    await write("".join(map(_framed, some)) or ": waiting\n\n")
                    last = time.monotonic()
        except Exception as error:
            await write(_framed(self._exchange.failure(errors.of_server(error))))
        await write("data: [DONE]\n\n", has_more=False)

    async def _whole(self, events: AsyncGenerator[list[Json], None]) -> Response:
        try:
            async for _ in events:
                pass
            body = errors.encoded(self._exchange.whole(self._in_order()))
        except Exception as error:
            return errors.of_server(error).response()
        return Response(body, media_type="application/json")

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._worker.places(self._exchange.places):
                requests = await asyncio.to_thread(self._exchange.requests)
                async with aclosing(self._events(requests)) as events:
                    if self._exchange.is_streamed:
                        return await self._stream(events, send)
                    response = await self._whole(events)
        except Exception as error:
            response = errors.of_request(error, self._exchange.fields).response()
        await response(scope, receive, send)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [*map(asyncio.create_task, (self._answer(scope, receive, send), departure()))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # the server is stopping, and its patience has run out
            pass
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
