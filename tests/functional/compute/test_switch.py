"""Real Open vSwitch. Its userspace datapath sees frames before nftables, so flows drop them."""

import contextlib
import itertools
import re
import socket

import dpkt
import pytest

from metadata_proxy.privileged.drop_flows import COOKIE
from tests.functional.compute import wire
from tests.functional.compute.open_vswitch import add_bridge
from tests.support import ctl, guest, units, wait
from tests.support.agent import DHCP_WORKER
from tests.support.compute_host import METADATA_V6, SERVER_V4
from tests.support.deployment import owner
from tests.support.dhcp_clients import Guest

ADDRESS = "10.0.0.5"


def plug(site, switch, bridge):
    """Return a guest and a neighbour, both plugged into the bridge."""
    port = site.port(site.network("10.0.0.0/24", "2001:db8::/64"), ADDRESS, "2001:db8::5")
    vm = site.host.plug(port, bridged=False)
    neighbour = site.enter_context(Guest("02:00:00:00:00:01", site.host))
    for each in vm, neighbour:
        switch("ovs-vsctl", "add-port", bridge, each.outer)
    return vm, neighbour


def test_guests_are_served_and_nothing_leaks(site, switch):
    def flows():
        return sorted(switch("ovs-ofctl", "--no-stats", "dump-flows", "br-int").splitlines())

    switch("ovs-ofctl", "add-flow", "br-int", "cookie=7,priority=9,tcp,tp_dst=25,actions=drop")
    theirs = flows()
    vm, neighbour = plug(site, switch, "br-int")
    ours, others = wire.ours(vm.mac, ADDRESS), wire.not_ours(vm.mac, ADDRESS)
    assert wire.passing(vm, neighbour, ours) == set(ours)

    site.start(sections="[ovs]\ndatapath_type = netdev")
    wait.until(lambda: not wire.passing(vm, neighbour, ours), what="the flows", interval=0.2)
    assert wire.passing(vm, neighbour, others) == set(others)
    assert vm.lease("udhcpc").address == ADDRESS
    with vm.wire.probe(vm.mac) as probe:
        assert list(probe.lease6()[1]["addresses"]) == ["2001:db8::5"]
    assert vm.configure().resolve(SERVER_V4, "host-10-0-0-5") == [ADDRESS]
    for server in SERVER_V4, METADATA_V6:
        assert owner(vm.fetch(server=server)) == vm.port["device_id"]

    # The port gets another number, as when it is plugged again.
    switch("ovs-vsctl", "del-port", vm.outer)
    switch("ovs-vsctl", "add-port", "br-int", vm.outer)
    wait.until(lambda: not wire.passing(vm, neighbour, ours), what="new flows", interval=0.2)

    assert site.agent.stop() == 0
    assert flows() == theirs
    assert " ERROR " not in site.agent.output


@pytest.mark.long
def test_each_renewal_during_a_stop_is_answered_or_reaches_the_network(site, switch):
    vm, neighbour = plug(site, switch, "br-int")
    site.start(sections="[ovs]\ndatapath_type = netdev")
    ours = wire.ours(vm.mac, ADDRESS)
    wait.until(lambda: not wire.passing(vm, neighbour, ours), what="the flows", interval=0.2)
    xids, answered, passed = itertools.count(1), set(), set()
    client = {"chaddr": wire.packed(vm.mac), "ciaddr": int.from_bytes(socket.inet_aton(ADDRESS))}

    with wire.raw(vm) as own, wire.raw(neighbour) as others:

        def collect():
            for raw, op, seen in (own, 2, answered), (others, 1, passed):
                raw.setblocking(False)
                with contextlib.suppress(BlockingIOError):
                    while frame := raw.recv(2000):
                        if frame[12:14] == b"\x08\0" and frame[23] == 17 and frame[42] == op:
                            seen.add(int.from_bytes(frame[46:50]))

        def renew():
            message = dpkt.dhcp.DHCP(xid=(xid := next(xids)), opts=[(53, b"\3")], **client)
            own.send(wire.to_dhcp(vm.mac, bytes(message)))
            collect()
            return xid

        with guest.Load(renew, threads=1, pause=0.025) as load:
            # During the first syncs, only the latest of a guest's requests is answered.
            wait.until(lambda: len(answered) > 60, what="answers")
            before = len(load.outcomes)
            assert site.agent.stop() == 0
            wait.until(lambda: passed, what="a renewal on the network")
        wait.until(lambda: collect() or load.outcomes[-1] in passed, what="the last renewal")
    assert set(load.outcomes[before:]) - answered - passed == set()


