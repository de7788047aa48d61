"""DHCP exchanges in raw frames, decoded with dpkt and nothing of the product's.

A probe brings its own MAC, so one device can speak for any number of guests at once.
"""

import contextlib
import ctypes
import os
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import dpkt

ALL_V4 = bytes(range(1, 255))
ALL_V6 = struct.pack("!151H", *range(1, 151), 65000)
IPXE_V4 = {175: b"\x13\x01\x01"}
IPXE_V6 = {15: b"\x00\x04iPXE"}
DISCOVER, OFFER, REQUEST, ACK, NAK = 1, 2, 3, 5, 6
SOLICIT, REQUEST_V6, INFORMATION_REQUEST = 1, 3, 11

_CLONE_NEWNET, _EVERY_PROTOCOL = 0x40000000, 3
_SOL_PACKET, _ADD_MEMBERSHIP, _PROMISCUOUS = 263, 1, 1
_ALL_SERVERS = socket.inet_pton(socket.AF_INET6, "ff02::1:2")


def inside(namespace, function):
    """Call `function` in a thread that has entered the namespace. Sockets made there stay there."""

    def run():
        with open(f"/run/netns/{namespace}") as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")
        return function()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


@dataclass(frozen=True)
class Wire:
    """A device in a namespace: a guest's own, or a bridge."""

    namespace: str
    device: str

    def probe(self, mac, seconds=5, resend=1):
        """A context manager. It waits `seconds` for each reply, asking again every `resend`."""
        return contextlib.closing(Probe(inside(self.namespace, self._open), mac, seconds, resend))

    def _open(self):
        raw = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        raw.bind((self.device, _EVERY_PROTOCOL))
        membership = struct.pack("iHH8x", socket.if_nametoindex(self.device), _PROMISCUOUS, 0)
        raw.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, membership)
        return raw

    def offered(self, mac, seconds=5, resend=1):
        """The IPv4 address that is offered, or None."""
        with self.probe(mac, seconds, resend) as probe:
            return (probe.ask4(DISCOVER) or {}).get("address")


class Probe:
    """Replies are dicts: each option's bytes under its code, and other fields under names.

    `heard` collects every frame to a client's port, also from servers that were not the first.
    """

    def __init__(self, raw, mac, seconds, resend):
        self._raw, self._seconds, self._resend = raw, seconds, resend
        self.heard = []
        self._mac = mac = bytes.fromhex(mac.replace(":", ""))
        self._link_local = (
            b"\xfe\x80" + bytes(6) + bytes([mac[0] ^ 2]) + mac[1:3] + b"\xff\xfe" + mac[3:]
        )

    def close(self):
        self._raw.close()

    def lease4(self, options=None):
        """The OFFER and the ACK. Either is None if it does not come."""
        if not (offer := self.ask4(DISCOVER, options)):
            return None, None
        chosen = {50: socket.inet_aton(offer["address"]), 54: offer[54]}
        return offer, self.ask4(REQUEST, chosen | (options or {}))

    def lease6(self, options=None):
        """The ADVERTISE and the REPLY."""
        if not (advertise := self.ask6(SOLICIT, {3: _association(())} | (options or {}))):
            return None, None
        if not advertise.get("addresses"):
            return advertise, None
        chosen = {2: advertise[2], 3: _association(advertise["addresses"])}
        return advertise, self.ask6(REQUEST_V6, chosen | (options or {}))

    def ask4(self, kind, options=None, **header):
        """Send a DHCPv4 message and return the reply. With no `kind`, send a BOOTP request.

        `header` has fields under dpkt's names. The reply then shows its own values for them.
        """
        xid = int.from_bytes(os.urandom(4))
        usual = {53: bytes([kind]), 55: ALL_V4, 57: (1280).to_bytes(2)} if kind else {}
        sent = usual | (options or {})
        message = dpkt.dhcp.DHCP(xid=xid, opts=list(sent.items()), **{"chaddr": self._mac} | header)
        payload = bytes(message).ljust(300, b"\0")
        packet = dpkt.ip.IP(dst=b"\xff" * 4, p=17, data=_udp(68, 67, payload))
        frame = dpkt.ethernet.Ethernet(src=self._mac, dst=b"\xff" * 6, data=packet)
        port = 67 if header.get("giaddr") else 68
        if not (reply := self._exchange(frame, port, lambda data: data[4:8] == xid.to_bytes(4))):
            return None
        fields = dpkt.dhcp.DHCP(reply.data.data.data)
        return decode4(reply) | {name: getattr(fields, name) for name in header}

    def ask6(self, kind, options=None):
        xid = os.urandom(3)
        sent = {1: b"\0\3\0\1" + self._mac, 6: ALL_V6, 8: bytes(2)} | (options or {})
        message = bytes([kind]) + xid + b"".join(_option6(*each) for each in sent.items())
        frame = self._frame6(b"\x33\x33\0\1\0\2", _ALL_SERVERS, 17, _udp(546, 547, message))
        reply = self._exchange(frame, 546, lambda payload: payload[1:4] == xid)
        return reply and decode6(reply.data.data.data)

    def _frame6(self, mac, address, protocol, data):
        packet = dpkt.ip6.IP6(
            src=self._link_local, dst=address, nxt=protocol, hlim=255, plen=len(data), data=data
        )
        packet.p = protocol
        return dpkt.ethernet.Ethernet(src=self._mac, dst=mac, type=0x86DD, data=packet)

    def _exchange(self, request, port, is_reply):
        end, resend_at = time.monotonic() + self._seconds, 0
        while (now := time.monotonic()) < end:
            if now >= resend_at:
                self._raw.send(bytes(request))
                resend_at = now + self._resend
            self._raw.settimeout(min(end, resend_at) - now)
            try:
                frame = dpkt.ethernet.Ethernet(self._raw.recv(65536))
            except TimeoutError:
                continue
            inner = getattr(frame.data, "data", None)
            if isinstance(inner, dpkt.udp.UDP) and inner.dport in (68, 546):
                self.heard.append(frame)
            if isinstance(inner, dpkt.udp.UDP) and inner.dport == port and is_reply(inner.data):
                return frame
            if isinstance(inner, dpkt.icmp6.ICMP6) and inner.type == dpkt.icmp6.ND_NEIGHBOR_SOLICIT:
                self._tell_mac(frame, bytes(inner.data)[4:20])
        return None

    def _tell_mac(self, solicitation, target):
        """Answer a neighbour solicitation, by which a DHCPv6 server learns the client's MAC."""
        if target == self._link_local:
            body = b"\x60\0\0\0" + target + b"\2\1" + self._mac
            advert = dpkt.icmp6.ICMP6(type=dpkt.icmp6.ND_NEIGHBOR_ADVERT, data=body)
            self._raw.send(bytes(self._frame6(solicitation.src, solicitation.data.src, 58, advert)))


