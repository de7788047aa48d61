"""Call a WSGI app with a parsed request, and encode its response."""

import io
import random
import sys
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Literal
from urllib.parse import unquote

from metadata_proxy.http.fair_queue import QueueKey
from metadata_proxy.http.parsing import HttpRequest
from metadata_proxy.http.reply_budget import Reservation
from metadata_proxy.model.identity import Identity

WsgiApp = Callable[[dict[str, Any], Callable[..., Any]], Iterable[bytes]]
LimitName = Literal["connections", "queue", "reply_memory"]

# The key of the RequestState in the WSGI environ.
REQUEST_STATE = "metadata_proxy.request_state"


def _request_id() -> str:
    """A request ID. It is not secret, so `random` will do; Python reseeds that after a fork."""
    return f"req-{uuid.UUID(int=random.getrandbits(128), version=4)}"


@dataclass
class RequestState:
    """The state of one request. Times are time.monotonic(); `notes` go to the access log."""

    deadline: float
    queue_key: QueueKey
    peer: str = ""  # The client's address, or empty on a unix socket.
    arrived: float = field(default_factory=time.monotonic)
    id: str = field(default_factory=_request_id)
    request: HttpRequest | None = None
    notes: dict[str, str] = field(default_factory=dict)
    refused_by: LimitName | None = None
    # The app sets these once it has identified the guest. The server releases the reservation.
    identity: Identity | None = None
    reservation: Reservation | None = None


@dataclass(frozen=True)
class HttpResponse:
    status: int
    head: str
    body: bytes

    def encode(self, method: str) -> list[bytes]:
        """The head and the body, as separate buffers because joining them would copy the body."""
        head = f"{self.head}Content-Length: {len(self.body)}\r\nConnection: close\r\n\r\n"
        return [head.encode("latin-1"), b"" if method == "HEAD" else self.body]


def _answer(status: str, headers: Iterable[tuple[str, str]], body: bytes) -> HttpResponse:
    lines = [f"HTTP/1.1 {status}"]
    lines += [f"{name}: {value}" for name, value in headers if name.lower() != "content-length"]
    if any("\r" in line or "\n" in line for line in lines):
        raise ValueError("a header holds a line break")
    return HttpResponse(int(status[:3]), "\r\n".join([*lines, ""]), body)


def plain(status: int, text: str) -> HttpResponse:
    """A plain-text response that the server generates itself, without the app."""
    headers = [("Content-Type", "text/plain; charset=UTF-8")]
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        headers.append(("Retry-After", "1"))
    return _answer(f"{status} {HTTPStatus(status).phrase}", headers, f"{text}\n".encode())


def call(app: WsgiApp, request: HttpRequest, request_state: RequestState) -> HttpResponse:
    path, _, query = request.target.partition("?")
    environ: dict[str, Any] = {
        f"HTTP_{name.upper().replace('-', '_')}": value
        for name, value in request.headers.items()
        if name not in ("content-length", "content-type", "transfer-encoding")
    }
    environ |= {
        "REQUEST_METHOD": request.method,
        "RAW_URI": request.target,
        "SCRIPT_NAME": "",
        "PATH_INFO": unquote(path, "latin-1"),
        "QUERY_STRING": query,
        "CONTENT_TYPE": request.headers.get("content-type", ""),
        "CONTENT_LENGTH": str(len(request.body)),
        "SERVER_NAME": "localhost",
        "SERVER_PORT": "80",
        "SERVER_PROTOCOL": "HTTP/1.1",
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": "http",
        "wsgi.input": io.BytesIO(request.body),
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
        REQUEST_STATE: request_state,
    }
    started: list[Any] = []
    pieces: list[bytes] = []

    def start_response(status: str, headers: list[tuple[str, str]], _: object = None) -> object:
        started[:] = status, headers
        return pieces.append

    result = app(environ, start_response)
    try:
        pieces.extend(result)
    finally:
        if hasattr(result, "close"):
            result.close()
    return _answer(started[0], started[1], b"".join(pieces))
