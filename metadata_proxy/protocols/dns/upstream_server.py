"""The sockets to one forwarder. Guests share them, so open queries need no descriptor each."""

import asyncio
import contextlib
import functools
import os
import random
import socket
from collections.abc import Callable
from typing import Protocol

from metadata_proxy.http.tcp import reset_on_close
from metadata_proxy.protocols.dns import packet
from metadata_proxy.protocols.dns.packet import DnsQuery

# A callback that receives the reply for the guest, or None if the server cannot be reached.
OnReply = Callable[[bytes | None], None]

# Source ports change often, so that a forger must guess the port as well as the id (RFC 5452).
_PORT_SECONDS, _QUERIES_PER_PORT = 0.1, 32
_RECEIVE_BUFFER_BYTES = 2**20
_MAX_QUERIES_PER_SOCKET = 2**15
_IDLE_SECONDS = 1
_IP_MTU_DISCOVER, _IPV6_MTU_DISCOVER, _PMTUDISC_DONT = 10, 23, 0


def _allow_fragments(shared: socket.socket) -> None:
    """Turn off path MTU discovery: an ICMP error for one long query would fail all the others."""
    shared.setsockopt(socket.IPPROTO_IP, _IP_MTU_DISCOVER, _PMTUDISC_DONT)
    if shared.family == socket.AF_INET6:
        shared.setsockopt(socket.IPPROTO_IPV6, _IPV6_MTU_DISCOVER, _PMTUDISC_DONT)


async def receive_exactly(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        if not (more := await asyncio.get_running_loop().sock_recv(connection, size - len(data))):
            raise EOFError
        data += more
    return bytes(data)


class SocketSource(Protocol):
    """Opens non-blocking sockets in the network namespace from which queries are forwarded."""

    def datagram(self, family: int) -> socket.socket:
        """Return an unconnected socket that has no port yet. Raises OSError."""

    def release(self, datagram: socket.socket) -> None: ...

    async def stream(self, family: int) -> socket.socket:
        """Raises OSError."""


class OwnNamespace:
    """Implements SocketSource."""

    def datagram(self, family: int) -> socket.socket:
        return socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

    def release(self, datagram: socket.socket) -> None:
        datagram.close()

    async def stream(self, family: int) -> socket.socket:
        return socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)


class _UdpSocket:
    """A connected socket. It calls `closed` once it is retired and no query waits on it."""

    def __init__(self, connected: socket.socket, closed: Callable[["_UdpSocket"], None]) -> None:
        self.socket, self._closed, self._loop = connected, closed, asyncio.get_running_loop()
        self._waiting: dict[bytes, tuple[DnsQuery, OnReply]] = {}
        self._sent, self.is_new = 0, True
        self._loop.add_reader(connected.fileno(), self._read)
        self._timer = self._loop.call_later(_PORT_SECONDS, self._retire)

    def send(self, query: DnsQuery, on_reply: OnReply) -> Callable[[], None]:
        if len(self._waiting) >= _MAX_QUERIES_PER_SOCKET:
            raise BlockingIOError
        while (query_id := os.urandom(2)) in self._waiting:
            pass
        try:
            self.socket.send(packet.outgoing(query, query_id))
        except ConnectionError:
            self._fail()  # This was the ICMP error for an earlier query.
            raise
        self._waiting[query_id] = query, on_reply
        self._sent += 1
        if self._sent == _QUERIES_PER_PORT:
            self._timer.cancel()
            self.is_new = False
        return functools.partial(self._forget, query_id)

    def _forget(self, query_id: bytes) -> None:
        del self._waiting[query_id]
        if not self._waiting:
            self._close_if_done()

    def _read(self) -> None:
        for _ in range(_QUERIES_PER_PORT):
            try:
                message = self.socket.recv(packet.MAX_TCP_BYTES)
            except BlockingIOError:
                return
            except OSError:
                self._fail()
                return
            if waiting := self._waiting.get(message[:2]):
                query, on_reply = waiting
                if reply := packet.relayed(query, message):
                    on_reply(reply)
            if not self._waiting:  # The socket may have closed itself.
                return

    def _fail(self) -> None:
        for _, on_reply in self._waiting.values():
            self._loop.call_soon(on_reply, None)

    def _retire(self) -> None:
        self.is_new = False
        self._close_if_done()

    def _close_if_done(self) -> None:
        if not (self.is_new or self._waiting):
            self._loop.remove_reader(self.socket.fileno())
            self._closed(self)


