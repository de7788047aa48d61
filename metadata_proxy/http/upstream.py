"""Kept-alive HTTP connections to an upstream server, on the event loop.

A connection is reused only after its reply was read completely. Every other end of an exchange
closes it, and so does any byte that arrives while it is idle. So no request can get bytes that
were meant for another.

It uses its socket directly, because an asyncio transport takes a buffer of 256 KiB for TLS.
"""

import asyncio
import socket
import ssl
import time

from metadata_proxy.http.client import HttpReply, ReplyParser, Reserve, remaining
from metadata_proxy.http.deadlines import Deadlines
from metadata_proxy.http.streaming import StreamedBody

# Firewalls and load balancers silently drop idle connections, on which a request would hang.
IDLE_SECONDS = 15
# This exceeds a TLS record, so a read leaves no decrypted bytes that the loop would not notice.
_READ_BYTES = 2**16
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


async def start_tls(
    sock: socket.socket, context: ssl.SSLContext, name: str, deadline: float
) -> ssl.SSLSocket:
    """Shake hands on a non-blocking socket, which is closed on failure. Raises OSError."""
    with sock:  # Wrapping takes the descriptor away from `sock`.
        wrapped = context.wrap_socket(sock, server_hostname=name, do_handshake_on_connect=False)
    try:
        while True:
            try:
                wrapped.do_handshake()
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wanted:
                await ready(wrapped, deadline, to_write=isinstance(wanted, ssl.SSLWantWriteError))
            else:
                return wrapped
    except BaseException:
        wrapped.close()
        raise


async def ready(sock: socket.socket, deadline: float, *, to_write: bool) -> None:
    """Wait until the socket can be written, or else read. Raises TimeoutError."""
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    (loop.add_writer if to_write else loop.add_reader)(sock.fileno(), event.set)
    try:
        async with asyncio.timeout(remaining(deadline)):
            await event.wait()
    except TimeoutError:
        raise TimeoutError("timed out") from None
    finally:
        (loop.remove_writer if to_write else loop.remove_reader)(sock.fileno())


class ConnectionPool:
    """The idle connections to one server."""

    def __init__(self) -> None:
        self.deadlines = Deadlines()
        self.idle: dict[UpstreamConnection, None] = {}  # The most recently used is last.

    def take(self) -> "UpstreamConnection | None":
        while self.idle:
            if (connection := self.idle.popitem()[0]).is_quiet():
                return connection
            connection.close()
        return None

    def close_idle(self) -> None:
        for connection in list(self.idle):
            connection.close()


class UpstreamConnection:
    """Carries one exchange at a time on a non-blocking socket. Without `reuse`, only one in all."""

    def __init__(self, sock: socket.socket, pool: ConnectionPool, *, reuse: bool) -> None:
        self._socket, self._pool, self._reuse = sock, pool, reuse
        self._loop = asyncio.get_running_loop()
        self._parser: ReplyParser | None = None  # It exists for the length of an exchange.
        self._waiter: asyncio.Future[HttpReply | OSError] | None = None
        self._stream: StreamedBody | None = None
        self._may_stream = self._writing = False
        self._unsent = b""
        self._loop.add_reader(sock.fileno(), self._read)

    async def exchange(
        self, request: bytes, deadline: float, reserve: Reserve | None, may_stream: bool = False
    ) -> HttpReply:
        """Send the request and return its reply. Raises OSError.

        With `may_stream`, a large reply is returned early, and its body continues to arrive.
        """
        parser = self._parser = ReplyParser(reserve)
        waiter = self._waiter = self._loop.create_future()
        self._unsent, self._may_stream = request, may_stream
        self._pool.deadlines.set(self, deadline)
        self._write()
        try:
            outcome: HttpReply | OSError = await waiter
        except asyncio.CancelledError:
            if self._parser is parser:  # Otherwise another request may have the connection now.
                self.close()
            raise
        if not isinstance(outcome, OSError):
            return outcome
        try:
            raise outcome
        finally:  # The error's traceback and this frame would form a cycle that keeps the request.
            del outcome, waiter

    def is_quiet(self) -> bool:
        """Whether nothing has arrived while idle. The loop would notice only on its next turn."""
        try:
            self._socket.recv(1)
        except OSError as error:
            return isinstance(error, _NOT_READY)
        return False

    def on_deadline(self) -> None:
        self.close(TimeoutError("timed out"))

    def close(self, error: OSError | None = None) -> None:
        if self._socket.fileno() < 0:
            return
        self._pool.idle.pop(self, None)
        self._pool.deadlines.clear(self)
        self._watch_writes(False)
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        if self._parser:
            self._end(self._parser.explain(error or OSError("the request was cancelled")))

    def _write(self) -> None:
        try:
            self._unsent = self._unsent[self._socket.send(self._unsent) :]
        except _NOT_READY:
            pass
        except OSError as error:
            self.close(error)
            return
        if self._unsent or self._writing:
            self._watch_writes(bool(self._unsent))

    def _read(self) -> None:
        parser = self._parser
        try:
            data = self._socket.recv(_READ_BYTES)
            if not parser or (self._stream and self._stream.ended.cancelled()):
                self.close()
            elif reply := parser.feed(data):
                self._complete(reply)
            elif self._may_stream:
                self._pass_on(parser)
        except _NOT_READY:
            pass
        except OSError as error:
            self.close(error.with_traceback(None))

    def _pass_on(self, parser: ReplyParser) -> None:
        if length := parser.length_to_stream():
            self._stream = StreamedBody(length)
            self._wake(parser.stream_to(self._stream))
        elif self._stream and self._stream.on_progress:
            self._stream.on_progress()

    def _complete(self, reply: HttpReply) -> None:
        self._end(reply)
        if self._reuse and reply.reusable and not self._unsent:
            self._pool.idle[self] = None
            self._pool.deadlines.set(self, time.monotonic() + IDLE_SECONDS)
        else:
            self.close()

    def _end(self, outcome: HttpReply | OSError) -> None:
        parser, stream, self._parser, self._stream = self._parser, self._stream, None, None
        if parser:
            parser.close()
        if not stream:
            self._wake(outcome)
        elif not stream.ended.done():
            stream.ended.set_result(outcome if isinstance(outcome, OSError) else None)

    def _wake(self, outcome: HttpReply | OSError) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(outcome)

    def _watch_writes(self, wanted: bool) -> None:
        if wanted and not self._writing:
            self._loop.add_writer(self._socket.fileno(), self._write)
        elif self._writing and not wanted:
            self._loop.remove_writer(self._socket.fileno())
        self._writing = wanted
