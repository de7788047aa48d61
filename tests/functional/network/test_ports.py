"""DHCP ports, routed segments, load, and what an operator can see."""

import ipaddress

import pytest

from metadata_proxy.agents.network import network_plan
from tests.support import ctl, wait
from tests.support.agent import running as is_running
from tests.support.deployment import new_id
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER, HOST
from tests.support.held_replies import HeldReplies
from tests.support.network_node import address, option

V4 = "10.0.0.0/24"


def unannounced(node, *device_ids):
    """A network with DHCP ports that have these device ids, where {} is ours."""
    with node.neutron.quiet():
        network = node.network(V4)
        ours = network_plan.device_id(HOST, network)
        ports = [
            node.neutron.create_port(
                network, f"10.0.0.{100 + n}", device_id=each.format(ours), device_owner=DHCP_OWNER
            )
            for n, each in enumerate(device_ids)
        ]
    node.neutron.cast("network_create_end", network={"id": network})
    return network, ports


def test_a_reserved_port_is_claimed(running):
    network, [reserved] = unannounced(running, "reserved_dhcp_port")
    running.assert_offered(running.port(network, "10.0.0.5"))
    [own] = running.neutron.ports(network, DHCP_OWNER)
    assert (own["id"], own["device_id"]) == (reserved["id"], network_plan.device_id(HOST, network))


def test_of_two_ports_with_our_device_id_one_is_released(running):
    network, (*twins, foreign) = unannounced(running, "{}", "{}", "dhcp-of-another-agent")
    port = running.port(network, "10.0.0.5")
    kept = {min(twin["id"] for twin in twins), foreign["id"]}
    wait.until(lambda: {p["id"] for p in running.neutron.ports(network, DHCP_OWNER)} == kept)
    running.assert_offered(port)


def test_a_port_whose_reply_was_lost_is_not_made_twice(running):
    def make_and_fail(**arguments):
        running.neutron.create_dhcp_port(**arguments)
        raise RuntimeError("the reply is lost")

    with running.neutron.hook("create_dhcp_port", make_and_fail):
        running.assert_offered(running.port(network := running.network(V4), "10.0.0.5"))
    assert len(running.neutron.ports(network, DHCP_OWNER)) == 1


def test_a_late_cast_does_not_bring_in_another_hosts_network(running):
    with running.neutron.quiet():
        network = running.network(V4)
        running.neutron.hosts[network] = "node-2"
    syncs = running.metric("dhcp_syncs_total", "done")
    running.neutron.create_port(network, "10.0.0.5")
    wait.until(lambda: running.metric("dhcp_syncs_total", "done") > syncs)
    wait.until(lambda: network not in running.states())
    running.wait_gone(network)
    assert running.neutron.ports(network, DHCP_OWNER) == []


def test_two_local_segments_get_a_port_and_a_dnsmasq_each(running):
    segments = [{"id": new_id(), "segmentation_id": 100 + n} for n in range(3)]
    running.neutron.other_segments.add(segments[2]["id"])
    with running.neutron.quiet():
        network = running.network(segments=segments)
        subnets = [
            running.neutron.add_subnet(network, f"10.0.{n}.0/24", segment_id=each["id"])
            for n, each in enumerate(segments)
        ]
        *ports, far = (running.neutron.create_port(network, f"10.0.{n}.5") for n in range(3))
    running.neutron.cast("network_create_end", network={"id": network})
    running.wait_ready(*ports)
    running.assert_offered(*ports)
    assert len(running.neutron.ports(network, DHCP_OWNER)) == 2
    assert far["id"] not in running.neutron.ready
    both = [running.daemon(f"{number}/{network}") for number in (100, 101)]
    for port in far, ports[0]:
        running.neutron.remove_port(port)
    running.assert_offered(running.port(network, "10.0.0.5"))
    assert running.daemons(network) == set(both)
    running.neutron.delete_subnet(subnets[0])
    wait.until(lambda: len(running.neutron.ports(network, DHCP_OWNER)) == 1)
    running.assert_offered(running.port(network, "10.0.1.6"), ports[1])
    assert running.daemons(network) == {both[1]}
    running.neutron.delete_network(network)
    running.wait_gone(network)


def test_churn_costs_few_reloads_and_no_fetch(running):
    network = running.network("10.0.0.0/16")
    running.port(network, "10.0.0.5")
    reloads = running.metric("dhcp_dnsmasq_total", "reload")
    fetches = running.neutron.count("get_network_info")
    for number in range(500):
        port = running.neutron.create_port(network, f"10.0.{1 + number // 250}.{1 + number % 250}")
        if number % 100:
            running.neutron.remove_port(port)
    running.assert_offered(running.port(network, "10.0.0.6"))
    assert 0 < running.metric("dhcp_dnsmasq_total", "reload") - reloads < 100
    assert running.neutron.count("get_network_info") == fetches
    lines = [line.split(",") for line in running.file(network, "host").read_text().splitlines()]
    guests = running.neutron.ports(network, "compute:nova")
    assert sorted((n[0], n[2]) for n in lines) == [(p["mac_address"], address(p)) for p in guests]
    wait.until(lambda: running.metric("dhcp_queue_depth", "host") == 0)
    assert running.metric("dhcp_served_seconds_count") >= len(guests)


