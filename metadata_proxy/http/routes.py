"""A WSGI app made of a few exact routes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import webob

Handler = Callable[[webob.Request], webob.Response]


def json_reply(content: object, status: int = 200) -> webob.Response:
    return webob.Response(json_body=content, status=status)


class Routes:
    """Dispatches on keys such as "GET /livez". A GET handler also serves HEAD."""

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
        # Return the body even for HEAD: the server needs it for Content-Length, and then drops it.
        start(response.status, response.headerlist)
        return [response.body]
