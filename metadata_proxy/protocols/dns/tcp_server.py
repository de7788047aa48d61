"""Serve DNS over TCP (RFC 7766). Queries run concurrently and are answered in any order.

When a guest reaches a query limit, reading pauses. A guest that pipelines is slowed down but loses
no query.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable

from metadata_proxy.http.tcp import reset_on_close
from metadata_proxy.model.guest import Guest
from metadata_proxy.monitoring import metrics
from metadata_proxy.protocols.dns import packet, recording
from metadata_proxy.protocols.dns.answers import DnsAnswer, refusal
from metadata_proxy.protocols.dns.forwarding import DeferredAnswer
from metadata_proxy.protocols.dns.limits import DnsLimits
from metadata_proxy.protocols.dns.packet import DnsQuery
from metadata_proxy.protocols.dns.upstream_server import receive_exactly

IDLE_SECONDS = 10
# The idle timeout once the worker is stopping. It leaves time for a query that is on its way.
CLOSING_IDLE_SECONDS = 1
_KERNEL_BUFFER_BYTES = 2**15


def configure(listener: socket.socket) -> None:
    """Set options that connections inherit. They bound kernel memory if a guest stops reading."""
    listener.setblocking(False)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _KERNEL_BUFFER_BYTES)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _KERNEL_BUFFER_BYTES)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, IDLE_SECONDS * 1000)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


class DnsConnection:
    """One guest's connection. `answer` returns None once the guest is no longer served."""

    def __init__(
        self,
        accepted: socket.socket,
        guest: Guest,
        limits: DnsLimits,
        recorder: recording.AnswerRecorder,
        answer: Callable[[DnsQuery], DnsAnswer | DeferredAnswer | None],
    ) -> None:
        self._socket, self._limits, self._answer = accepted, limits, answer
        self._guest, self._port_id, self._recorder = guest, guest.port.id, recorder
        self._network_id = guest.network.id
        self._loop, self._sending = asyncio.get_running_loop(), asyncio.Lock()
        self._idle, self._open = asyncio.timeout(None), 0
        self._idle_seconds, self._is_serving = IDLE_SECONDS, False

    async def serve(self) -> None:
        """Returns when the socket can be closed."""
        try:
            async with self._idle, asyncio.TaskGroup() as tasks:
                self._is_serving = True
                self._count_open(0)
                # A guest that has closed its own side still gets its answers.
                with contextlib.suppress(EOFError):
                    while await self._serve_one(tasks):
                        pass
        except* OSError:
            if not self._idle.expired():
                reset_on_close(self._socket)
        finally:
            self._is_serving = False

    def close_soon(self) -> None:
        """Shorten the idle timeout, so that the guest's next connection reaches the next worker."""
        self._idle_seconds = CLOSING_IDLE_SECONDS
        if self._is_serving:
            self._count_open(0)

    def _hold(self, size: int) -> None:
        if not self._limits.tcp_bytes.take(self._port_id, size, self._network_id):
            recording.refused(self._guest, "dns_buffer")
            raise ConnectionAbortedError("the guest has exceeded its quota of buffered bytes")

    def _release(self, size: int) -> None:
        self._limits.tcp_bytes.release(self._port_id, size)

    def _count_open(self, change: int) -> None:
        """Count unanswered queries. The idle timeout runs only while there are none."""
        self._open += change
        if not self._idle.expired():
            self._idle.reschedule(None if self._open else self._loop.time() + self._idle_seconds)

    async def _serve_one(self, tasks: asyncio.TaskGroup) -> bool:
        if not (size := int.from_bytes(await receive_exactly(self._socket, 2))):
            return False
        self._hold(size)
        try:
            query = packet.parse_query(await receive_exactly(self._socket, size))
            arrived_at = time.monotonic()
            self._count_open(1)
            # Even a delay of 0 lets the loop serve other guests.
            await asyncio.sleep(self._limits.tcp_delay(self._port_id, self._network_id))
            if not (query and (answer := self._answer(query))):
                metrics.QUERIES.add("dropped")
                return False
            if isinstance(answer, DnsAnswer):
                await self._send(answer, arrived_at)
            elif await self._limits.open_queries.wait(self._port_id, self._network_id):
                self._start(answer, arrived_at, size, tasks)
                size = 0
            else:
                recording.refused(self._guest, "dns_open_queries")
                await self._send(refusal(query), arrived_at)
        finally:
            if size:
                self._release(size)
        async with self._sending:  # Read no more until the guest has read its replies.
            return True

    def _start(
        self, answer: DeferredAnswer, arrived_at: float, size: int, tasks: asyncio.TaskGroup
    ) -> None:
        """Answer in a new task, which then releases the query's quotas: one query, `size` bytes."""

        async def finish() -> None:
            await self._send(await answer(), arrived_at)

        def release(_: object) -> None:
            self._limits.open_queries.release(self._port_id)
            self._release(size)

        # Unlike a `finally`, this also runs for a task that is cancelled before it starts.
        tasks.create_task(finish()).add_done_callback(release)

    async def _send(self, answer: DnsAnswer, arrived_at: float) -> None:
        self._recorder.add(self._guest, answer, arrived_at)
        data = len(answer.message).to_bytes(2) + answer.message
        self._hold(len(data))
        try:
            async with asyncio.timeout(IDLE_SECONDS), self._sending:
                await self._loop.sock_sendall(self._socket, data)
        finally:
            self._release(len(data))
        self._count_open(-1)
