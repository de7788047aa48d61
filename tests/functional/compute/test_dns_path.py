"""A forwarder behind a router whose next link has a small MTU."""

import asyncio
import socket

import dns.edns
import dns.message
import pytest

from metadata_proxy.protocols.dns import packet
from metadata_proxy.protocols.dns.upstream_server import OwnNamespace, UpstreamServer
from tests.functional.compute.dns_peers import query
from tests.support.dhcp_clients import Namespace

PATHS = {
    "IPv4": (socket.AF_INET, "192.0.2.", "198.51.100.", "/24"),
    "IPv6": (socket.AF_INET6, "2001:db8:1::", "2001:db8:2::", "/64 nodad"),
}


@pytest.fixture(params=PATHS)
def path(request):
    """Yield the host's namespace and the forwarder's socket."""
    family, near, far, length = PATHS[request.param]
    with Namespace() as host, Namespace() as router, Namespace() as server:
        settings = (
            "ipv4.ip_forward=1",
            "ipv6.conf.all.forwarding=1",
            "ipv6.conf.default.accept_dad=0",
        )
        router.run("sysctl", "-qw", *(f"net.{each}" for each in settings))
        for end, prefix, mtu in (host, near, 1500), (server, far, 1280):
            router.ip(
                f"link add r{mtu} mtu {mtu} type veth peer name eth0 mtu {mtu} netns {end.name}",
                f"address add {prefix}1{length} dev r{mtu}",
                f"link set r{mtu} up",
            )
            end.ip(f"address add {prefix}2{length} dev eth0", "link set eth0 up")
        host.ip(f"route add {far}2 via {near}1")
        server.ip(f"route add {near}2 via {far}1")
        with server.inside():
            forwarder = socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        with forwarder:
            forwarder.bind((f"{far}2", 0))
            yield host, forwarder


def test_query_over_the_path_mtu_does_not_fail_others_on_its_socket(path):
    host, forwarder = path
    padding = dns.edns.GenericOption(dns.edns.PADDING, bytes(1350))
    short = packet.parse_query(query("short.example"))
    long = packet.parse_query(query("long.example", use_edns=0, options=[padding]))

    async def scenario():
        loop, replies = asyncio.get_running_loop(), asyncio.Queue()
        upstream = UpstreamServer(*forwarder.getsockname()[:2], 1, OwnNamespace())
        forget = [upstream.send(short, replies.put_nowait)]
        asked, peer = await loop.sock_recvfrom(forwarder, 4096)
        received = loop.create_task(loop.sock_recv(forwarder, 4096))
        while not received.done():  # The first copy may be lost to path MTU discovery.
            forget.append(upstream.send(long, lambda _: None))
            await asyncio.wait([received], timeout=0.1)
        forwarder.sendto(dns.message.make_response(dns.message.from_wire(asked)).to_wire(), peer)
        reply = await replies.get()
        for each in forget:
            each()
        return reply

    with host.inside():
        assert asyncio.run(asyncio.wait_for(scenario(), 30))
