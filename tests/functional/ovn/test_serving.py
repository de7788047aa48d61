"""Guests with and without a tap get their own metadata under real OVN."""

import os
import socket
from pathlib import Path

import dpkt
import pytest

from metadata_proxy.model.port import localport_device
from tests.functional.compute.test_handover import patched
from tests.support import agent, wait
from tests.support.compute_host import METADATA_V6, SERVER_V4
from tests.support.dhcp_clients import DEVICE
from tests.support.ovn_deployment import WORKER, assert_served, try_fetch, wait_served

KINDS = "tap", "vhost-user", "external"
NOTE_IMPORTS = """\
import os, sys
def note(event, arguments):
    if event == "import" and arguments[0].split(".")[0] in ("ovs", "oslo_messaging", "kombu"):
        with open({path!r}, "a") as file:
            print(os.getpid(), arguments[0].split(".")[0], file=file)
sys.addaudithook(note)
"""


def device_of(site, network_id):
    return localport_device(site.northbound.localports[network_id]["id"])


@pytest.mark.parametrize("kind", KINDS)
def test_guests_get_their_own_data_though_networks_share_addresses(running, kind):
    first, second = (running.dual_stack() for _ in range(2))
    places = (first, 5), (first, 6), (second, 5)
    wait_served(*[running.guest(kind, *each) for each in places])
    assert (device_of(running, first) in running.host.devices()) == (kind != "tap")
    assert running.failing() == {}


@pytest.mark.parametrize("kind", ["tap", "vhost-user"])
def test_a_guest_in_a_security_group_may_use_a_source_port_again(running, kind):
    """Without a tap, this also shows that the test chassis's connection tracking holds up."""
    running.northbound.add_security_group(port := running.port_at())
    wait_served(vm := running.attach(kind, port))
    running.central.nbctl("--wait=hv", "sync")
    with vm.inside():
        Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("20000 20001")
        Path("/proc/sys/net/ipv4/tcp_max_tw_buckets").write_text("0")
    for _ in range(3):
        wait_served(vm)


def test_a_guest_follows_the_route_in_ovns_lease(running):
    vm = running.chassis.plug(running.port_at(running.network("10.0.0.0/24")))
    running.wait_redirected(vm)
    lease = vm.lease("udhcpc", 4, "-O", "staticroutes")
    destination, next_hop = lease["staticroutes"].split()
    vm.use(f"{lease.address}/24")
    vm.ip(f"route add {destination} via {next_hop}")
    assert_served(vm)


@pytest.mark.parametrize("kind", KINDS)
def test_neighbour_replies_name_the_localports_mac(running, kind):
    network = running.dual_stack(vlan_transparent=True)
    wait_served(vm := running.guest(kind, network))
    vm.ip(f"route replace {SERVER_V4} dev {DEVICE}")
    assert_served(vm)
    macs = {each["dst"]: each.get("lladdr") for each in vm.show("neighbour")}
    asked = "10.0.0.2", SERVER_V4, METADATA_V6.partition("%")[0]
    assert {macs[each] for each in asked} == {running.northbound.localports[network]["mac_address"]}


def test_a_guest_with_a_tap_cannot_pass_for_a_port_without_one(running):
    network = running.dual_stack()
    other = running.guest("vhost-user", network, 6)
    vm = running.guest("tap", network, port_security_enabled=False)
    wait_served(other, vm)
    instance = running.nova.instances[other.port["device_id"]]
    asked = len(running.nova.requests_of(instance))
    vm.ip(f"address add 10.0.0.6/24 dev {DEVICE}")
    vm.ip(f"route replace {SERVER_V4} via 10.0.0.2 src 10.0.0.6")
    assert try_fetch(vm) is None
    # With the other's MAC too, the SYN is taken for the other's, and so is sent the reply.
    vm.ip(f"link set {DEVICE} address {other.mac}")
    assert try_fetch(vm) is None
    assert len(running.nova.requests_of(instance)) == asked
    assert_served(other)


