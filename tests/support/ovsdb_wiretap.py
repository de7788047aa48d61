"""A proxy in front of an OVSDB server, which records what passes and can delay it."""

import contextlib
import json
import socket
import socketserver
import struct
import threading
from dataclasses import dataclass, field


@dataclass
class Conversation:
    """One connection. `pid` is the client's, if it came through a unix socket."""

    pid: int
    sent: bytearray = field(default_factory=bytearray)
    received: bytearray = field(default_factory=bytearray)

    def requests(self, *methods):
        """The parameters of the client's requests with these methods."""
        text, at, found = self.sent.decode(), 0, []
        with contextlib.suppress(ValueError):
            while True:
                message, at = json.JSONDecoder().raw_decode(text, at)
                found += [message["params"]] if message.get("method") in methods else []
        return found

    def operations(self, kind):
        return [op for _, *ops in self.requests("transact") for op in ops if op["op"] == kind]

    def conditions(self):
        """The latest `where` of each monitored table."""
        changes = self.requests("monitor_cond_since", "monitor_cond_change")
        return {table: each.get("where") for c in changes for table, [each] in c[2].items()}


class _Tapped(socketserver.BaseRequestHandler):
    def handle(self):
        wiretap = self.server.wiretap
        credentials = self.request.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        conversation = Conversation(struct.unpack("3i", credentials)[0])
        wiretap.conversations.append(conversation)

        def note_request(data):
            wiretap.closed.wait(wiretap.delay(conversation, data))
            conversation.sent += data

        with contextlib.suppress(OSError), wiretap.connect() as server:
            arguments = server, self.request, conversation.received.extend
            (back := threading.Thread(target=_copy, args=arguments, daemon=True)).start()
            _copy(self.request, server, note_request)
            back.join()


def _copy(source, sink, note):
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            note(data)
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class Wiretap(contextlib.AbstractContextManager):
    """Leads to a site's southbound server: to its unix socket, or else to its `server_port`.

    The agent connects to `remote`, which with `tcp` is `port` on the chassis's loopback.
    `delay(conversation, data)` gives the seconds for which the client's data is held back.
    """

    def __init__(self, site, *, tcp=False, server_port=None):
        self._central, self._server_port = site.central, server_port
        self.conversations, self.closed = [], threading.Event()
        self.delay = lambda conversation, data: 0
        if tcp:
            with site.host.inside():
                self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Tapped)
            self.port = self._server.server_address[1]
            self.remote = f"tcp:127.0.0.1:{self.port}"
        else:
            path = str(site.folder / "wiretap.sock")
            self._server = socketserver.ThreadingUnixStreamServer(path, _Tapped)
            self.remote = f"unix:{path}"
        self._server.wiretap, self._server.daemon_threads = self, True
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()

    def connect(self):
        if self._server_port:
            with self._central.namespace.inside():
                return socket.create_connection(("127.0.0.1", self._server_port))
        with contextlib.ExitStack() as undo:
            server = undo.enter_context(socket.socket(socket.AF_UNIX))
            server.connect(self._central.southbound.removeprefix("unix:"))
            undo.pop_all()
        return server

    def monitors(self):
        """The conversations that monitor rows, unlike those of a readiness probe."""
        return [each for each in self.conversations if each.conditions()]

    def of(self, process):
        """The process's latest monitoring conversation."""
        return [each for each in self.monitors() if each.pid == process.pid][-1]
