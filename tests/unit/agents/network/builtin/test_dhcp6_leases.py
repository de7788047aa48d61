"""The DHCPv6 leases that dnsmasq finds after a switch back."""

import socket
from dataclasses import replace
from unittest import mock

import pytest

from metadata_proxy.agents.network.builtin import dhcp6_leases
from metadata_proxy.protocols.dhcp import packet6
from metadata_proxy.protocols.dhcp.lease_times import FOREVER
from tests.support import dhcp_samples as samples

PORT = samples.port(*samples.DUAL)


@pytest.fixture
def record(monkeypatch):
    monkeypatch.setattr(dhcp6_leases, "time", mock.Mock(**{"time.return_value": 1000}))
    record = dhcp6_leases.Dhcp6Leases()
    record.on_change = mock.Mock()
    return record


def reply(client=b"\0\7", seconds=600, kind=packet6.REPLY):
    address = socket.inet_pton(socket.AF_INET6, "fd00::5") + seconds.to_bytes(4) * 2
    association = (258).to_bytes(4) + bytes(8) + packet6.option(packet6.ADDRESS, address)
    options = [(packet6.CLIENT_ID, client), (packet6.ASSOCIATION, association)]
    return bytes([kind, 0, 0, 0]) + packet6.options(options)


def lines(record, port=PORT, earlier=""):
    owners = {ip.address: port for ip in port.fixed_ips}
    head, *rest = record.text(0, b"\0\3", lambda: earlier, owners.get).splitlines()
    assert head == "duid 00:03"
    return rest


@pytest.mark.parametrize(("seconds", "expiry"), [(600, 1600), (FOREVER, 0)])
def test_an_address_has_only_its_latest_lease(record, seconds, expiry):
    for client in b"\0\6", b"\0\7":
        record.note(0, PORT, packet6.REQUEST, reply(client, seconds))
    assert lines(record) == [f"{expiry} 258 fd00::5 * 00:07"]
    assert record.on_change.called


@pytest.mark.parametrize("given", [reply(kind=packet6.ADVERTISE), reply(seconds=0)])
def test_an_offer_or_a_withdrawal_is_no_lease(record, given):
    record.note(0, PORT, packet6.SOLICIT, given)
    assert (lines(record), record.on_change.called) == ([], False)


def test_only_its_holder_releases_a_lease(record):
    record.note(0, PORT, packet6.REQUEST, reply())
    for client, count in (b"\0\6", 1), (b"\0\7", 0):
        record.note(0, PORT, packet6.RELEASE, reply(client, 0))
        assert len(lines(record)) == count


def test_dnsmasqs_leases_are_kept_until_their_address_leaves_its_port(record):
    kept = "1200 9 fd00::5 web 00:09"
    earlier = f"0 {PORT.mac} 10.0.0.5 * *\nduid 00:01\n{kept}\n1200 9 fd00::6 gone 00:08\n"
    assert lines(record, earlier=earlier) == [kept]
    assert lines(record, replace(PORT, mac="fa:16:3e:00:00:09"), earlier) == []
    assert lines(record, earlier=earlier) == []
