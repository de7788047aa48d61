"""Real tap devices, as QEMU opens them, and as many as a large host has."""

import fcntl
import os
import select
import socket
import struct

import dpkt
import pytest

from metadata_proxy.privileged import links
from tests.functional.compute import persistent_tap, wire
from tests.support import dhcp_probe, wait
from tests.support.agent import DHCP_WORKER
from tests.support.compute_host import tap_name
from tests.support.dhcp_clients import Guest, Namespace

_TUNSETIFF, _IFF_TAP, _IFF_NO_PI = 0x400454CA, 0x2, 0x1000


class Tap:
    """The guest's end of a tap on the port's bridge. Closing it deletes the device."""

    def __init__(self, site, port):
        self.mac, self.address = port["mac_address"], port["fixed_ips"][0]["ip_address"]
        with site.host.inside():
            self.file = site.enter_context(open("/dev/net/tun", "r+b", buffering=0))  # noqa: SIM115
        request = struct.pack("16sH22x", tap_name(port).encode(), _IFF_TAP | _IFF_NO_PI)
        fcntl.ioctl(self.file, _TUNSETIFF, request)
        site.host.ip(f"link set {tap_name(port)} up master {site.host.bridge(port['network_id'])}")

    def is_served(self):
        self.file.write(wire.discover(self.mac))
        while select.select([self.file], [], [], 0.05)[0]:
            if (got := os.read(self.file.fileno(), 2048))[34:38] == b"\0\x43\0\x44":
                assert dhcp_probe.decode4(dpkt.ethernet.Ethernet(got))["address"] == self.address
                return True
        return False


def test_a_reader_that_remembers_replies_sees_each_change_of_a_tap_at_once():
    with Namespace() as host:
        host.ip("tuntap add tap0 mode tap")
        with host.inside():
            reader, index = links.LinkReader(), socket.if_nametoindex("tap0")
        seen = []

        def look():
            with host.inside():
                seen.append(links.read(index))
                assert reader.read(index) == reader.read(index) == seen[-1]

        look()
        for _ in range(2):
            persistent_tap.open_tap(host, "tap0").close()
            look()
        for change in "set tap0 alias a", "set tap0 alias b", "set tap0 name tap1", "del tap1":
            host.ip(f"link {change}")
            look()
    assert len(set(seen)) == 7
    assert seen[-1] is None


def test_a_tap_is_served_and_its_tagged_frames_pass(running):
    network = running.network("10.0.0.0/24")
    tap = Tap(running, running.port(network, "10.0.0.5"))
    wait.until(tap.is_served)
    neighbour = Guest("02:00:00:00:00:01", running.host, running.host.bridge(network))
    with neighbour, wire.raw(neighbour) as received:
        tap.file.write(wire.discover(tap.mac))
        tap.file.write(wire.tagged(last := wire.to_dhcp(tap.mac, b"tagged")))
        while (got := received.recv(2048))[6:12] != wire.packed(tap.mac):
            pass
    assert got == last


@pytest.mark.long
def test_520_taps_are_served_after_a_worker_restart_and_after_half_are_removed(running):
    """This is more taps than fit into one nftables transaction."""
    network = running.network("10.1.0.0/16")
    with running.neutron.quiet():
        ports = [running.port(network, f"10.1.{n // 200}.{n % 200 + 2}") for n in range(520)]
    taps = [Tap(running, port) for port in ports]
    for tap in taps:
        wait.until(tap.is_served)

    (worker := running.agent.child(DHCP_WORKER)).kill()
    running.agent.child(DHCP_WORKER, other_than=[worker])
    for tap in taps:
        wait.until(tap.is_served)

    for tap in taps[:260]:
        tap.file.close()
    wait.until(lambda: running.host.rules().count("ether saddr != ") in (260, 261), interval=0.5)
    for tap in taps[260:]:
        wait.until(tap.is_served)
    assert "Cannot redirect" not in running.agent.output
