"""Raw DHCP and DNS frames for many networks at once: paced requests, a sweep, and a flood."""

import contextlib
import itertools
import json
import socket
import sys
import time

import dns.message
import dpkt

from tests.support import dhcp_probe

_ETH_P_IP = 0x0800
_DESTINATION_PORT, _XID = slice(36, 38), slice(46, 50)


def _frame(mac, to_mac, source, destination, ports, payload):
    udp = dpkt.udp.UDP(sport=ports[0], dport=ports[1], data=payload, ulen=8 + len(payload))
    packet = dpkt.ip.IP(
        src=socket.inet_aton(source), dst=socket.inet_aton(destination), p=17, data=udp
    )
    macs = {"src": mac, "dst": to_mac}
    packed = {key: bytes.fromhex(each.replace(":", "")) for key, each in macs.items()}
    return bytes(dpkt.ethernet.Ethernet(**packed, data=packet))


def discover(mac, xid):
    options = [(53, b"\1"), (55, bytes([1, 28, 2, 3, 15, 6, 119, 12, 44, 47, 26, 121, 42]))]
    chaddr = bytes.fromhex(mac.replace(":", ""))
    # The broadcast flag brings the reply up to the bridge, which has none of the guests' MACs.
    message = dpkt.dhcp.DHCP(chaddr=chaddr, xid=xid, flags=0x8000, opts=options)
    payload = bytes(message).ljust(300, b"\0")
    return _frame(mac, "ff:ff:ff:ff:ff:ff", "0.0.0.0", "255.255.255.255", (68, 67), payload)


def query(port, server, name):
    source, destination = (each["fixed_ips"][0]["ip_address"] for each in (port, server))
    payload = dns.message.make_query(name, "A").to_wire()
    return _frame(
        port["mac_address"], server["mac_address"], source, destination, (40000, 53), payload
    )


@contextlib.contextmanager
def _raw(namespace, device=None):
    def opened():
        raw = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_IP))
        raw.setsockopt(socket.SOL_SOCKET, 33, 2**23)  # SO_RCVBUFFORCE
        if device:
            raw.bind((device, _ETH_P_IP))
        return raw

    with dhcp_probe.inside(namespace, opened) as raw:
        yield raw


def _replies(raw, until):
    """Yield the transaction id of each DHCP reply that arrives by then."""
    with contextlib.suppress(TimeoutError):
        while (left := until - time.monotonic()) > 0:
            raw.settimeout(left)
            if (frame := raw.recv(2048))[_DESTINATION_PORT] == (68).to_bytes(2):
                yield int.from_bytes(frame[_XID])


def paced(wire, macs, rate, seconds, patience):
    """Send each DISCOVER once. Returns the waits, and how many had no reply within `patience`."""
    count = int(rate * seconds)
    frames = [discover(mac, xid) for xid, mac in zip(range(count), itertools.cycle(macs))]
    sent, waits = {}, []
    with _raw(wire.namespace, wire.device) as raw:
        for xid, frame in enumerate(frames):
            sent[xid] = time.monotonic()
            raw.send(frame)
            for answered in _replies(raw, time.monotonic() + 1 / rate):
                if answered in sent:
                    waits.append(time.monotonic() - sent.pop(answered))
        for answered in _replies(raw, time.monotonic() + patience) if sent else ():
            if answered in sent:
                waits.append(time.monotonic() - sent.pop(answered))
    return waits, len(sent) + sum(each > patience for each in waits)


class Sweep:
    """Asks on many bridges. `guests` pairs each bridge with the MAC of a port on it."""

    def __init__(self, namespace, guests):
        self._namespace = namespace
        self._frames = [(bridge, discover(mac, xid)) for xid, (bridge, mac) in enumerate(guests)]

    def until_all_answer(self, seconds):
        waiting, end = dict(enumerate(self._frames)), time.monotonic() + seconds
        with _raw(self._namespace) as raw:
            while waiting:
                assert time.monotonic() < end, f"{len(waiting)} networks do not answer"
                # A few at a time, so that the asking does not take the agent's CPU.
                for xid, (bridge, frame) in [*waiting.items()][:250]:
                    raw.sendto(frame, (bridge, _ETH_P_IP))
                    waiting[xid] = waiting.pop(xid)
                for xid in _replies(raw, time.monotonic() + 0.1):
                    waiting.pop(xid, None)


def _flood():
    """Send the frames on standard input as fast as one core can, and print how many went."""
    device, seconds, texts = json.load(sys.stdin)
    frames, sent, end = [*map(bytes.fromhex, texts)], 0, time.monotonic() + seconds
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as raw:
        raw.bind((device, 0))
        while time.monotonic() < end:
            for frame in frames:
                raw.send(frame)
            sent += len(frames)
    print(sent)


if __name__ == "__main__":
    _flood()
