"""Follows docs/moving.md to host mode and back, under guests that never stop asking."""

import contextlib

import pytest

from tests.interop.ovs.busy_guests import BusyGuests
from tests.interop.ovs.runbook import Runbook
from tests.interop.ovs.servers import LEASES, start_central
from tests.lab import services
from tests.lab.ovs_node import OURS, PATIENCE
from tests.lab.running_guest import RunningGuest
from tests.support import wait


@pytest.fixture
def guests(lab, nodes):
    with contextlib.ExitStack() as stack:
        stack.callback(start_central, nodes.network)

        @stack.callback
        def restore_scheduling():
            if "network_auto_schedule = false" in (lab.etc / "server.ini").read_text():
                services.restart_neutron(lab)

        for compute in nodes.computes:
            stack.callback(compute.stop, OURS)
        yield stack.enter_context(BusyGuests())


@pytest.mark.timeout(900)
@pytest.mark.long
def test_running_guests_are_served_through_a_move_to_host_mode_and_back(
    lab, cloud, nodes, nova, guests
):
    page, central, host = Runbook(lab), nodes.network, nodes.computes[0].host
    row = central.wait_for_row("DHCP agent")["id"]

    def scheduled():
        return cloud.call("GET", f"agents/{row}/dhcp-networks")["networks"]

    def dhcp_ports(*servers):
        return [port for server in servers for port in nova.dhcp_ports(server.guest)]

    def wait_for_status(status, *servers):
        def have_it():
            return [port["status"] for port in dhcp_ports(*servers)] == [status] * len(servers)

        wait.until(have_it, PATIENCE, f"the DHCP ports to be {status}", interval=1)

    routed = cloud.network("10.5.0.0/24", router=cloud.router(**nodes.hints), **nodes.hints)
    isolated = cloud.network("10.6.0.0/24", **nodes.hints)
    old = nova.boot(
        cloud.port(routed, "routed", host=host), cloud.port(isolated, "isolated", host=host)
    ).values()
    for server in old:
        guests.add(server)
    first_ports = [port["id"] for port in dhcp_ports(*old)]

    options = page.options("Start the host agents")
    with guests.changing_servers():
        for compute in nodes.computes:
            compute.start_ours(**LEASES, **options)
        for compute in nodes.computes:
            compute.wait_ready()
    services.restart_neutron(lab, page.options("Stop scheduling networks"))
    page.follow("Remove the networks from the central agents")
    meanwhile = cloud.port(routed, "meanwhile", host=host)
    wait.until(lambda: "qdhcp-" not in central.call("ip", "netns"), PATIENCE, interval=0.5)
    central.stop(OURS)

    # These have zone hints, although the zone's only DHCP agent is disabled and stopped.
    bare, reserved = (cloud.network(f"10.{n}.0.0/24", **nodes.hints) for n in (7, 8))
    page.follow("New subnets in host mode", network=reserved.network_id)
    new = nova.boot(
        meanwhile,
        cloud.port(bare, "bare", host=host),
        cloud.port(bare, "debian", host=host),
        cloud.port(reserved, "reserved", host=host),
    )
    for name in "meanwhile", "reserved":
        assert guests.add(new[name]).leases()[0].server == nova.dhcp_address(new[name].guest)
    link_local = guests.add(new["bare"], renews_routes=True)
    assert link_local.leases()[0].is_link_local
    keeps_routes = guests.enter_context(RunningGuest(new["debian"].vm))
    new["debian"].assert_answered(keeps_routes)
    assert scheduled() == []
    wait_for_status("DOWN", *old)
    kept = dhcp_ports(*old, new["reserved"])
    assert [port["device_id"] for port in kept] == ["reserved_dhcp_port"] * 3
    assert [port["id"] for port in kept[:2]] == first_ports
    guests.assert_undisturbed()

    services.restart_neutron(lab, page.options("Schedule networks again"))
    page.follow("Enable the central agents")
    options = page.options("Start the central agents")
    awaited = {bare.network_id, routed.network_id, *(port["id"] for port in kept)}
    assert awaited <= set(page.follow("Check that every network is served"))
    start_central(central, **options)
    wait_for_status("ACTIVE", *old, new["reserved"], new["bare"])
    assert not awaited & set(page.follow("Check that every network is served"))
    assert [port["id"] for port in dhcp_ports(*old, new["reserved"])] == [p["id"] for p in kept]
    lease, address = link_local.renewed(), nova.dhcp_address(new["bare"].guest)
    assert (lease.server, lease.resolvers) == (address, [address])
    assert keeps_routes.renewed().server == address
    with guests.changing_servers():
        for compute in nodes.computes:
            compute.stop(OURS)
    assert not nodes.computes[0].our_flows()
    guests.assert_undisturbed()
    # The page's known limit: this guest is served once it has forgotten host mode's MAC.
    keeps_routes.forget_neighbours()
    assert keeps_routes.instance_id() == new["debian"].guest.instance_id
    assert page.left == []
