"""Errors in OpenAI's form, since its client shows no other message."""

import json
import logging
import re
from collections.abc import Collection
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ..engine.request import ContextError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_REMEDIES = {
    "extra_forbidden": "this server has no such field; leave it out",
    "missing": "it is missing; give it",
    "json_invalid": "it is not valid JSON",
}


def encoded(value: Any) -> str:
    """In ASCII, which can carry even half a character."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


class Refusal(Exception):
    def __init__(
        self, message: str, status: int = 400, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "invalid_request_error")
        self.status = status
        self.fields = {"message": message, "type": kind, "param": param, "code": code}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return Response(encoded({"error": self.fields}), self.status, headers, "application/json")


def _of_field(error: RequestValidationError) -> Refusal:
    first = error.errors()[0]
    steps = () if first["type"] == "json_invalid" else first["loc"][1:]
    param = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps).lstrip(".")
    reason = _REMEDIES.get(first["type"], first["msg"].removeprefix("Value error, "))
    return Refusal(f"{param or 'the request'}: {reason}", param=param or None)


def of_request(error: Exception, fields: Collection[str] = ()) -> Refusal:
    """For an error that came before anything was computed. Its message may name one of `fields`."""
    match error:
        case Refusal():
            return error
        case RequestValidationError():
            return _of_field(error)
        case HTTPException():
            return Refusal(str(error.detail), error.status_code)
        case ContextError():
            return Refusal(str(error), code="context_length_exceeded")
        case RecursionError():
            return Refusal("the request is nested too deeply; flatten it")
        case ValueError() | TypeError():
            paths = re.finditer(r"(\w+)(?:\[\d+\]|\.\w+)*", str(error))
            return Refusal(str(error), param=next((p[0] for p in paths if p[1] in fields), None))
    return of_server(error)


def of_server(error: Exception) -> Refusal:
    logging.getLogger("uvicorn.error").error("a request failed", exc_info=error)
    return Refusal(f"the answer failed: {type(error).__name__}: {error}", 500)