def test_a_frozen_network_holds_up_no_other(running):
    frozen, other = running.network(V4), running.network(V4)
    running.port(frozen, "10.0.0.5")
    dnsmasq = running.freeze(frozen)
    waiting = running.neutron.create_port(frozen, "10.0.0.6")
    running.assert_offered(running.port(other, "10.0.0.5"))
    assert waiting["id"] not in running.neutron.ready
    assert running.states()[frozen] == "pending"
    dnsmasq.resume()
    running.wait_ready(waiting)


def test_ctl_lists_networks_and_explains_an_offer(running):
    network = running.network(V4)
    port = running.port(network, "10.0.0.5", **option("tftp-server", "10.0.0.9"))
    wait.until(lambda: running.states()[network] == "served")
    [row] = (each for each in running.ctl("networks")["networks"] if each["id"] == network)
    assert (row["ports"], row["pids"], row["error"]) == (2, [running.daemon(network).pid], "")
    offer = running.ctl("offer", port["id"])
    assert [(each["address"], each["leased"]) for each in offer["addresses"]] == [
        ("10.0.0.5", True)
    ]
    assert [each["code"] for each in offer["options"]] == [66]
    assert "10.0.0.1" in ctl.run("offer", port["id"], "--config-file", running.config).stdout
    assert ctl.run("offer", new_id(), "--config-file", running.config).returncode == 1


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.long)])
def test_new_ports_are_reported_ahead_of_a_restarts_batches(node, count):
    with node.neutron.quiet():
        network, first = node.network("10.0.0.0/16"), ipaddress.ip_address("10.0.1.0")
        old = [node.neutron.create_port(network, str(first + n)) for n in range(count)]
    old_ids, held = {port["id"] for port in old}, HeldReplies()
    node.callback(held.release)
    node.neutron.hooks["dhcp_ready_on_ports"] = lambda port_ids: (
        old_ids & set(port_ids) and held.hold(port_ids)
    )
    node.start()
    wait.until(lambda: held.waiting, 90)
    node.assert_offered(node.port(network, "10.0.0.5"))
    assert not old_ids & set(node.neutron.ready)
    wait.until(lambda: node.metric("dhcp_queue_depth", "ready") >= count)
    held.release()
    node.wait_ready(*old, timeout=90)
    assert max(len(given.get("port_ids", ())) for _, given in node.neutron.calls) == 64


def test_kill_scripts_send_the_signals(node):
    record = node.folder / "signals"
    for program in "dnsmasq", "haproxy":
        script = node.bin / f"{program}-kill"
        script.write_text(f'#!/bin/bash\necho {program} "$@" >> {record}\nkill -$1 $2\n')
        script.chmod(0o755)
    node.start(enable_isolated_metadata=True)
    network = node.network(V4)
    node.port(network, "10.0.0.5")
    dnsmasq, haproxy = node.daemon(network), node.daemon(network, "haproxy")
    node.assert_offered(node.port(network, "10.0.0.6"))
    node.neutron.delete_network(network)
    node.wait_gone(network)
    assert not any(map(is_running, (dnsmasq, haproxy)))
    assert set(record.read_text().splitlines()) == {
        f"dnsmasq HUP {dnsmasq.pid}",
        f"dnsmasq 15 {dnsmasq.pid}",
        f"haproxy 15 {haproxy.pid}",
    }


def test_a_flat_segment_has_the_stock_agents_folder_and_keeps_its_leases(node):
    """The files start in an unrouted network's folder, where earlier releases put them."""
    node.start()
    network = node.network()
    subnet = node.neutron.add_subnet(network, "fd00:1::/64")
    guest = node.guest(node.port(network, "fd00:1::5"))
    guest.lease("dhclient", 6)
    lease = wait.until(lambda: node.leases(network).get("fd00:1::5"))
    [own] = node.neutron.ports(network, DHCP_OWNER)
    devices = node.namespace.show("link", "show", f"tap{own['id'][:11]}")
    assert node.agent.stop() == 0
    subnet["segment_id"] = new_id()
    segment = {"id": subnet["segment_id"], "segmentation_id": None}
    node.neutron.networks[network]["segments"] = [segment]

    node.start()
    node.port(network, "fd00:1::6")
    dnsmasq = node.daemon(flat := f"None/{network}")
    assert node.daemons(network) == {dnsmasq}
    assert dnsmasq.environ()["PROCESS_TAG"] == f"dnsmasq-{flat}"
    assert node.leases(flat)["fd00:1::5"][1:3] == lease[1:3]
    assert node.namespace.show("link", "show", f"tap{own['id'][:11]}") == devices
    assert [each["device_id"] for each in node.neutron.ports(network, DHCP_OWNER)] == [
        network_plan.device_id(HOST, network)
    ]
    assert node.agent.stop() == 0
    # The stock agent leaves this empty folder beside the segment's.
    (node.folder / "dhcp" / network).mkdir()

    node.start()
    node.port(network, "fd00:1::7")
    assert node.daemons(network) == {dnsmasq}
    node.neutron.delete_network(network)
    node.wait_gone(network)
