"""Each kind of request that a guest makes, sent once with no retry. Each checks its answer."""

import secrets
import socket

import dns.message
import dns.query
import dns.rcode

from tests.support.compute_host import METADATA_V6, SERVER_V4
from tests.support.deployment import owner
from tests.support.dhcp_clients import DEVICE, offered

# What tests.functional.compute.dns_peers.Upstream answers.
_OUTSIDE = "192.0.2.1"


def address_of(vm):
    return vm.port["fixed_ips"][0]["ip_address"]


def dhcp(vm, seconds):
    assert offered(vm.ask(DEVICE, vm.mac, seconds=seconds)) == address_of(vm)


def _resolve(vm, seconds, name, kind, expected):
    query = dns.message.make_query(name, "A")
    with vm.inside():
        reply = (dns.query.tcp if kind == socket.SOCK_STREAM else dns.query.udp)(
            query, SERVER_V4, timeout=seconds
        )
    found = [record.to_text() for records in reply.answer for record in records]
    assert found == [expected], dns.rcode.to_text(reply.rcode())


def _local(kind):
    def ask(vm, seconds):
        name = "host-" + address_of(vm).replace(".", "-")
        _resolve(vm, seconds, name, kind, address_of(vm))

    return ask


def _forwarded(kind):
    def ask(vm, seconds):
        # A new name each time, so that no cache answers.
        _resolve(vm, seconds, f"n{secrets.token_hex(6)}.example.org", kind, _OUTSIDE)

    return ask


def _metadata(server):
    def ask(vm, seconds):
        assert owner(vm.fetch(server=server, timeout=seconds)) == vm.port["device_id"]

    return ask


KINDS = {
    "DHCP": dhcp,
    "local DNS over UDP": _local(socket.SOCK_DGRAM),
    "local DNS over TCP": _local(socket.SOCK_STREAM),
    "forwarded DNS over UDP": _forwarded(socket.SOCK_DGRAM),
    "forwarded DNS over TCP": _forwarded(socket.SOCK_STREAM),
    "metadata over IPv4": _metadata(SERVER_V4),
    "metadata over IPv6": _metadata(METADATA_V6),
}
