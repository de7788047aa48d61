"""Frames that a guest might send, and a neighbour who sees which of them reach the network."""

import secrets
import socket

import dpkt

from tests.support.compute_host import METADATA_V6, SERVER_MAC, SERVER_V4, SERVER_V6
from tests.support.dhcp_clients import DEVICE

EVERYONE = "ff:ff:ff:ff:ff:ff"
OTHER_MAC = "02:00:00:00:00:99"
_EVERY_PROTOCOL, _EXPERIMENTAL = 3, 0x88B5


def packed(mac):
    return bytes.fromhex(mac.replace(":", ""))


def _v6(address):
    return socket.inet_pton(socket.AF_INET6, address.partition("%")[0])


def frame(source, kind, payload, to=EVERYONE):
    return packed(to) + packed(source) + kind.to_bytes(2) + bytes(payload)


def udp(source, destination, payload):
    return dpkt.udp.UDP(sport=source, dport=destination, ulen=8 + len(payload), data=payload)


def syn(port):
    return dpkt.tcp.TCP(sport=40000, dport=port)


def _protocol(segment):
    return {dpkt.udp.UDP: 17, dpkt.tcp.TCP: 6, dpkt.icmp6.ICMP6: 58}[type(segment)]


def ipv4(mac, source, destination, segment):
    source, destination = socket.inet_aton(source), socket.inet_aton(destination)
    packet = dpkt.ip.IP(src=source, dst=destination, p=_protocol(segment), data=segment)
    return frame(mac, 0x0800, packet, EVERYONE if destination == b"\xff" * 4 else SERVER_MAC)


def ipv6(mac, destination, segment, source="fe80::5"):
    packet = dpkt.ip6.IP6(src=_v6(source), dst=_v6(destination), hlim=255, data=segment)
    packet.p = packet.nxt = _protocol(segment)
    packet.plen = len(segment)
    return frame(mac, 0x86DD, packet, SERVER_MAC)


def to_dhcp(mac, payload):
    return ipv4(mac, "0.0.0.0", "255.255.255.255", udp(68, 67, payload))


def discover(mac, claimed=None, options=()):
    message = dpkt.dhcp.DHCP(chaddr=packed(claimed or mac), opts=[(53, b"\1"), *options])
    return to_dhcp(mac, bytes(message))


def arp(mac, address):
    return frame(mac, 0x0806, dpkt.arp.ARP(sha=packed(mac), tpa=socket.inet_aton(address)))


def solicitation(mac, target):
    return ipv6(mac, "ff02::1", dpkt.icmp6.ICMP6(type=135, data=bytes(4) + _v6(target)))


def tagged(untagged, kind=0x8100, vlan=7):
    return untagged[:12] + kind.to_bytes(2) + vlan.to_bytes(2) + untagged[12:]


def for_dhcp(mac, address):
    """Return one frame of each kind that is redirected on a port with DHCPv4 and DHCPv6."""
    return {
        "discover": discover(mac),
        "renewal": ipv4(mac, address, SERVER_V4, udp(68, 67, b"")),
        "solicit": ipv6(mac, "ff02::1:2", udp(546, 547, b"\1abc")),
        "neighbour of the resolver": solicitation(mac, SERVER_V6),
        "dns udp4": ipv4(mac, address, SERVER_V4, udp(40000, 53, b"")),
        "dns tcp4": ipv4(mac, address, SERVER_V4, syn(53)),
        "dns udp6": ipv6(mac, SERVER_V6, udp(40000, 53, b"")),
        "dns tcp6": ipv6(mac, SERVER_V6, syn(53)),
    }


def for_metadata(mac, address):
    return {
        "arp": arp(mac, SERVER_V4),
        "neighbour of metadata": solicitation(mac, METADATA_V6),
        "http4": ipv4(mac, address, SERVER_V4, syn(80)),
        "http6": ipv6(mac, METADATA_V6, syn(80)),
    }


def ours(mac, address):
    return for_dhcp(mac, address) | for_metadata(mac, address)


def not_ours(mac, address):
    offer = bytes(dpkt.dhcp.DHCP(op=2, opts=[(53, b"\2")]))
    nested = {f"{name} of another MAC": each for name, each in ours(OTHER_MAC, address).items()}
    return nested | {
        "802.1Q": tagged(discover(mac)),
        "802.1ad": tagged(discover(mac), 0x88A8),
        "tagged http": tagged(ipv4(mac, address, SERVER_V4, syn(80))),
        "a server's offer": ipv4(mac, address, "255.255.255.255", udp(67, 68, offer)),
        "a server's advertise": ipv6(mac, "fe80::6", udp(547, 546, b"\2abc")),
        "renewal with another server": ipv4(mac, address, "10.0.0.2", udp(68, 67, b"")),
        "another resolver": ipv4(mac, address, "10.0.0.2", udp(40000, 53, b"")),
        "arp for a neighbour": arp(mac, "10.0.0.2"),
        "routed http4": ipv4(mac, "10.9.9.9", SERVER_V4, syn(80)),
        "routed http6": ipv6(mac, METADATA_V6, syn(80), source="2001:db8:9::9"),
        "another port4": ipv4(mac, address, SERVER_V4, syn(22)),
        "another port6": ipv6(mac, SERVER_V6, syn(22)),
    }


def raw(guest):
    with guest.inside():
        opened = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    opened.bind((DEVICE, _EVERY_PROTOCOL))
    opened.settimeout(10)
    return opened


def passing(sender, neighbour, frames):
    """Return the names of the frames that reach the neighbour.

    A marker frame follows each one, so a redirected frame needs no timeout.
    """
    found = set()
    with raw(sender) as out, raw(neighbour) as received:
        for name, each in frames.items():
            out.send(each)
            out.send(last := frame(sender.mac, _EXPERIMENTAL, secrets.token_bytes(50)))
            while (got := received.recv(2048)) != last:
                # The kernel strips a VLAN tag.
                found |= {name} if got in (each, each[:12] + each[16:]) else set()
    return found
