"""What an operator sees of the guests in host mode: their list, the log and the metrics."""

import re
import time

import dns.message
import dns.query
import dpkt
import pytest

from metadata_proxy.ctl import access
from metadata_proxy.monitoring.health import status
from metadata_proxy.monitoring.logs.guest_log import LINES_AT_ONCE, LINES_PER_SECOND
from tests.functional.compute import wire
from tests.functional.compute.test_identity import answer
from tests.support import wait
from tests.support.compute_host import SERVER_V4

OPTIONS = {"debug": True, "host_dns_queries_per_second": 20}
V4, V6 = "10.0.0.5", "2001:db8::5"


def boot(site):
    return site.boot(site.network("10.0.0.0/24", "2001:db8::/64"), V4, V6)


def listed(site, vm):
    path = site.folder / "metadata-proxy.dhcp" / status.SOCKET
    guests = access.ask_agent(path, "/guests", 30)["guests"]
    return next((each for each in guests if each["tap"] == vm.outer), {})


def wait_state(site, vm, state):
    return wait.until(lambda: (g := listed(site, vm)).get("state") == state and g, what=state)


def wait_result(site, vm, service, result):
    wait.until(lambda: listed(site, vm)[service]["last_result"] == result, what=f"{result}")


def wait_line(site, text):
    wait.until(lambda: text in site.agent.output, what=text)


def ids(vm):
    return f"{vm.port['id']} on network {vm.port['network_id']}"


def test_leases_are_listed_counted_and_logged(running):
    vm = boot(running)
    guest = wait_state(running, vm, "served")
    assert (guest["port_id"], guest["instance_id"]) == (vm.port["id"], vm.port["device_id"])
    assert (guest["addresses"], guest["dhcp"]["last_at"]) == ([V4, V6], None)
    kinds = "offer", "ack", "advertise", "reply"
    before = {kind: running.metric("dhcp_replies_total", kind) for kind in kinds}

    assert vm.lease("udhcpc").address == V4
    wait_result(running, vm, "dhcp", "ack")
    assert vm.lease("dhclient", 6).address == V6
    wait_result(running, vm, "dhcp", "reply")
    wait.until(lambda: all(running.metric("dhcp_replies_total", k) > before[k] for k in kinds))
    for exchange in "4 DISCOVER got offer", "4 REQUEST got ack", "6 SOLICIT got advertise":
        wait_line(running, f"Port {ids(vm)}: DHCPv{exchange}")


def test_a_nak_a_cached_reply_and_a_request_without_a_reply_are_recorded(running):
    vm, naks = boot(running), running.metric("dhcp_replies_total", "nak")
    with vm.wire.probe(vm.mac, seconds=30) as probe, wire.raw(vm) as raw:
        for _ in range(2):  # The second round's replies come from the cache.
            assert probe.ask4(1)["address"] == V4
            wait_result(running, vm, "dhcp", "offer")
            assert probe.ask4(3, {50: bytes([10, 0, 0, 99])})[53] == b"\6"
            wait_result(running, vm, "dhcp", "nak")
        release = dpkt.dhcp.DHCP(chaddr=wire.packed(vm.mac), opts=[(53, b"\7")])
        raw.send(wire.to_dhcp(vm.mac, bytes(release)))
    wait_result(running, vm, "dhcp", "no reply")
    assert running.metric("dhcp_replies_total", "nak") >= naks + 2


@pytest.mark.parametrize("ask", [dns.query.udp, dns.query.tcp])
def test_dns_queries_are_recorded_and_timed(running, ask):
    vm, timed = boot(running).configure(), running.metric("dns_seconds_count")
    for name, code in ("host-10-0-0-5", 0), ("version.bind", 4):
        query = dns.message.make_query(name, "A", "CH" if code else "IN")
        with vm.inside():
            assert ask(query, SERVER_V4, timeout=30).rcode() == code
        wait_result(running, vm, "dns", code)
    assert listed(running, vm)["dns"]["requests"] == 2
    assert running.metric("dns_seconds_count") == timed + 2
    with vm.inside():
        ask(query, SERVER_V4, timeout=30)
    wait.until(lambda: running.metric("dns_seconds_count") == timed + 3, what="the periodic flush")


def test_a_taps_whole_life_is_listed_and_logged(running):
    vm = boot(running)
    network = vm.port["network_id"]
    wait_line(running, f"Matched {vm.outer} to port {ids(vm)}")
    wait_line(running, f"Added network {network}")
    running.neutron.change_port(vm.port, admin_state_up=False)
    assert wait_state(running, vm, "disabled")["problem"] == "the port is disabled"
    running.neutron.remove_port(vm.port)
    assert "no usable port" in wait_state(running, vm, "unmatched")["problem"]
    wait_line(running, f"Gave up {vm.outer} of port {ids(vm)}: Neutron no longer lists")
    wait_line(running, f"Removed network {network}")
    vm.unplug()
    wait.until(lambda: not listed(running, vm), what="the tap to go")
    assert running.agent.output.count(f"Matched {vm.outer}") == 1
    assert re.search(r"INFO .* Synced in [\d.]+ s: ports=[1-9]\d* networks=", running.agent.output)


def test_a_moved_ports_new_instance_is_not_shown_as_asking(running):
    vm = boot(running).configure()
    wait_state(running, vm, "served")
    assert vm.wire.offered(vm.mac, seconds=30) == V4
    successor = running.nova.add_instance("successor")
    running.neutron.change_port(vm.port, device_id=successor.id, project_id=successor.project_id)
    assert "another instance" in wait_state(running, vm, "failing")["problem"]
    assert answer(vm).status == 404
    wait_result(running, vm, "metadata", 404)
    guest = listed(running, vm)
    assert (guest["instance_id"], guest["dhcp"]["requests"]) == ("", 0)


@pytest.mark.parametrize(
    ("frame", "limit", "service"),
    [
        ("discover", "frame_rate", "dhcp"),
        ("dns udp4", "dns_rate", "dns"),
        ("http4", "connection_rate", "metadata"),
    ],
)
def test_the_kernels_drops_are_counted_by_guest_and_limit(running, frame, limit, service):
    vm, before = boot(running), running.metric("drops_total", limit)
    frame = wire.ours(vm.mac, V4)[frame]
    with wire.raw(vm) as raw:

        def flood():
            for _ in range(1000):
                raw.send(frame)
            return listed(running, vm)[service]["dropped"]

        wait.until(flood, what="drops")
    wait.until(
        lambda: (
            listed(running, vm)[service]["dropped"] == running.metric("drops_total", limit) - before
        ),
        what="the guest's count to equal the metric",
    )
    guest = listed(running, vm)
    assert [name for name in ("dhcp", "dns", "metadata") if guest[name]["dropped"]] == [service]


def test_a_guests_dhcp_lines_are_bounded(running):
    vm, calm, began = boot(running), boot(running), time.monotonic()
    with vm.wire.probe(vm.mac, seconds=30) as probe:
        for _ in range(100):
            assert probe.ask4(1)
    assert calm.wire.offered(calm.mac, seconds=30) == V4
    wait_line(running, f"Port {ids(calm)}: DHCPv4 DISCOVER got offer")
    lines = running.agent.output.count(f"Port {ids(vm)}: DHCP")
    assert 0 < lines <= LINES_AT_ONCE + LINES_PER_SECOND * (time.monotonic() - began)
