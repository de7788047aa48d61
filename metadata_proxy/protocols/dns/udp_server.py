"""Serve DNS over UDP. Guests are served round-robin, so an overload delays those who cause it.

All guests share the kernel's receive queue, which drops any guest's query when it is full. So the
server drains that queue early, which is cheap, into one queue per guest. A few queries
with no backlog before them are answered in the order of their arrival.
"""

import asyncio
import functools
import socket
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

from metadata_proxy.model.guest import Guest
from metadata_proxy.monitoring import metrics
from metadata_proxy.protocols.dns import packet, recording
from metadata_proxy.protocols.dns.answers import DnsAnswer, refusal
from metadata_proxy.protocols.dns.forwarding import Answerer
from metadata_proxy.protocols.dns.limits import DATAGRAM_OVERHEAD_BYTES, DnsLimits
from metadata_proxy.protocols.dns.packet import DnsQuery
from metadata_proxy.runtime.wildcard_socket import WildcardSocket

MAX_DATAGRAM_BYTES = 4096
_READS_PER_BATCH, _ANSWERS_PER_BATCH = 1024, 32

# A query's data, its sender, the socket that received it, and when it was read.
_Datagram = tuple[bytes, Any, socket.socket | WildcardSocket, float]


class UdpServer:
    def __init__(
        self,
        guest_at: Callable[[str], Guest | None],
        query_handler: Answerer,
        limits: DnsLimits,
        recorder: recording.AnswerRecorder,
    ) -> None:
        self._recorder = recorder
        self._guest_at, self._query_handler, self._limits = guest_at, query_handler, limits
        self._queues: OrderedDict[str, deque[_Datagram]] = OrderedDict()
        self._open: set[asyncio.Future[DnsAnswer]] = set()
        self._is_scheduled = False

    def listen(self, listener: socket.socket, tag: str) -> None:
        """A socket that has a tag is bound to all of a device's addresses."""
        listener.setblocking(False)
        source = WildcardSocket(listener, tag) if tag else listener
        asyncio.get_running_loop().add_reader(listener.fileno(), self._receive, source)

    def is_busy(self) -> bool:
        """Whether a query has been read but not yet answered."""
        return bool(self._queues or self._open)

    def _receive(self, listener: socket.socket | WildcardSocket) -> None:
        now, received = time.monotonic(), list[_Datagram]()
        try:
            for _ in range(_READS_PER_BATCH):
                data, peer = listener.recvfrom(MAX_DATAGRAM_BYTES)
                received.append((data, peer, listener, now))
        except OSError:
            pass
        if len(received) <= _ANSWERS_PER_BATCH and not self._queues:
            self._answer_all(received)
            return
        for datagram in received:
            self._enqueue(datagram)
        if not self._is_scheduled:
            self._answer_some()

    def _enqueue(self, datagram: _Datagram) -> None:
        guest, cost = self._guest_at(datagram[1][0]), len(datagram[0]) + DATAGRAM_OVERHEAD_BYTES
        if not (guest and self._limits.udp_bytes.take(guest.port.id, cost, guest.network.id)):
            metrics.QUERIES.add("dropped")
            if guest:
                recording.refused(guest, "dns_buffer")
        elif queue := self._queues.get(guest.port.id):
            queue.append(datagram)
        else:
            self._queues[guest.port.id] = deque((datagram,))

    def _answer_some(self) -> None:
        queues, batch = self._queues, list[_Datagram]()
        while queues and len(batch) < _ANSWERS_PER_BATCH:
            port_id, queue = queues.popitem(False)
            batch.append(datagram := queue.popleft())
            if queue:
                queues[port_id] = queue
            self._limits.udp_bytes.release(port_id, len(datagram[0]) + DATAGRAM_OVERHEAD_BYTES)
        self._answer_all(batch)
        self._is_scheduled = bool(queues)
        if self._is_scheduled:
            asyncio.get_running_loop().call_soon(self._answer_some)

    def _answer_all(self, batch: list[_Datagram]) -> None:
        for datagram in batch:
            try:
                self._answer(datagram)
            except Exception as error:  # It must not cost the other guests their answers.
                context = {"message": "a query failed", "exception": error}
                asyncio.get_running_loop().call_exception_handler(context)

    def _answer(self, datagram: _Datagram) -> None:
        guest, query = self._guest_at(datagram[1][0]), packet.parse_query(datagram[0])
        if not (guest and query):
            metrics.QUERIES.add("dropped")
            return
        answer = self._query_handler.answer(query, guest, over_tcp=False)
        if isinstance(answer, DnsAnswer):
            self._reply(datagram, guest, query, answer)
        elif self._limits.open_queries.take(guest.port.id, 1, guest.network.id):
            try:
                self._open.add(future := answer())
            except Exception:
                self._limits.open_queries.release(guest.port.id)
                raise
            future.add_done_callback(functools.partial(self._finish, datagram, guest, query))
        else:
            recording.refused(guest, "dns_open_queries")
            self._reply(datagram, guest, query, refusal(query))

    def _finish(
        self, datagram: _Datagram, guest: Guest, query: DnsQuery, done: asyncio.Future[DnsAnswer]
    ) -> None:
        self._open.discard(done)
        self._limits.open_queries.release(guest.port.id)
        if not done.cancelled():
            self._reply(datagram, guest, query, done.result())

    def _reply(self, datagram: _Datagram, guest: Guest, query: DnsQuery, answer: DnsAnswer) -> None:
        _, peer, listener, arrived_at = datagram
        self._recorder.add(guest, answer, arrived_at)
        try:  # noqa: SIM105 (contextlib.suppress is too slow for each packet)
            listener.sendto(packet.fitted(query, answer.message, query.udp_size), peer)
        except OSError:
            pass
