"""The demo's stand-in Nova, made to record its requests and to fail on demand."""

import contextlib
import socket

from metadata_proxy.demo import nova
from tests.support.held_replies import HeldReplies


class Handler(nova.DemoNovaHandler):
    def setup(self):
        if tls := self.server.tls:
            self.request = tls.wrap_socket(self.request, server_side=True)
        self.server.connections.add(self.request)
        super().setup()

    def finish(self):
        self.server.connections.discard(self.request)
        super().finish()
        self.request.close()

    def respond(self, request):
        self.server.seen.append((self.client_address, request))
        fault = self.server.faults.get(request.headers["X-Instance-ID"])
        reply = fault(request) if fault else None
        if reply is None:
            super().respond(request)
        else:
            self.wfile.write(reply)
            self.close_connection = True


class Nova(nova.DemoNova):
    """`faults[instance id](request)` returns None to carry on, or bytes to send before closing."""

    def __init__(self, secret):
        super().__init__(secret, Handler)
        self.tls = None
        self.seen = []
        self.faults = {}
        self.connections = set()

    def handle_error(self, request, client_address):
        pass  # Refused handshakes are expected.

    def requests_of(self, instance):
        return [seen for _, seen in self.seen if seen.headers["X-Instance-ID"] == instance.id]

    def drop_connections(self):
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def holding(self, instance):
        """Delay this instance's replies until the block ends."""
        held = HeldReplies()
        self.faults[instance.id] = held.hold
        try:
            yield held
        finally:
            held.release()

    @contextlib.contextmanager
    def outage(self):
        """Refuse connections. The port stays bound, so no other test can be given it."""
        self.shutdown()
        placeholder = socket.socket()
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.close()
        placeholder.bind(self.server_address)
        self.socket = placeholder
        self.drop_connections()
        try:
            yield
        finally:
            self.server_activate()
            self.start()


def raw_reply(status, body=b"", headers=""):
    head = f"HTTP/1.1 {status} Reason\r\nContent-Length: {len(body)}\r\nConnection: close\r\n"
    return f"{head}{headers}\r\n".encode() + body