def _udp(source, destination, payload):
    return dpkt.udp.UDP(sport=source, dport=destination, ulen=8 + len(payload), data=payload)


def decode4(frame):
    message = dpkt.dhcp.DHCP(frame.data.data.data)
    found = {
        "sent to": socket.inet_ntoa(frame.data.dst),
        "address": socket.inet_ntoa(message.yiaddr.to_bytes(4)),
        "next server": socket.inet_ntoa(message.siaddr.to_bytes(4)),
    }
    options = list(message.opts)
    overloaded = dict(options).get(52, b"\0")[0]
    for bit, name in (1, "file"), (2, "sname"):
        field = getattr(message, name)
        if overloaded & bit:
            options += dpkt.dhcp.DHCP(message.pack_hdr() + field).opts
        found[name] = b"" if overloaded & bit else field.rstrip(b"\0")
    for code, value in options:
        found[code] = found.get(code, b"") + value  # RFC 3396
    return found


def routes(data):
    """Each route of option 121 or 249. Its last four bytes are the next hop."""
    while data:
        size = 5 + (data[0] + 7) // 8
        yield data[:size]
        data = data[size:]


def _option6(code, value):
    return struct.pack("!HH", code, len(value)) + value


def _association(addresses):
    packed = (socket.inet_pton(socket.AF_INET6, each) for each in addresses)
    return b"\0\0\0\1" + bytes(8) + b"".join(_option6(5, each + bytes(8)) for each in packed)


def _options6(data):
    while data:
        code, length = struct.unpack_from("!HH", data)
        assert len(data) >= 4 + length, "an option runs past the end"
        yield code, data[4 : 4 + length]
        data = data[4 + length :]


def decode6(message):
    """An IA_NA is given as its "timers", its "addresses" with their lifetimes, and "status"."""
    found = {"type": message[0]}
    for code, value in _options6(message[4:]):
        if code != 3:
            found[code] = found.get(code, b"") + value
            continue
        found["timers"], found["addresses"] = struct.unpack_from("!II", value, 4), {}
        for inner, data in _options6(value[12:]):
            if inner == 5:
                address = socket.inet_ntop(socket.AF_INET6, data[:16])
                found["addresses"][address] = struct.unpack_from("!II", data, 16)
            elif inner == 13:
                found["status"] = int.from_bytes(data[:2])
    return found
