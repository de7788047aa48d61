"""Two compute hosts in host mode, as sealed namespaces, against the real Neutron and Nova."""

import contextlib
import json
import os
import signal
import socket
from dataclasses import dataclass

import pytest

from tests.interop import wiring
from tests.interop.node import Node, instance_of
from tests.lab import broker, config, install, services
from tests.support import compute_host, ctl, dhcp_probe, wait
from tests.support.agent import Agent
from tests.support.compute_host import METADATA_V6, SERVER_V4, ComputeHost, own_server
from tests.support.dhcp_clients import CLIENTS

ADDRESS = "192.168.7.10"
LISTENING = "Listening to neutron-vo-Subnet"


@dataclass
class Compute:
    name: str
    host: ComputeHost
    argv: list
    stack: contextlib.ExitStack
    agent: Agent = None

    def start(self):
        self.agent = self.stack.enter_context(Agent(*self.argv, prefix=self.host.prefix))

    def plug(self, cloud, guest):
        vm = self.host.plug(cloud.call("GET", f"ports/{guest.port_id}")["port"])
        self.host.wait_captured(vm, timeout=60)
        return vm


@pytest.fixture(scope="module")
def computes(lab, cloud):
    install.apt(*compute_host.PACKAGES)
    with contextlib.ExitStack() as stack:
        made = []
        for _ in range(2):
            node, host = stack.enter_context(Node(lab)), stack.enter_context(ComputeHost())
            for listener in "rabbitmq", "nova":
                host.relay(lab.port(listener))
            options = {
                "host": node.host,
                "state_path": node.dir,
                "metadata_proxy_socket": node.socket,
                "metadata_workers": 1,
                "dhcp_mode": "host",
                "host_start_spread": 0,
            }
            files = lab.neutron_conf, lab.metadata_ini, config.write_ini(node.dir / "ini", options)
            argv = ["--services=metadata,dhcp", *(f"--config-file={file}" for file in files)]
            made.append(Compute(node.host, host, argv, stack))
            made[-1].start()
        yield made


@pytest.fixture(scope="module")
def tenants(cloud, computes):
    """Red and blue share an address and the first host. Red has a peer on the second."""
    networks = [cloud.network("192.168.7.0/24", "fd00:1ab:7::/64") for _ in range(2)]
    places = {
        "red": (networks[0], ADDRESS, computes[0]),
        "blue": (networks[1], ADDRESS, computes[0]),
        "peer": (networks[0], "192.168.7.11", computes[1]),
        "mover": (networks[0], "192.168.7.12", computes[0]),
    }
    guests = {n: cloud.port(net, n, ip, compute.name) for n, (net, ip, compute) in places.items()}
    cloud.boot(guests.values())
    return {n: (guests[n], places[n][2].plug(cloud, guests[n]).configure()) for n in places}


def test_host_agent_is_listed_but_gets_no_network_scheduled(cloud, computes, tenants):
    def rows():
        return cloud.agents(host=computes[0].name, agent_type="Host DHCP agent")

    [row] = wait.until(rows, what="the agent's entry", interval=0.2)
    assert row["alive"]
    network_id = tenants["red"][0].network_id
    bound = cloud.call("GET", f"networks/{network_id}/dhcp-agents")["agents"]
    assert row["id"] not in [agent["id"] for agent in bound]


@pytest.mark.parametrize("client", CLIENTS)
def test_tenants_with_one_address_get_their_own_leases(tenants, client):
    for name in "red", "blue":
        _, vm = tenants[name]
        lease = vm.lease(client)
        assert (lease.address, lease.hostname) == (ADDRESS, name)
        assert lease.resolvers == [own_server(vm.port)]


def test_guest_gets_a_dhcpv6_lease(tenants):
    guest, vm = tenants["red"]
    assert vm.lease("dhclient", 6).address == guest.ipv6


def test_names_span_hosts_but_not_tenants(tenants):
    (_, red), (_, blue) = tenants["red"], tenants["blue"]
    for vm in red, blue:
        vm.configure()
    assert red.resolve(SERVER_V4, "peer.lab.test") == ["192.168.7.11"]
    assert blue.resolve(SERVER_V4, "blue.lab.test") == [ADDRESS]
    assert blue.resolve(SERVER_V4, "peer.lab.test") == []


def test_cloud_init_reads_each_tenants_own_data(cloud_init, tenants):
    for guest, vm in tenants["red"], tenants["blue"]:
        vm.configure()
        sealed = wiring.Namespace("guest")
        sealed.prefix = vm.prefix
        found = cloud_init.read(sealed)
        assert (found["metadata"]["uuid"], found["userdata"]) == (
            guest.instance_id,
            guest.user_data,
        )
        assert instance_of(vm.fetch(server=METADATA_V6)) == guest.instance_id


