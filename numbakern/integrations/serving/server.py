"""Putting the server together, and running it."""

import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from fastapi.responses import JSONResponse

from ._compat import GenerationState, ModelManager, build_server
from .handlers import Chats, Completions
from .loader import Loader, Served

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/models", "/health")
MAX_BODY_BYTES = 4 << 20  # about a million tokens


def _refusal(message: str, status: int = 400) -> JSONResponse:
    """In OpenAI's form, since its client shows no other message."""
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, status)


def _limited(app: Any) -> Any:
    """The same application, but it refuses a large body before reading it."""

    async def limited(scope: Any, receive: Any, send: Any) -> None:
        headers, answer = dict(scope.get("headers", ())), app
        if b"transfer-encoding" in headers:
            answer = _refusal("the request needs a Content-Length", 411)
        elif int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            answer = _refusal(f"the request is over {MAX_BODY_BYTES >> 20} MiB; shorten it", 413)
        await answer(scope, receive, send)

    return limited


def serve(served: Served, listener: socket.socket, on_loaded: Callable[[], None]) -> None:
    """Load the model, and answer requests until a signal comes or the model's process ends."""
    state = GenerationState(max_model_len=served.positions)
    manager = ModelManager(Loader(served), state, force_model=served.name)
    app = build_server(
        manager,
        Chats(manager, state),
        completion_handler=Completions(manager, state),
        response_handler=None,
        transcription_handler=None,
        systemone_handler=None,
    )
    app.router.routes[:] = [route for route in app.router.routes if route.path in ROUTES]
    app.add_exception_handler(ValueError, lambda _, error: _refusal(str(error)))

    async def stop_without_a_model() -> None:
        server.should_exit |= manager.is_dead

    config = uvicorn.Config(
        _limited(app),
        log_level="warning",
        callback_notify=stop_without_a_model,
        timeout_notify=1,
        timeout_graceful_shutdown=5,
    )
    server = uvicorn.Server(config)
    on_loaded()
    server.run(sockets=[listener])
    if manager.is_dead:
        raise RuntimeError("the model's process ended; check that memory suffices, and start again")
