"""A stand-in for Nova's metadata API, on loopback, with kept-alive HTTP/1.1 connections.

Like Nova, it serves an instance only when the signature and the project are right.
"""

import contextlib
import hmac
import json
import socket
import threading
import uuid
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

_IDENTITY_HEADERS = ("X-Instance-ID", "X-Tenant-ID", "X-Instance-ID-Signature")
_MAX_PASSWORD_BYTES = 1020


@dataclass
class DemoInstance:
    name: str
    user_data: bytes | None = None
    password: bytes = b""
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    project_id: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass(frozen=True)
class DemoRequest:
    method: str
    target: str
    headers: Message
    body: bytes


@dataclass(frozen=True)
class DemoReply:
    status: int
    body: bytes = b""
    content_type: str = "text/plain; charset=UTF-8"


def _document(instance: DemoInstance, request: DemoRequest) -> DemoReply:
    match request.target.partition("?")[0].strip("/").split("/"):
        case ["openstack"]:
            return DemoReply(200, b"2018-08-27\nlatest")
        case ["openstack", _, "meta_data.json"]:
            data = {"uuid": instance.id, "name": instance.name, "project_id": instance.project_id}
            return DemoReply(200, json.dumps(data).encode(), "application/json")
        case ["openstack", _, "user_data"] if instance.user_data is not None:
            return DemoReply(200, instance.user_data)
        case ["openstack", _, "password"]:
            return _password(instance, request)
    return DemoReply(404, b"Not Found")


def _password(instance: DemoInstance, request: DemoRequest) -> DemoReply:
    if request.method == "GET":
        return DemoReply(200, instance.password)
    if request.method != "POST" or len(request.body) > _MAX_PASSWORD_BYTES:
        return DemoReply(400, b"Bad Request")
    if instance.password:
        return DemoReply(409, b"Conflict")
    instance.password = request.body
    return DemoReply(200)


class DemoNovaHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "DemoNova"

    def serve(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.respond(DemoRequest(self.command, self.path, self.headers, body))

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def respond(self, request: DemoRequest) -> None:
        reply = self.server.answer(request)
        self.send_response(reply.status)
        self.send_header("Content-Type", reply.content_type)
        self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        if request.method != "HEAD":
            self.wfile.write(reply.body)

    def handle(self) -> None:
        # A killed worker resets its connections.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass


class DemoNova(ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN

    def __init__(self, secret: str, handler: type[DemoNovaHandler] = DemoNovaHandler) -> None:
        super().__init__(("127.0.0.1", 0), handler)
        self.secret = secret
        self.instances: dict[str, DemoInstance] = {}

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self) -> None:
        self.shutdown()
        self.server_close()

    def add_instance(self, name: str, user_data: bytes | None = None) -> DemoInstance:
        instance = DemoInstance(name, user_data)
        self.instances[instance.id] = instance
        return instance

    def signature(self, instance_id: str) -> str:
        return hmac.new(self.secret.encode(), instance_id.encode(), "sha256").hexdigest()

    def answer(self, request: DemoRequest) -> DemoReply:
        if request.target == "/":
            return DemoReply(200, b"2009-04-04\nlatest")
        instance_id, project_id, signature = (request.headers[name] for name in _IDENTITY_HEADERS)
        if instance_id is None or project_id is None or signature is None:
            return DemoReply(400, b"Bad Request")
        if not hmac.compare_digest(signature.encode(), self.signature(instance_id).encode()):
            return DemoReply(403, b"Forbidden")
        instance = self.instances.get(instance_id)
        if instance is None or instance.project_id != project_id:
            return DemoReply(404, b"Not Found")
        return _document(instance, request)