def test_a_trunks_parent_gets_its_flows_on_the_trunks_bridge(site, switch):
    add_bridge(switch, trunk := "tbr-12345678-9")
    vm, neighbour = plug(site, switch, trunk)
    site.neutron.add_dhcp_port(vm.port["network_id"], "10.0.0.3")
    ours = wire.ours(vm.mac, ADDRESS) | {
        "the DHCP port's MAC": wire.arp(vm.mac, "10.0.0.3"),
        "the DHCP port's DNS": wire.ipv4(vm.mac, ADDRESS, "10.0.0.3", wire.syn(53)),
    }
    site.start(sections="[ovs]\ndatapath_type = netdev")
    wait.until(lambda: not wire.passing(vm, neighbour, ours), what="the flows", interval=0.2)
    assert wire.passing(vm, neighbour, {"subport": wire.tagged(ours["discover"])}) == {"subport"}
    assert site.agent.stop() == 0
    assert "drop" not in switch("ovs-ofctl", "dump-flows", trunk)


def test_flows_deleted_by_the_l2_agent_are_restored_before_the_periodic_check(site, switch):
    def count():
        return switch("ovs-ofctl", "dump-flows", "br_int.1").count("actions=drop")

    add_bridge(switch, "br_int.1")
    plug(site, switch, "br_int.1")
    site.start(sections="[ovs]\ndatapath_type = netdev\nintegration_bridge = br_int.1")
    site.wait_synced()
    before = wait.until(count)
    # A stopped worker makes no periodic check.
    (worker := site.agent.child(DHCP_WORKER)).suspend()
    try:
        for _ in range(3):
            switch("ovs-ofctl", "del-flows", "br_int.1", "cookie=0x6d70726f7879/-1")
            wait.until(lambda: count() == before, what="the flows")
    finally:
        worker.resume()
    assert site.agent.stop() == 0
    wait.until(lambda: not site.host.processes("ovs-ofctl"), what="the monitor to end")


def leave_flows(switch):
    """Add flows as an earlier run would have. Return a function that lists all bridges' cookies."""
    bridges = ("br-int", "tbr-12345678-9", "br-old")
    for bridge in bridges:
        if bridge != "br-int":
            add_bridge(switch, bridge)
        switch("ovs-ofctl", "del-flows", bridge)
        for cookie, protocol in (COOKIE, "udp"), ("0x7", "tcp"):
            switch("ovs-ofctl", "add-flow", bridge, f"cookie={cookie},{protocol},actions=drop")

    def cookies():
        flows = "".join(switch("ovs-ofctl", "dump-flows", bridge) for bridge in bridges)
        return re.findall(r"cookie=(\w+)", flows)

    assert cookies().count(COOKIE) == 3
    return cookies


def test_after_a_stuck_stop_the_unit_removes_our_flows_from_every_bridge(switch):
    cookies = leave_flows(switch)
    switch("env", "SERVICE_RESULT=success", *units.stop_post("metadata-proxy-dhcp.service"))
    assert cookies() == ["0x7"] * 3


@pytest.mark.parametrize("datapath", ["netdev", pytest.param("system", marks=pytest.mark.long)])
def test_a_start_removes_flows_that_were_left_under_another_config(site, switch, datapath):
    cookies = leave_flows(switch)
    site.start(sections=f"[ovs]\ndatapath_type = {datapath}")
    wait.until(lambda: cookies() == ["0x7"] * 3, 60, "our flows to go", interval=0.2)


def test_check_warns_of_hardware_offload_and_refuses_an_impossible_bridge(site, switch):
    def said(bridge):
        site.configure(dhcp_mode="host")
        with site.config.open("a") as file:
            file.write(f"[ovs]\ndatapath_type = netdev\nintegration_bridge = {bridge}\n")
        argv = ["check", "--services", "dhcp", "--config-file", site.config]
        found = ctl.data(*argv, prefix=site.host.prefix)["findings"]
        return [(each["level"], each["message"]) for each in found if each["level"] != "ok"]

    assert "hw-offload" not in str(said("br-int"))
    switch("ovs-vsctl", "--no-wait", "set", "Open_vSwitch", ".", "other_config:hw-offload=true")
    assert [level for level, text in said("br-int") if "hw-offload" in text] == ["warning"]
    assert [level for level, text in said("br int") if "integration_bridge" in text] == ["error"]


def test_hung_switch_is_reported_and_does_not_block_new_guests(site, switch):
    site.start(sections="[ovs]\ndatapath_type = netdev")
    network = site.network("10.0.0.0/24")
    site.boot(network, ADDRESS)
    [daemon] = site.host.processes("ovs-vswitchd")
    daemon.suspend()
    for address in "10.0.0.6", "10.0.0.7":
        vm = site.host.plug(site.port(network, address))
        assert vm.wire.offered(vm.mac, seconds=30, resend=0.1) == address
    wait.until(lambda: "ovs-ofctl" in str(site.health("/readyz")[1]), 30, "/readyz", interval=0.5)
    daemon.resume()
    site.wait_synced()
