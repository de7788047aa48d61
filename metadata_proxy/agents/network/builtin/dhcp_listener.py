"""Read DHCP requests from every network's sockets, on one event loop, and send the replies."""

import asyncio
import collections
import contextlib
import logging
import socket
import time
from collections.abc import Callable, Mapping

from metadata_proxy.agents.dhcp_recording import ExchangeRecorder
from metadata_proxy.agents.frame_handler import RENEWAL_DELAY
from metadata_proxy.agents.network.builtin.dhcp_responder import Datagram, DhcpResponder, Outcome
from metadata_proxy.agents.network.builtin.guest_sockets import GuestSockets, parse_tag
from metadata_proxy.agents.network.builtin.served_network import ServedNetwork
from metadata_proxy.model.errors import MalformedPacket
from metadata_proxy.monitoring import metrics
from metadata_proxy.monitoring.batch import FLUSH_SECONDS
from metadata_proxy.protocols.link.frames import BROADCAST
from metadata_proxy.runtime.wildcard_socket import ANCILLARY_BYTES, IP_PKTINFO, PKTINFO4

LOG = logging.getLogger(__name__)

_LONGEST_MESSAGE = 1514
# After this many of one network's requests, the loop turns to the other networks.
_BATCH = 16
# At most one unexpected error is logged in this time.
_LOG_SECONDS = 60

# Reads one request from a socket, and answers it for a network and a segment's number.
_Read = Callable[[socket.socket, ServedNetwork, int], Outcome]


class DhcpListener:
    def __init__(self, networks: Mapping[str, ServedNetwork], sockets: GuestSockets) -> None:
        self._networks, self._sockets = networks, sockets
        self._responder, self.recorder = DhcpResponder(), ExchangeRecorder()
        self._counts: collections.Counter[str] = collections.Counter()
        self._is_flush_due, self._quiet_until = False, 0.0

    def listen(self, sock: socket.socket, tag: str) -> None:
        sock.setblocking(False)
        read = self._read4 if sock.family == socket.AF_INET else self._read6
        arguments = sock, read, *parse_tag(tag)
        asyncio.get_running_loop().add_reader(sock.fileno(), self._serve, *arguments)

    def _read4(self, sock: socket.socket, served: ServedNetwork, number: int) -> Outcome:
        data, ancillary, _, _ = sock.recvmsg(_LONGEST_MESSAGE, ANCILLARY_BYTES)
        _, own, destination = PKTINFO4.unpack(ancillary[0][2])
        return self._responder.answer4(
            served, number, data, own if own == destination else BROADCAST
        )

    def _read6(self, sock: socket.socket, served: ServedNetwork, number: int) -> Outcome:
        return self._responder.answer6(served, number, sock.recv(_LONGEST_MESSAGE))

    def _serve(self, sock: socket.socket, read: _Read, key: str, number: int) -> None:
        if not self._is_flush_due:
            self._is_flush_due = True
            asyncio.get_running_loop().call_later(FLUSH_SECONDS, self._flush)
        for _ in range(_BATCH):
            try:
                kind, exchange, reply = read(sock, self._networks[key], number)
            except OSError:  # Nothing is left to read, or the device has gone down.
                return
            except Exception as error:
                # One bad request must neither cost other guests their answers nor fill the log.
                if not isinstance(error, MalformedPacket) and time.monotonic() > self._quiet_until:
                    self._quiet_until = time.monotonic() + _LOG_SECONDS
                    LOG.exception("Cannot answer a DHCP request on network %s", key)
                self._counts["malformed"] += 1
                continue
            self._counts[kind] += 1
            if exchange:
                self.recorder.events.append(exchange)
            if isinstance(reply, bytes):
                self._sockets.send_frame(key, number, reply)
            elif reply and reply.is_renewal:
                asyncio.get_running_loop().call_later(RENEWAL_DELAY, _send, sock, reply)
            elif reply:
                _send(sock, reply)

    def _flush(self) -> None:
        self._is_flush_due = False
        self.recorder.flush()
        while self._counts:
            metrics.FRAMES.add(*self._counts.popitem())


def _send(sock: socket.socket, reply: Datagram) -> None:
    source = socket.IPPROTO_IP, IP_PKTINFO, PKTINFO4.pack(0, reply.source, bytes(4))
    with contextlib.suppress(OSError):  # The guest asks again.
        sock.sendmsg([reply.message], [source], 0, reply.destination)
