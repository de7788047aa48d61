"""The kernel drops a client's or a network's flood, and everyone else is answered at the first try.

The floods come from senders that the worker does not know, so it counts them apart from the rest.
"""

import json
import socket
import time

import dpkt
import pytest

from metadata_proxy.privileged import network_limits
from tests.functional.compute import dns_peers
from tests.support import dhcp_served, wait
from tests.support.dhcp_clients import DEVICE
from tests.support.dhcp_probe import DISCOVER, INFORMATION_REQUEST, Wire
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER
from tests.support.host_packets import ip, message4, message6
from tests.support.network_node import qdhcp

DHCP_RATE, DNS_RATE, PACKETS = 100, 200, 5000
OPTIONS = {
    "builtin_dhcp_requests_per_second": DHCP_RATE,
    "builtin_dns_queries_per_second": DNS_RATE,
}
UNKNOWN, DROPPED = ("host_frames_total", "unknown"), ("host_dns_queries_total", "dropped")


def _ipv4(data, source="192.0.2.9", to="10.0.0.2"):
    protocol = 17 if isinstance(data, dpkt.udp.UDP) else 6
    return b"\x08\0" + bytes(dpkt.ip.IP(src=ip(source), dst=ip(to), p=protocol, data=data))


def _udp(source, destination, data):
    return dpkt.udp.UDP(sport=source, dport=destination, ulen=8 + len(data), data=data)


# Each is a frame without its MACs.
_DISCOVER = message4(DISCOVER, chaddr=b"\2\0\0\0\0\x99")
DHCP4 = _ipv4(_udp(68, 67, _DISCOVER), "0.0.0.0", "255.255.255.255")
RELAYED4 = _ipv4(_udp(67, 67, _DISCOVER))
RELAYED6 = dhcp_served.frame6(message6(INFORMATION_REQUEST))[12:]
DHCP6 = RELAYED6[:42] + (546).to_bytes(2) + RELAYED6[44:]
DAMAGED6 = DHCP6[:6] + b"\xff\xff" + DHCP6[8:]
TAGGED4 = 3 * b"\x81\0\0\0" + DHCP4
QUERY = _ipv4(_udp(5353, 53, dns_peers.query("a")))
SYN = _ipv4(dpkt.tcp.TCP(sport=1024, dport=53))


@pytest.fixture(scope="module")
def neighbour(running):
    return boot(running)[1]


def boot(node):
    port = node.port(network := node.network("10.0.0.0/24", "fd00::/64"), "10.0.0.5", "fd00::5")
    (guest := node.guest(port)).use("10.0.0.5/24")
    return network, guest


def drops(network):
    listed = json.loads(qdhcp(network).run("nft", "--json", "list", "ruleset"))["nftables"]
    return {
        each["rule"]["comment"]: count
        for each in listed
        for part in each.get("rule", {}).get("expr", ())
        if "comment" in each["rule"] and (count := part.get("counter", {}).get("packets"))
    }


def flood(node, network, frame, senders):
    """Return the seconds that it took, which say how many packets a limit may let through."""
    [own] = node.neutron.ports(network, DHCP_OWNER)
    to = bytes.fromhex(own["mac_address"].replace(":", ""))
    with node.namespace.inside(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0) as raw:
        raw.bind((f"tap{own['id'][:11]}", 0))
        began = time.monotonic()
        for number in range(PACKETS):
            raw.send(to + b"\2\1\0\0" + (number % senders).to_bytes(2) + frame)
        return time.monotonic() - began


def assert_served(guest, resend=30):
    with Wire(guest.name, DEVICE).probe(guest.mac, seconds=20, resend=resend) as probe:
        assert probe.ask4(DISCOVER)["address"] == "10.0.0.5"
        assert probe.ask6(INFORMATION_REQUEST)
    for over in "udp", "tcp":
        with guest.inside():
            reply = dns_peers.exchange(("10.0.0.2", 53), dns_peers.query("host-10-0-0-5"), over)
        assert dns_peers.outcome(reply) == ["10.0.0.5"]


@pytest.mark.parametrize(
    ("frame", "rule", "rate", "metric"),
    [
        (DHCP4, "client_dhcp", network_limits.CLIENT_DHCP, UNKNOWN),
        (DHCP6, "client_dhcp", network_limits.CLIENT_DHCP, UNKNOWN),
        (RELAYED4, "relay_dhcp", DHCP_RATE // 2, UNKNOWN),
        (RELAYED6, "relay_dhcp", DHCP_RATE // 2, UNKNOWN),
        (DAMAGED6, "damaged_dhcp", 0, UNKNOWN),
        (TAGGED4, "nested_vlan", 0, UNKNOWN),
        (QUERY, "client_dns", DNS_RATE // 2, DROPPED),
        (SYN, "client_connections", network_limits.CLIENT_CONNECTIONS, None),
        (DHCP4, "network_dhcp", DHCP_RATE, UNKNOWN),
        (DHCP6, "network_dhcp", DHCP_RATE, UNKNOWN),
        (QUERY, "network_dns", DNS_RATE, DROPPED),
        (SYN, "network_connections", network_limits.NETWORK_CONNECTIONS, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_flood_is_dropped_in_the_kernel(running, neighbour, frame, rule, rate, metric):
    network, guest = boot(running)
    is_one_sender, before = not rule.startswith("network"), metric and running.metric(*metric)
    seconds = flood(running, network, frame, 1 if is_one_sender else PACKETS)
    assert_served(neighbour)
    dropped = drops(network)
    assert dropped.keys() == {rule}
    passed = PACKETS - dropped[rule]
    assert 2 * rate <= passed <= rate * (2 + seconds) + 1
    if metric:
        wait.until(lambda: running.metric(*metric) == before + passed, what=f"{passed} packets")
    assert_served(guest, resend=30 if is_one_sender else 1)
