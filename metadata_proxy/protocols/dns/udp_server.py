"""Serve DNS over UDP. Guests are served round-robin, so an overload delays those who cause it.

All guests share the kernel's receive queue, which drops any guest's query when it is full. So the
server drains that queue early, which is cheap, into one queue per guest.
"""

import asyncio
import socket
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from metadata_proxy.model.guest import Guest
from metadata_proxy.monitoring import metrics
from metadata_proxy.protocols.dns import packet, recording
from metadata_proxy.protocols.dns.answers import DnsAnswer, refusal
from metadata_proxy.protocols.dns.limits import DATAGRAM_OVERHEAD_BYTES, DnsLimits
from metadata_proxy.protocols.dns.packet import DnsQuery
from metadata_proxy.protocols.dns.query_handler import DeferredAnswer, QueryHandler

MAX_DATAGRAM_BYTES = 4096
_READS_PER_BATCH, _ANSWERS_PER_BATCH = 1024, 32


class _Datagram(NamedTuple):
    data: bytes
    peer: Any
    listener: socket.socket
    arrived_at: float

    def cost(self) -> int:
        return len(self.data) + DATAGRAM_OVERHEAD_BYTES


class UdpServer:
    def __init__(
        self,
        guest_at: Callable[[str], Guest | None],
        query_handler: QueryHandler,
        limits: DnsLimits,
        recorder: recording.AnswerRecorder,
    ) -> None:
        self._recorder = recorder
        self._guest_at, self._query_handler, self._limits = guest_at, query_handler, limits
        self._queues: OrderedDict[str, deque[_Datagram]] = OrderedDict()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_scheduled = False

    def listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        asyncio.get_running_loop().add_reader(listener.fileno(), self._receive, listener)

    def is_busy(self) -> bool:
        """Whether a query has been read but not yet answered."""
        return bool(self._queues or self._tasks)

    def _receive(self, listener: socket.socket) -> None:
        now = time.monotonic()
        for _ in range(_READS_PER_BATCH):
            try:
                datagram = _Datagram(*listener.recvfrom(MAX_DATAGRAM_BYTES), listener, now)
            except OSError:
                break
            guest = self._guest_at(datagram.peer[0])
            if guest and self._limits.udp_bytes.take(guest.port.id, datagram.cost()):
                self._queues.setdefault(guest.port.id, deque()).append(datagram)
            else:
                metrics.QUERIES.add("dropped")
                if guest:
                    recording.refused(guest, "dns_buffer")
        if not self._is_scheduled:
            self._answer_some()

    def _answer_some(self) -> None:
        try:
            for _ in range(_ANSWERS_PER_BATCH):
                if not self._queues:
                    break
                port_id, queue = self._queues.popitem(last=False)
                datagram = queue.popleft()
                if queue:
                    self._queues[port_id] = queue
                self._limits.udp_bytes.release(port_id, datagram.cost())
                self._answer(datagram)
        finally:
            self._is_scheduled = bool(self._queues)
            if self._is_scheduled:
                asyncio.get_running_loop().call_soon(self._answer_some)

    def _answer(self, datagram: _Datagram) -> None:
        guest, query = self._guest_at(datagram.peer[0]), packet.parse_query(datagram.data)
        if not (guest and query):
            metrics.QUERIES.add("dropped")
            return
        answer = self._query_handler.answer(query, guest, over_tcp=False)
        if isinstance(answer, DnsAnswer):
            self._reply(datagram, guest, query, answer)
        elif self._limits.open_queries.take(guest.port.id):
            task = asyncio.create_task(self._finish(datagram, query, answer, guest))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        else:
            recording.refused(guest, "dns_open_queries")
            self._reply(datagram, guest, query, refusal(query))

    async def _finish(
        self, datagram: _Datagram, query: DnsQuery, answer: DeferredAnswer, guest: Guest
    ) -> None:
        try:
            self._reply(datagram, guest, query, await answer())
        finally:
            self._limits.open_queries.release(guest.port.id)

    def _reply(self, datagram: _Datagram, guest: Guest, query: DnsQuery, answer: DnsAnswer) -> None:
        metrics.QUERIES.add(answer.result)
        self._recorder.add(guest, answer, datagram.arrived_at)
        message = packet.fitted(query, answer.message, query.udp_size)
        try:  # noqa: SIM105 (contextlib.suppress is too slow for each packet)
            datagram.listener.sendto(message, datagram.peer)
        except OSError:
            pass
