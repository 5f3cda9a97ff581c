"""Putting the server together, and running it."""

import ipaddress
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import uvicorn
from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ..engine import Engine
from . import errors
from .chat import Chat, ChatBody
from .completions import Completion, CompletionBody
from .exchange import Json, Reply
from .guard import Guard
from .items import ResponseBody
from .responses import Responding
from .worker import Worker

GRACE_SECONDS = 5  # for open requests, once a signal has come


class Settings(NamedTuple):
    name: str  # by which requests ask for the model
    api_key: str | None = None
    origins: Sequence[str] = ()  # of the web pages that may use the server
    max_queue: int = 256  # answers that may wait, beyond those that are being computed


def _routes(worker: Worker, name: str) -> FastAPI:
    app, engine = FastAPI(openapi_url=None), worker.engine
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "numbakern"}
    card |= {"max_model_len": engine.context}

    def served(asked: str | None) -> str:
        if asked not in (None, name):
            message = f"model is {asked!r:.200}, but this server has only {name!r}; ask for that"
            raise errors.Refusal(message, 404, "model_not_found", "model")
        return name

    async def refuse(_: Any, error: Exception) -> Response:
        return errors.of_request(error).response()

    for kind in (errors.Refusal, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, refuse)

    @app.post("/v1/chat/completions")
    async def chat(body: ChatBody) -> Response:
        return Reply(Chat(body, engine, served(body.model)), worker)

    @app.post("/v1/completions")
    async def complete(body: CompletionBody) -> Response:
        return Reply(Completion(body, engine, served(body.model)), worker)

    @app.post("/v1/responses")
    async def respond(body: ResponseBody) -> Response:
        return Reply(Responding(body, engine, served(body.model)), worker)

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> Json:
        served(asked)
        return card

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "open_answers": worker.taken}

    return app


class Server(uvicorn.Server):
    """`answer` runs until a signal comes, or `should_exit` is set."""

    def __init__(self, engine: Engine, settings: Settings, listener: socket.socket) -> None:
        self._worker, self._listener = Worker(engine, settings.max_queue), listener
        # Connections inherit it. Without it, a small write may wait 40 ms for the last one's ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        is_local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        app: Any = Guard(
            _routes(self._worker, settings.name),
            settings.api_key,
            settings.origins,
            checks_host=is_local and not settings.api_key,
        )
        if settings.origins:
            app = CORSMiddleware(app, settings.origins, ("GET", "POST"), allow_headers=["*"])
        options: Json = {"ws": "none", "lifespan": "off", "log_level": "warning"}
        super().__init__(uvicorn.Config(app, timeout_graceful_shutdown=GRACE_SECONDS, **options))

    def answer(self) -> None:
        has_failed = False

        def stop() -> None:
            nonlocal has_failed
            has_failed, self.should_exit = not self.should_exit, True

        with self._worker.running(on_end=stop):
            self.run([self._listener])
        if has_failed:
            raise RuntimeError("the engine's thread has ended; check that memory suffices")


def serve(
    engine: Engine, settings: Settings, listener: socket.socket, on_ready: Callable[[], None]
) -> None:
    engine.tokenizer.prepare()  # or it would stall every answer in the middle of some request
    server = Server(engine, settings, listener)
    on_ready()
    server.answer()
