"""Who may use the server, and how much a request may bring."""

import hmac
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import Refusal

MAX_BODY_BYTES = 4 << 20  # about a million tokens
_TOO_LARGE = f"the request is over {MAX_BODY_BYTES >> 20} MiB; shorten it"


def _is_own_name(host: str) -> bool:
    """Whether no stranger's DNS can have made that name lead here."""
    name = (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower()
    try:
        return bool(ipaddress.ip_address(name))
    except ValueError:
        return name in ("", "localhost") or name.endswith((".localhost", ".internal"))


@dataclass(frozen=True)
class Guard:
    """A browser names the page behind a request in its Origin header. Other clients send none."""

    app: ASGIApp
    api_key: str | None
    origins: Collection[str]
    checks_host: bool

    def _refusal(self, scope: Scope) -> Refusal | None:
        headers = Headers(scope=scope)
        if (origin := headers.get("origin")) is not None and not {origin, "*"} & {*self.origins}:
            return Refusal(f"pages from {origin} may not use this server; see --allow-origin", 403)
        if self.checks_host and not _is_own_name(host := headers.get("host", "")):
            return Refusal(f"to be reached as {host}, the server needs an --api-key", 403)
        if self.api_key and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.encode("latin-1"), self.api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
                return Refusal(message, 401, "invalid_api_key")
        if scope["method"] == "POST" and "json" not in headers.get("content-type", "").lower():
            return Refusal("the request needs Content-Type: application/json", 415)
        is_large = int(headers.get("content-length", 0)) > MAX_BODY_BYTES
        return Refusal(_TOO_LARGE, 413) if is_large else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > MAX_BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)  # it came in chunks, with no length
            return message

        refusal = self._refusal(scope)
        await (refusal.response() if refusal else self.app)(scope, counted, send)
