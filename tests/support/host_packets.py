"""A frame handler for one guest, and the guest's frames, built with dpkt instead of our code."""

import socket
import struct

import dpkt

from metadata_proxy.agents.compute import guest_entry, host_services
from metadata_proxy.agents.frame_handler import FrameHandler
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.protocols.dhcp import dhcp_guest
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from metadata_proxy.protocols.dhcp.server4 import Dhcp4Server
from tests.support import dhcp_samples as samples

MAC = bytes.fromhex(samples.MAC.replace(":", ""))
MARK = b"\6\0\0\0\0\7"
LINK_LOCAL = "fe80::f816:3eff:fe00:1"
SERVER_V4, SERVER_V6, METADATA_V6 = "169.254.169.254", "fe80::a9fe:a9fd", "fe80::a9fe:a9fe"
# The link-local server address that follows from the sample port's id.
OWN_SERVER = "169.254.12.4"
SERVER_MAC = "02:00:a9:fe:a9:fe"
SERVER_DUID = bytes.fromhex("00030001 0200a9fea9fe")
CLIENT_DUID = b"\0\3\0\1" + MAC


def ip(*addresses):
    families = (socket.AF_INET6 if ":" in each else socket.AF_INET for each in addresses)
    return b"".join(map(socket.inet_pton, families, addresses))


def handler_for(port, network, dhcp_settings, gateways=(), local_metadata=True):
    inventory = Inventory({port.id: port}, {network.id: network}, gateways)
    return handler_of(
        dhcp_guest.make(
            port,
            inventory,
            dhcp_settings,
            guest_entry.SERVER_ADDRESSES,
            local_metadata=local_metadata,
        )
    )


def servers(guest):
    return guest_entry.numbered_servers(host_services.server_macs([guest]))


def handler_of(guest):
    return FrameHandler(Dhcp4Server(guest), int.from_bytes(MARK[3:]), servers(guest))


def handler(placed=samples.DUAL, *, others=(), options=(), mtu=1450, **dhcp_settings):
    """`placed` pairs subnets with the port's addresses; `others` are further subnets."""
    network = samples.network(*dict(placed), *others, mtu=mtu)
    return handler_for(
        samples.port(*placed, options=options), network, DhcpSettings(**dhcp_settings)
    )


def marked_for(reply):
    """Return the redirect MAC of the tap to which nftables will send this reply."""
    return reply[6:8] + b"\0" + reply[9:12]


def ethernet(kind, packet):
    return MARK + MAC + kind.to_bytes(2) + bytes(packet)


def _udp(source, destination, payload):
    return dpkt.udp.UDP(sport=source, dport=destination, ulen=8 + len(payload), data=payload)


def message4(kind, options=None, *, address="0.0.0.0", **fields):
    pairs = [(53, bytes([kind])), *(options or {}).items()]
    fields = {"chaddr": MAC, "xid": 0x01020304, "ciaddr": int.from_bytes(ip(address))} | fields
    return bytes(dpkt.dhcp.DHCP(opts=pairs, **fields))


def frame4(message, to="255.255.255.255", **fields):
    packet = dpkt.ip.IP(dst=ip(to), p=17, data=_udp(68, 67, message), **fields)
    return ethernet(0x0800, packet)


def options6(pairs):
    return b"".join(struct.pack("!HH", code, len(value)) + value for code, value in pairs)


def association(*addresses, iaid=1, code=3):
    inner = options6((5, ip(each) + bytes(8)) for each in addresses)
    return code, iaid.to_bytes(4) + bytes(0 if code == 4 else 8) + inner


def message6(kind, *options):
    return bytes([kind]) + b"\1\2\3" + options6(options)


def _ipv6(protocol, data, source, hops):
    fields = {"src": ip(source), "dst": ip("ff02::1:2"), "nxt": protocol, "hlim": hops}
    return ethernet(0x86DD, dpkt.ip6.IP6(plen=len(data), data=bytes(data), **fields))


def frame6(message, source=LINK_LOCAL):
    return _ipv6(17, _udp(546, 547, message), source, hops=1)


def solicitation(target, source=LINK_LOCAL, hops=255, kind=135, code=0):
    return _ipv6(58, bytes([kind, code]) + bytes(6) + ip(target) + b"\1\1" + MAC, source, hops)


def arp(target, operation=1):
    return ethernet(0x0806, dpkt.arp.ARP(op=operation, sha=MAC, spa=ip("10.0.0.5"), tpa=ip(target)))


def valid_frames():
    """Return one valid frame of each kind that a guest sends."""
    mine, wanted = {50: ip("10.0.0.5")}, {55: bytes(range(1, 255)), 57: b"\5\xdc", 175: b"\1"}
    in_v4 = [
        message4(1, wanted | {51: bytes(4), 81: b"\5\0\0\1a\0"}, flags=0x8000),
        message4(1, {52: b"\3"}, file=b"\x37\1\3\xff", sname=b"\x37\1\6\xff"),
        message4(3, mine | {54: ip(SERVER_V4)}),
        message4(3, {50: ip("10.0.0.6")}),
        message4(1)[:240],
        *(message4(kind, address="10.0.0.5") for kind in (3, 4, 7, 8)),
    ]
    client, server = (1, CLIENT_DUID), (2, SERVER_DUID)
    extras = [(6, b"\0\x17\0\x18\0\x20"), (39, b"\1\1a\0"), (15, b"\0\4iPXE")]
    held = [association("fd00::5"), association("fd00::6", iaid=2, code=4), association(code=25)]
    in_v6 = [
        *(message6(kind, client, *held, *extras) for kind in (1, 4, 6)),
        *(message6(kind, client, server, *held) for kind in (3, 5, 8, 9)),
        message6(1, client, association(), (14, b"")),
        message6(11, *extras),
    ]
    return [*map(frame4, in_v4), *map(frame6, in_v6), arp(SERVER_V4), solicitation(SERVER_V6)]
