"""Real DHCP clients: on the agent's own link, behind real relays, and beside a real dnsmasq."""

import contextlib
import socket
import subprocess

import dpkt
import pytest

from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from metadata_proxy.sources.neutron.parsing import parse_snapshot
from tests.lab import install
from tests.support import bare_dnsmasq, running_client, wait
from tests.support.deployment import new_id
from tests.support.dhcp_clients import DEVICE, Guest
from tests.support.dhcp_probe import ACK, DISCOVER, NAK, REQUEST, SOLICIT, Wire, decode6
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER
from tests.support.host_packets import association, ip, message4
from tests.support.network_node import bridge
from tests.support.running_client import CLIENTS, RunningClient

OPTIONS = {"dhcp_renewal_time": 3}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_takes_and_renews_its_lease(running, client):
    install.apt(*running_client.PACKAGES)
    guest = running.guest(running.port(running.network("10.0.0.0/24"), "10.0.0.5"))
    with RunningClient(guest, client, DEVICE) as leases:
        leases.wait_for_renewals()
        assert leases.resolvers(DEVICE) == ["10.0.0.2"]
        assert guest.resolve("10.0.0.2", "host-10-0-0-5") == ["10.0.0.5"]


@pytest.mark.parametrize("client", ["dhclient", "dhcpcd"])
def test_a_client_takes_a_dhcpv6_lease(running, client):
    guest = running.guest(running.port(running.network("fd00::/64"), "fd00::5"))
    lease = guest.lease(client, 6)
    assert (lease.address, lease.resolvers) == ("fd00::5", ["fd00::2"])


@pytest.mark.long
def test_a_client_renews_its_dhcpv6_lease(node):
    """The shortest lease is renewed after a minute."""
    node.start(dhcp_mode="builtin", dhcp_lease_duration=120)
    guest = node.guest(node.port(node.network("fd00::/64"), "fd00::5"))
    script, log, leases = (node.folder / f"dhclient.{each}" for each in ("sh", "log", "leases"))
    script.write_text(f'#!/bin/sh\necho "$reason $new_ip6_address" >> {log}\n')
    script.chmod(0o755)
    for each in log, leases:
        each.touch()
    argv = ["dhclient", "-6", "-d", "--no-pid", "-sf", script, "-lf", leases, DEVICE]
    node.callback(node.enter_context(subprocess.Popen([*guest.prefix, *argv])).kill)
    wait.until(lambda: "RENEW6 fd00::5" in log.read_text(), 100, "a renewal", interval=0.5)
    assert "REBIND6" not in log.read_text()


def _dnsmasq(_):
    usual = [
        "--keep-in-foreground",
        "--port=0",
        "--conf-file=/dev/null",
        "--pid-file=",
        "--user=root",
    ]
    relays = ["--dhcp-relay=10.0.1.1,10.0.0.2", "--dhcp-relay=fd00:1::1,fd00::2"]
    return [["dnsmasq", *usual, "--log-facility=-", "--leasefile-ro", *relays]]


def _dhcrelay(far):
    """It adds option 82 and an interface id, and does not state a DHCPv6 client's MAC."""
    install.apt("isc-dhcp-relay")
    return [
        ["dhcrelay", "-4", "-d", "--no-pid", "-a", "-id", far, "-iu", DEVICE, "10.0.0.2"],
        ["dhcrelay", "-6", "-d", "--no-pid", "-I", "-l", far, "-u", f"fd00::2%{DEVICE}"],
    ]


@pytest.mark.parametrize("relay", [_dnsmasq, pytest.param(_dhcrelay, marks=pytest.mark.long)])
def test_a_guest_on_another_segment_is_served_through_a_relay(running, relay):
    near, far = ({"id": new_id(), "segmentation_id": number} for number in (100, 101))
    running.neutron.other_segments.add(far["id"])
    with running.neutron.quiet():
        network = running.network(segments=[near, far])
        for segment, cidrs in (near, "10.0.0.0/24 fd00::/64"), (far, "10.0.1.0/24 fd00:1::/64"):
            for cidr in cidrs.split():
                running.neutron.add_subnet(network, cidr, segment_id=segment["id"])
        port = running.neutron.create_port(network, "10.0.1.5", "fd00:1::5")
        local = running.neutron.create_port(network, "10.0.0.5")
    running.neutron.cast("network_create_end", network={"id": network})
    running.wait_ready(local)
    router = running.guest({"network_id": network, "mac_address": "02:00:00:00:00:01"})
    router.use("10.0.0.1/24", "fd00::1/64")
    router.run("sysctl", "net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1")

    with Guest(port["mac_address"], router) as guest, contextlib.ExitStack() as relays:
        router.ip(*(f"address add {a} dev {guest.outer}" for a in ("10.0.1.1/24", "fd00:1::1/64")))
        for argv in relay(guest.outer):
            relays.callback(relays.enter_context(subprocess.Popen([*router.prefix, *argv])).kill)
        lease = guest.lease("dhclient", 6)
        assert (lease.address, lease.resolvers) == ("fd00:1::5", ["fd00::2"])
        with RunningClient(guest, "udhcpc", DEVICE) as leases:
            [route] = guest.show("route", "get", "10.0.0.2")
            assert (route["prefsrc"], route["gateway"]) == ("10.0.1.5", "10.0.1.1")
            leases.wait_for_renewals()
            assert guest.resolve(*leases.resolvers(DEVICE), "host-10-0-0-5") == ["10.0.0.5"]
    assert running.ask(port, seconds=1) is None


