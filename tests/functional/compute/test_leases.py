"""Real DHCP clients get their leases in host mode, and each tap is matched to the right port."""

import signal
import socket
import subprocess

import dpkt
import pytest

from tests.functional.compute import wire
from tests.support import dhcp_probe, wait
from tests.support.compute_host import METADATA_V6, SERVER_V4, SERVER_V6, own_server
from tests.support.deployment import new_id, owner
from tests.support.dhcp_clients import CLIENTS, DEVICE
from tests.support.fake_neutron.compute_ports import HOST


@pytest.fixture(scope="module")
def network(running):
    return running.network("10.0.0.0/24", "2001:db8::/64")


@pytest.fixture(scope="module")
def vm(running, network):
    return running.boot(network, "10.0.0.5", "2001:db8::5")


def test_a_guest_leases_resolves_and_reads_its_metadata(running):
    vm = running.boot(running.network("10.0.0.0/24"), "10.0.0.5")
    lease = vm.lease("udhcpc")
    vm.configure(lease.address)
    assert vm.resolve(*lease.resolvers, f"{lease.hostname}.openstacklocal") == ["10.0.0.5"]
    for server in SERVER_V4, METADATA_V6:
        assert owner(vm.fetch(server=server)) == vm.port["device_id"]


@pytest.mark.parametrize("client", CLIENTS)
def test_client_gets_an_ipv4_lease(vm, client):
    lease = vm.lease(client)
    assert (lease.address, lease.hostname) == ("10.0.0.5", "host-10-0-0-5")
    assert (lease.routers, lease.resolvers) == (["10.0.0.1"], [own_server(vm.port)])


@pytest.mark.parametrize("client", ["dhclient", "dhcpcd"])
def test_client_gets_an_ipv6_lease(vm, client):
    lease = vm.lease(client, 6)
    assert lease.address == "2001:db8::5"
    assert lease.resolvers == [SERVER_V6 if client == "dhcpcd" else SERVER_V6.partition("%")[0]]


def test_udhcpc_renews_by_unicast_and_starts_over_after_a_nak(running, network, tmp_path):
    vm = running.boot(network, "10.0.0.6").configure()
    script, events = tmp_path / "script", tmp_path / "events"
    script.write_text(f'#!/bin/sh\necho "$1 $ip" >> {events}\n')
    script.chmod(0o755)
    events.touch()

    def wait_for(event):
        wait.until(lambda: event in events.read_text(), what=event)

    argv = [*vm.prefix, "udhcpc", "-f", "-T3", "-A1", "-i", DEVICE, "-s", script]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as client:
        try:
            wait_for("bound 10.0.0.6")
            client.send_signal(signal.SIGUSR1)
            wait_for("renew 10.0.0.6")
            running.neutron.change_port(
                vm.port, fixed_ips=running.neutron.fixed_ips(network, "10.0.0.7")
            )
            wait.until(lambda: vm.wire.offered(vm.mac) == "10.0.0.7", interval=0.1)
            client.send_signal(signal.SIGUSR1)
            wait_for("bound 10.0.0.7")
        finally:
            client.kill()
        said = client.stderr.read()
    assert f"sending renew to server {own_server(vm.port)}" in said
    assert "broadcasting renew" not in said
    assert "received DHCP NAK" in said


def test_a_request_for_another_address_gets_a_nak(vm):
    with vm.wire.probe(vm.mac) as probe:
        reply = probe.ask4(dhcp_probe.REQUEST, {50: socket.inet_aton("10.0.0.99")})
    assert reply[53] == bytes([dhcp_probe.NAK])


def test_claiming_to_be_another_guest_gets_only_the_taps_own_data(running, network, vm):
    other = running.boot(network, "10.0.0.8", "2001:db8::8")
    claims = [(61, b"\1" + wire.packed(vm.mac)), (50, socket.inet_aton("10.0.0.5"))]
    with wire.raw(other) as raw:
        raw.send(wire.discover(other.mac, claimed=vm.mac, options=claims))
        while (got := raw.recv(2048))[34:38] != b"\0\x43\0\x44":
            pass
    reply = dhcp_probe.decode4(dpkt.ethernet.Ethernet(got))
    assert (reply["address"], reply[12]) == ("10.0.0.8", b"host-10-0-0-8")
    with other.wire.probe(other.mac) as probe:
        _, reply = probe.lease6({1: b"\0\3\0\1" + wire.packed(vm.mac)})
    assert list(reply["addresses"]) == ["2001:db8::8"]


@pytest.mark.parametrize("migrating", [False, True])
def test_new_tap_is_served_without_a_fanout(running, migrating):
    with running.neutron.quiet():
        bound = {"binding:host_id": "node-2" if migrating else HOST}
        port = running.port(running.network("10.0.0.0/24"), "10.0.0.9", **bound)
    if migrating:
        running.neutron.inactive[port["id"]] = HOST
    vm = running.host.plug(port, bridged=False)
    assert vm.wire.offered(vm.mac, seconds=10, resend=0.05) == "10.0.0.9"


def test_tap_created_before_its_binding_is_served_without_a_fanout(running, network):
    port = running.port(network, "10.0.0.10", **{"binding:host_id": ""})
    syncs = running.metric("dhcp_syncs_total", "done")
    vm = running.host.plug(port)
    wait.until(lambda: running.metric("dhcp_syncs_total", "done") > syncs)
    with running.neutron.quiet():
        running.neutron.change_port(port, **{"binding:host_id": HOST})
    assert vm.wire.offered(vm.mac, seconds=20, resend=0.1) == "10.0.0.10"


def test_only_one_compute_port_bound_here_may_match_a_tap(running, network):
    first = running.port(network, "10.0.0.11")
    twin = running.port(network, "10.0.0.12", id=first["id"][:11] + new_id()[11:])
    away = running.port(network, "10.0.0.13", **{"binding:host_id": "node-2"})
    router = running.port(network, "10.0.0.14", device_owner="network:router_interface")
    unserved = [running.host.plug(port) for port in (first, away, router)]
    running.boot(network, "10.0.0.15")  # The sync that serves this guest sees all the ports above.
    for vm in unserved:
        assert vm.wire.offered(vm.mac, seconds=0.3) is None
        assert vm.outer not in running.host.rules()

    running.neutron.remove_port(twin)
    assert unserved[0].wire.offered(first["mac_address"], 20, resend=0.1) == "10.0.0.11"
    for vm in unserved:
        vm.unplug()


def test_agent_registers_itself_and_makes_only_filtered_reads(running, vm):
    taps = {name for name in running.host.devices() if name.startswith("tap")}

    def row():
        states = [report.state for report in running.heartbeats(1)]
        counted = (s for s in states if s["configurations"].get("ports") == len(taps))
        return next(counted, None)

    state = wait.until(row)
    assert (state["agent_type"], state["topic"], state["host"]) == ("Host DHCP agent", "N/A", HOST)
    assert "DHCP agent" not in {report.state["agent_type"] for report in running.neutron.reports}
    assert {name for name, _ in running.neutron.calls} == {"get_ports", "get_networks", "bulk_pull"}
    for _, arguments in running.neutron.calls:
        filters = arguments.get("filters") or arguments["filter_kwargs"]
        assert all(filters.values()) or filters == {"id": []}, "an empty list can match everything"