@pytest.mark.parametrize("what", ["instance", "MAC", "address"])
def test_explain_finds_a_guest_and_asks_nova_as_it(computes, tenants, what):
    guest, vm = tenants["peer"]
    assert vm.lease("udhcpc").address == guest.ip
    assert instance_of(vm.configure().fetch()) == guest.instance_id
    text = {"instance": guest.instance_id, "MAC": vm.mac.upper(), "address": guest.ip}[what]

    def explained():
        found = ctl.data("explain", text, *computes[1].argv, prefix=computes[1].host.prefix)
        print(found)
        return found["ok"] and found

    # The search has a deadline, which a loaded Neutron can miss.
    found = wait.until(explained, 60, "explain to find no broken step")
    assert guest.port_id in json.dumps(found)
    assert (found["steps"][-1]["step"], found["steps"][-1]["result"]) == ("nova", "ok")


def test_changes_reach_the_next_offer(cloud, tenants):
    guest, vm = tenants["blue"]
    [subnet_id] = [ip["subnet_id"] for ip in vm.port["fixed_ips"] if ip["ip_address"] == ADDRESS]

    def offered(code):
        with vm.wire.probe(vm.mac) as probe:
            return str(probe.ask4(dhcp_probe.DISCOVER, {55: bytes([code])}).get(code))

    before = offered(6), offered(42)
    cloud.update("subnet", subnet_id, dns_nameservers=["192.0.2.53"])
    wait.until(lambda: offered(6) != before[0], what="the new resolver", interval=0.1)
    assert vm.lease("udhcpc").resolvers == ["192.0.2.53"]
    option = {"opt_name": "ntp-server", "opt_value": "192.0.2.123"}
    cloud.update("port", guest.port_id, extra_dhcp_opts=[option])
    wait.until(lambda: offered(42) != before[1], what="the new option", interval=0.1)
    cloud.update("subnet", subnet_id, dns_nameservers=[])


@pytest.mark.long
def test_reconnect_triggers_a_sync(lab, cloud, computes):
    compute, network = computes[0], cloud.network("192.168.8.0/24")
    guest = cloud.port(network, "quiet", host=compute.name)
    vm, changed = compute.plug(cloud, guest), "fa:16:3e:00:00:98"

    wait.until(lambda: LISTENING in compute.agent.output, what="the agent to listen for fanouts")
    # Change the database directly, so that no fanout notification is sent.
    services.sql(lab, f"UPDATE ports SET mac_address = '{changed}' WHERE id = '{guest.port_id}'")
    broker.cut_connections(lab)
    assert vm.wire.offered(changed, seconds=90) == guest.ip


def test_a_guest_migrates_and_renews(cloud, computes, tenants):
    (source, target), (guest, vm) = computes, tenants["mover"]
    bindings = f"ports/{guest.port_id}/bindings"

    def renews():
        asked = [(50, socket.inet_aton(guest.ip)), (54, socket.inet_aton(own_server(vm.port)))]
        with vm.wire.probe(vm.mac) as probe:
            return probe.ask4(dhcp_probe.REQUEST, dict(asked))["address"] == guest.ip

    assert renews()
    # As in a live migration, the tap is on the target while its binding there is still inactive.
    cloud.call("POST", bindings, {"binding": {"host": target.name}})
    source.host.ip(f"link set {vm.outer} netns {target.host.name}")
    target.host.ip(f"link set {vm.outer} up master {target.host.bridge(guest.network_id)}")
    target.host.wait_captured(vm)
    assert renews()
    assert instance_of(vm.configure().fetch()) == guest.instance_id
    cloud.call("PUT", f"{bindings}/{target.name}/activate")
    cloud.call("DELETE", f"{bindings}/{source.name}")
    assert vm.lease("udhcpc").address == guest.ip
    wait.until(lambda: vm.mac not in source.host.rules(), what="the source's rules to go")


def test_killing_one_hosts_agent_leaves_the_others_guests_alone(computes, tenants):
    (peer, far), (red, near) = tenants["peer"], tenants["red"]
    os.killpg(computes[0].agent.pid, signal.SIGKILL)
    computes[0].agent.close()
    assert near.wire.offered(near.mac, seconds=1) is None
    assert far.lease("udhcpc").address == peer.ip
    assert far.configure().resolve(SERVER_V4, "red.lab.test") == [ADDRESS]
    assert json.loads(far.fetch().body)["uuid"] == peer.instance_id
    computes[0].start()
    assert near.wire.offered(near.mac, seconds=60) == ADDRESS
    assert instance_of(near.configure().fetch()) == red.instance_id