def replies_by(probe, server):
    """The types of this server's replies so far, except its offers."""
    frames = [each for each in probe.heard if each.src.hex(":") == server["mac_address"]]
    found = [
        ("v4", dict(dpkt.dhcp.DHCP(udp.data).opts)[53][0])
        if udp.dport == 68
        else ("v6", udp.data[0])
        for udp in (each.data.data for each in frames)
    ]
    return sorted(each for each in found if each[1] != 2)


def test_beside_dnsmasq_each_server_answers_only_what_is_meant_for_it(running):
    with running.neutron.quiet():
        network = running.network("10.0.0.0/24", "fd00::/64")
        theirs = running.neutron.create_port(
            network, "10.0.0.2", "fd00::2", device_owner=DHCP_OWNER
        )
    running.neutron.cast("network_create_end", network={"id": network})
    port = running.port(network, "10.0.0.5", "fd00::5")
    [ours] = (
        each for each in running.neutron.ports(network, DHCP_OWNER) if each["id"] != theirs["id"]
    )
    # The bridge learns no MACs, so each server sees the other's unicasts too.
    running.namespace.ip(f"link set {bridge(network)} type bridge ageing_time 0")
    snapshot = parse_snapshot(running.neutron.get_network_info(network))
    ports = [each for each in snapshot.ports.values() if each.id != theirs["id"]]
    guest, peer = running.guest(port), running.guest(theirs)
    guest.use("10.0.0.5/24")
    with (
        bare_dnsmasq.serving(peer, DEVICE, snapshot.network, ports, DhcpSettings()),
        Wire(guest.name, DEVICE).probe(guest.mac, seconds=20, resend=20) as probe,
    ):
        duids = {}

        def both_have_advertised():
            probe.ask6(SOLICIT, dict([association()]))
            duids.update({f.src.hex(":"): decode6(f.data.data.data)[2] for f in probe.heard})
            return len(duids) == 2

        wait.until(both_have_advertised, interval=0.2)
        for server, address in (theirs, "10.0.0.2"), (ours, "10.0.0.3"), (theirs, "10.0.0.2"):
            probe.ask4(DISCOVER)
            ack = probe.ask4(REQUEST, {50: ip("10.0.0.5"), 54: ip(address)})
            assert (ack[54], sorted(ack[6][3::4])) == (ip(address), [2, 3])
            with guest.inside(), socket.socket(type=socket.SOCK_DGRAM) as client:
                client.bind(("", 68))
                client.settimeout(20)
                mac = bytes.fromhex(guest.mac.replace(":", ""))
                client.sendto(
                    message4(REQUEST, address="10.0.0.5", chaddr=mac).ljust(300, b"\0"),
                    (address, 67),
                )
                while (received := client.recvfrom(1500))[0][4:8] != b"\1\2\3\4":
                    pass  # It is the slower server's offer.
                assert received[1] == (address, 67)
            assert probe.ask4(REQUEST, {50: ip("10.0.0.99"), 54: ip(address)})[53][0] == NAK
            named = {2: duids[server["mac_address"]]} | dict([association("fd00::5")])
            for kind in 3, 5, 8:  # A request, a renewal and a release.
                assert probe.ask6(kind, named)[2] == named[2]
        # We answer in order, so any stray reply of ours would come before these.
        probe.ask4(REQUEST, {50: ip("10.0.0.5"), 54: ip("10.0.0.3")})
        probe.ask6(3, named | {2: duids[ours["mac_address"]]})
        one_round = [("v4", ACK), ("v4", ACK), ("v4", NAK), *[("v6", 7)] * 3]
        assert replies_by(probe, ours) == sorted([*one_round, ("v4", ACK), ("v6", 7)])
        assert replies_by(probe, theirs) == sorted(one_round * 2)
        assert guest.lease("dhclient").address == "10.0.0.5"