class UpstreamServer:
    """One forwarder, with at most `sockets` UDP sockets, and a quarter as many idle TCP ones."""

    def __init__(self, address: str, port: int, sockets: int, source: SocketSource) -> None:
        self._address, self._port, self._max_sockets = address, port, sockets
        self.family, self._source = socket.AF_INET6 if ":" in address else socket.AF_INET, source
        self._udp: list[_UdpSocket] = []
        self._idle: dict[socket.socket, asyncio.TimerHandle] = {}

    def __str__(self) -> str:
        return f"{self._address}#{self._port}"

    def _release(self, done: _UdpSocket) -> None:
        self._udp.remove(done)
        self._source.release(done.socket)

    def _connect(self, opened: socket.socket) -> None:
        address, _, scope = self._address.partition("%")
        if scope:
            index = int(scope) if scope.isdecimal() else socket.if_nametoindex(scope)
            opened.connect((address, self._port, 0, index))
        else:
            opened.connect((address, self._port))

    def send(self, query: DnsQuery, on_reply: OnReply) -> Callable[[], None]:
        """Ask over UDP. Call the result, once, to stop listening for replies. Raises OSError."""
        if self._udp and self._udp[-1].is_new:
            return self._udp[-1].send(query, on_reply)
        if len(self._udp) >= self._max_sockets:
            # The older half gets no more queries, so those sockets still close and are replaced.
            return random.choice(self._udp[len(self._udp) // 2 :]).send(query, on_reply)
        opened = self._source.datagram(self.family)
        try:
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
            _allow_fragments(opened)
            self._connect(opened)
        except OSError:
            self._source.release(opened)
            raise
        self._udp.append(_UdpSocket(opened, self._release))
        return self._udp[-1].send(query, on_reply)

    async def ask_over_tcp(self, query: DnsQuery) -> bytes | None:
        """Ask over an idle connection or a new one. This uses one descriptor while it runs."""
        if self._idle:
            connection, timer = self._idle.popitem()
            timer.cancel()
            # The server may have closed the idle connection, so a failure is retried on a new one.
            if reply := await self._exchange(connection, query, is_connected=True):
                return reply
        try:
            connection = await self._source.stream(self.family)
        except OSError:
            return None
        return await self._exchange(connection, query, is_connected=False)

    async def _exchange(
        self, connection: socket.socket, query: DnsQuery, *, is_connected: bool
    ) -> bytes | None:
        loop, query_id, reply = asyncio.get_running_loop(), os.urandom(2), None
        try:
            if not is_connected:
                with contextlib.suppress(BlockingIOError):  # Sending waits for the handshake.
                    self._connect(connection)
            data = packet.outgoing(query, query_id)
            await loop.sock_sendall(connection, len(data).to_bytes(2) + data)
            size = int.from_bytes(await receive_exactly(connection, 2))
            message = await receive_exactly(connection, size)
            reply = packet.relayed(query, message) if message[:2] == query_id else None
        except (OSError, EOFError):
            pass
        finally:
            if reply and len(self._idle) < self._max_sockets // 4:
                self._idle[connection] = loop.call_later(_IDLE_SECONDS, self._expire, connection)
            else:
                # Reset it: connections in TIME_WAIT could use up the host's ports for this server.
                reset_on_close(connection)
                connection.close()
        return reply

    def _expire(self, connection: socket.socket) -> None:
        del self._idle[connection]
        connection.close()
