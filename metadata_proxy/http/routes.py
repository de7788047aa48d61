"""A WSGI app made of a few exact routes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import webob

Handler = Callable[[webob.Request], webob.Response]


def json_reply(content: object, status: int = 200) -> webob.Response:
    return webob.Response(json_body=content, status=status)


class Routes:
    """Keys are a method and a path, as in "GET /livez". GET includes HEAD."""

    def __init__(self, handlers: Mapping[str, Handler]) -> None:
        self._handlers = handlers

    def __call__(self, environ: dict[str, Any], start: Callable[..., Any]) -> Iterable[bytes]:
        method, path = environ["REQUEST_METHOD"].replace("HEAD", "GET"), environ["PATH_INFO"]
        allowed = [key.split()[0] for key in self._handlers if key.split()[1] == path]
        if method in allowed:
            response = self._handlers[f"{method} {path}"](webob.Request(environ))
        elif allowed:
            response = json_reply({"error": "method not allowed"}, 405)
            response.allow = allowed
        else:
            response = json_reply({"error": "no such route"}, 404)
        # The server drops the body of a HEAD itself, and needs it to state the length.
        start(response.status, response.headerlist)
        return [response.body]
