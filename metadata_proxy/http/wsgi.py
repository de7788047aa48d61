"""Call a WSGI app with a parsed request, and encode its response.

An app that runs on the event loop must never block. Where it would, it returns an instruction in
place of its body, as an app does with nginx's X-Accel-Redirect, and the server does the waiting.
"""

import functools
import io
import random
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, Literal, NamedTuple
from urllib.parse import unquote

import webob

from metadata_proxy.http.fair_queue import QueueKey
from metadata_proxy.http.parsing import HttpRequest
from metadata_proxy.http.reply_budget import Reservation
from metadata_proxy.http.streaming import StreamedBody
from metadata_proxy.model.identity import Identity


@dataclass(slots=True)
class CallAgain:
    """An app's instruction: call me again, with the same environ, once this future has ended."""

    after: Future[Any]


@dataclass(slots=True)
class Relay:
    """An app's instruction: await this exchange with an upstream server, and send its response.

    The response's `app_iter` may be a StreamedBody.
    """

    response: Awaitable[webob.Response]


WsgiResult = Iterable[bytes] | CallAgain | Relay
WsgiApp = Callable[[dict[str, Any], Callable[..., Any]], WsgiResult]
LimitName = Literal["connections", "queue", "reply_memory"]

# The key of the RequestState in the WSGI environ.
REQUEST_STATE = "metadata_proxy.request_state"

_FIXED_ENVIRON = {
    "SCRIPT_NAME": "",
    "SERVER_NAME": "localhost",
    "SERVER_PORT": "80",
    "SERVER_PROTOCOL": "HTTP/1.1",
    "wsgi.version": (1, 0),
    "wsgi.url_scheme": "http",
    "wsgi.multithread": True,
    "wsgi.multiprocess": True,
    "wsgi.run_once": False,
}
_NOT_PREFIXED = frozenset({"content-length", "content-type", "transfer-encoding"})
_COMMON_HEADERS = """host user-agent accept accept-encoding connection x-forwarded-for
    x-neutron-network-id x-neutron-router-id"""
# A random UUID's version and variant bits (RFC 9562, section 5.4).
_UUID_MASK, _UUID_BITS = ~(0xF << 76 | 0b11 << 62), 4 << 76 | 0b10 << 62


def _request_id() -> str:
    """A request ID. It is not secret, so `random` will do; Python reseeds that after a fork."""
    text = (random.getrandbits(128) & _UUID_MASK | _UUID_BITS).to_bytes(16).hex()
    return f"req-{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"


@dataclass(slots=True)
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


class HttpResponse(NamedTuple):
    """`head` holds the status line and the headers, and ends with the empty line."""

    status: int
    head: bytes
    body: bytes | StreamedBody


def _answer(
    status: str, headers: Iterable[tuple[str, str]], body: bytes | StreamedBody
) -> HttpResponse:
    start = _start_of_head(status, *headers)
    head = b"%sContent-Length: %d\r\nConnection: close\r\n\r\n" % (start, len(body))
    return HttpResponse(int(status[:3]), head, body)


@functools.lru_cache(32)  # There are few statuses and content types.
def _start_of_head(status: str, *headers: tuple[str, str]) -> bytes:
    lines = [f"HTTP/1.1 {status}"]
    lines += [f"{name}: {value}" for name, value in headers if name.lower() != "content-length"]
    if any("\r" in line or "\n" in line for line in lines):
        raise ValueError("a header holds a line break")
    return "\r\n".join([*lines, ""]).encode("latin-1")


def plain(status: int, text: str) -> HttpResponse:
    """A plain-text response that the server generates itself, without the app."""
    headers = [("Content-Type", "text/plain; charset=UTF-8")]
    if status == HTTPStatus.SERVICE_UNAVAILABLE:
        headers.append(("Retry-After", "1"))
    return _answer(f"{status} {HTTPStatus(status).phrase}", headers, f"{text}\n".encode())


def from_webob(response: webob.Response) -> HttpResponse:
    body = response.app_iter
    body = body if isinstance(body, StreamedBody) else b"".join(body)
    return _answer(response.status, response.headerlist, body)


def _environ_key(name: str) -> str:
    return "HTTP_" + name.upper().replace("-", "_")


_COMMON_KEYS = {name: _environ_key(name) for name in _COMMON_HEADERS.split()}


def environ_of(request: HttpRequest, request_state: RequestState) -> dict[str, Any]:
    path, _, query = request.target.partition("?")
    environ: dict[str, Any] = _FIXED_ENVIRON.copy()
    for name, value in request.headers.items():
        if key := _COMMON_KEYS.get(name):
            environ[key] = value
        elif name not in _NOT_PREFIXED:
            environ[_environ_key(name)] = value
    environ["REQUEST_METHOD"] = request.method
    environ["RAW_URI"] = request.target
    environ["PATH_INFO"] = unquote(path, "latin-1") if "%" in path else path
    environ["QUERY_STRING"] = query
    environ["CONTENT_TYPE"] = request.headers.get("content-type", "")
    environ["CONTENT_LENGTH"] = str(len(request.body))
    environ["wsgi.input"] = io.BytesIO(request.body)
    environ["wsgi.errors"] = sys.stderr
    environ[REQUEST_STATE] = request_state
    return environ


def call(app: WsgiApp, environ: dict[str, Any]) -> HttpResponse | CallAgain | Relay:
    """Call the app once, and return its response or its instruction."""
    started: list[Any] = []
    pieces: list[bytes] = []

    def start_response(status: object, headers: object, _: object = None) -> object:
        started[:] = status, headers
        return pieces.append

    result = app(environ, start_response)
    if isinstance(result, (Relay, CallAgain)):
        return result
    try:
        pieces.extend(result)
    finally:
        if hasattr(result, "close"):
            result.close()
    return _answer(started[0], started[1], b"".join(pieces))