def test_the_hosts_own_stack_cannot_be_reached_through_a_localport(running):
    network = running.dual_stack()
    wait_served(vm := running.guest("vhost-user", network, port_security_enabled=False))
    # No route is needed for a broadcast from 0.0.0.0, so only the guard can stop this one.
    datagram = dpkt.udp.UDP(sport=9, dport=9, ulen=8)
    packet = dpkt.ip.IP(dst=b"\xff" * 4, p=17, data=datagram)
    source = bytes.fromhex(vm.mac.replace(":", ""))
    frame = bytes(dpkt.ethernet.Ethernet(src=source, dst=b"\xff" * 6, data=packet))
    with running.host.inside():
        service = running.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    device = device_of(running, network).encode()
    service.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
    service.bind(("", 9))
    service.setblocking(False)

    def arrives():
        with vm.inside(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
            wire.sendto(frame, (DEVICE, 0))
        assert_served(vm)  # This takes the same path, after the broadcast.
        try:
            return bool(service.recvfrom(1))
        except BlockingIOError:
            return False

    assert not arrives()
    table = "table netdev metadata_proxy_localports"

    def arrives_unguarded():
        running.host.run("nft", f"add {table}; delete {table}")
        return arrives()

    wait.until(arrives_unguarded, what="the broadcast, without the guard")
    running.guest("tap")  # Any change has the guard checked.
    wait.until(lambda: not arrives(), what="the guard to be restored")


def test_a_localport_is_given_up_with_its_last_guest(running):
    network = running.dual_stack()
    wait_served(vm := running.guest("vhost-user", network))
    running.chassis.unplug(vm)
    device = device_of(running, network)
    wait.until(lambda: device not in running.host.devices(), what="the device to go")
    wait.until(lambda: device[4:] not in running.chassis.vsctl("list-ports", "br-int"))


def test_an_external_port_is_served_only_while_it_is_bound_here(running):
    wait_served(vm := running.guest("external"))
    running.central.nbctl("clear", "Logical_Switch_Port", vm.port["id"], "ha_chassis_group")
    wait.until(lambda: vm.mac not in running.host.rules(), what="the rules to go")
    assert try_fetch(vm) is None


def test_the_ports_of_the_hosts_own_services_are_no_guests(running):
    network, nameless = running.dual_stack(), {"vm-uuid": None}
    localport = running.northbound.localports[network]
    share = running.port_at(network, 6, device_owner="manila:share")
    manager = running.port_at(network, 7, device_owner="Octavia:health-mgr")
    running.plug(share, **nameless)
    running.plug(manager, "o-hm0", **nameless)
    stock = running.plug(localport, f"tap{network[:10]}0", **nameless)
    wait_served(vm := running.guest("tap", network))
    listed = str(running.guests())
    assert vm.outer in listed
    assert [each for each in (share["id"][:11], manager["id"], stock.outer) if each in listed] == []
    assert running.metric("metadata_proxy_host_unmatched_taps") == 0


def test_with_hardware_offload_a_tap_is_served_through_the_localport(site):
    site.start()
    wait_served(vm := site.guest("tap"))
    site.chassis.vsctl("set", "Open_vSwitch", ".", "other_config:hw-offload=true")
    wait.until(lambda: vm.outer not in site.host.rules(), what="the tap's rules to go")
    wait_served(vm)
    assert device_of(site, vm.port["network_id"]) in site.host.devices()
    site.wait_synced()


def test_there_is_no_namespace_haproxy_or_broker_library(site):
    (imports := site.folder / "imports").touch()
    site.start(prefix=patched(site, NOTE_IMPORTS.format(path=str(imports))))
    wait_served(site.guest("tap"), site.guest("vhost-user"))
    site.assert_reports()
    pids, names = zip(*map(str.split, imports.read_text().splitlines()), strict=True)
    assert str(site.agent.child(agent.REPORTER).pid) in pids
    assert set(names) == {"ovs"}
    assert site.host.processes("haproxy") == []
    assert {each.pid for each in site.agent.session()} <= {p.pid for p in site.host.processes()}
    assert len(site.agent.children(WORKER)) == 1
    named = " ".join(os.listdir("/run/netns"))
    assert [network for network in site.northbound.cidrs if network in named] == []
    assert "Traceback" not in site.agent.output
