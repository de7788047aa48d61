"""Our DHCP agent under a real Neutron, with real clients."""

import ipaddress
import json
import os
import socket
import subprocess
import sys

import pytest

from tests.interop import wiring
from tests.interop.wiring import METADATA_V4
from tests.lab import fabric, install, processes, services
from tests.lab.dhcp_node import DhcpNode, namespace
from tests.support import dhcp_clients, wait

OPTIONS = {"enable_isolated_metadata": True, "dns_domain": "lab.test.", "agent.report_interval": 1}
HELM_PROBE = """
import sys, oslo_config.cfg, oslo_messaging as rpc
rpc.set_transport_defaults("neutron")
transport = rpc.get_rpc_transport(oslo_config.cfg.CONF, sys.stdin.read())
client = rpc.get_rpc_client(transport, rpc.Target(topic="dhcp_agent", server=sys.argv[1]))
try:
    client.call({}, "pod_health_probe_method_ignore_errors")
except rpc.RemoteError as error:
    print(error.exc_type)
"""


@pytest.fixture(scope="module")
def site(lab):
    install.apt(*dhcp_clients.PACKAGES)
    with DhcpNode(lab) as node:
        node.start(options=OPTIONS, services="metadata,dhcp")
        yield node


def served_network(node, cidr6=None):
    """Create a network and wait for its agent, so that new ports get a provisioning block."""
    network = node.cloud.network("10.20.0.0/24", cidr6, **node.zone)
    node.wait_until_plugged(network.network_id)
    return network


def machine(node, guest):
    host = dhcp_clients.Namespace(node.lab.fabric)
    return dhcp_clients.Guest(guest.mac, host, fabric.bridge(guest.network_id))


def dhcp_ports(cloud, network_id):
    return cloud.call("GET", f"ports?network_id={network_id}&device_owner=network:dhcp")["ports"]


def wait_until_gone(node, network_id, pids):
    def traces():
        files = [name for _, *lists in os.walk(node.dir) for some in lists for name in some]
        running = [pid for pid in pids if processes.start_time(pid)]
        return network_id in str(files) or running or namespace(network_id).exists()

    wait.until(lambda: not traces(), what="the network to leave the host", interval=0.1)
    wait.until(lambda: not fabric.ip(node.lab, f"link show master {fabric.bridge(network_id)}"))
    wait.until(lambda: network_id not in json.dumps(node.ctl("networks")), what="`ctl networks`")


def test_a_port_stays_down_until_we_serve_it(dhcp_node, cloud):
    dhcp_node.start()
    network = served_network(dhcp_node)
    dhcp_node.kill()
    guest = cloud.port(network, "waiting")
    wire = dhcp_node.wire(network.network_id)
    assert wire.offered(guest.mac, seconds=1) is None
    assert cloud.call("GET", f"ports/{guest.port_id}")["port"]["status"] == "DOWN"

    dhcp_node.launch()
    dhcp_node.wait_until_active(guest.port_id)
    assert wire.offered(guest.mac, resend=5) == guest.ip


def test_a_client_gets_its_leases_and_resolves_its_neighbour(site, cloud):
    network = served_network(site, "fd00:20::/64")
    web, db = cloud.port(network, "web"), cloud.port(network, "db")
    site.wait_until_active(web.port_id, db.port_id)
    with machine(site, web) as inside:
        lease = inside.lease("udhcpc")
        assert (lease.address, lease.hostname, lease.routers) == (web.ip, "web", ["10.20.0.1"])
        assert inside.lease("dhclient", 6).address == web.ipv6
        inside.use(f"{web.ip}/24")
        [resolver] = lease.resolvers
        assert inside.resolve(resolver, "db.lab.test") == [db.ip]
        assert inside.resolve(resolver, "db.lab.test", "AAAA") == [db.ipv6]
        reverse = ipaddress.ip_address(db.ip).reverse_pointer
        assert inside.resolve(resolver, reverse, "PTR") == ["db.lab.test."]

        cloud.update("port", db.port_id, dns_name="store")
        wait.until(lambda: inside.resolve(resolver, "store.lab.test") == [db.ip], what="the name")
        assert inside.resolve(resolver, "db.lab.test") == []


def test_a_deleted_ports_address_goes_to_its_next_owner(site, cloud):
    network = served_network(site, "fd00:20::/64")
    wire, owners = site.wire(network.network_id), []
    fixed_ips = [{"ip_address": "10.20.0.50"}, {"ip_address": "fd00:20::50"}]
    for _ in range(2):
        port = cloud.create(
            "port",
            network_id=network.network_id,
            project_id=network.project_id,
            fixed_ips=fixed_ips,
            device_owner="compute:nova",
            **{"binding:host_id": site.host},
        )
        site.wait_until_active(port["id"])
        with wire.probe(port["mac_address"]) as probe:
            assert probe.lease4()[1]["address"] == "10.20.0.50"
            assert [*probe.lease6()[1]["addresses"]] == ["fd00:20::50"]
        owners.append(port["mac_address"])
        cloud.call("DELETE", f"ports/{port['id']}")
    assert wire.offered(owners[0], seconds=1) is None


def test_a_port_with_options_is_still_served_after_a_reload(site, cloud):
    """dnsmasq 2.90 can crash at this reload."""
    network = served_network(site)
    guest, wire = cloud.port(network, "vm"), site.wire(network.network_id)

    def boot_file():
        with wire.probe(guest.mac) as probe:
            return (probe.lease4()[1] or {}).get(67)

    for name in ("first", "second"):
        option = {"opt_name": "bootfile-name", "opt_value": name}
        cloud.update("port", guest.port_id, extra_dhcp_opts=[option])
        wait.until(lambda name=name: boot_file() == f"{name}\0".encode(), what="the new option")


def test_a_guest_boots_on_an_isolated_network(site, cloud, cloud_init):
    guests = [cloud.port(served_network(site), name, ip="10.20.0.10") for name in ("red", "blue")]
    cloud.boot(guests)
    for guest in guests:
        site.wait_until_active(guest.port_id)
        with machine(site, guest) as inside:
            lease = inside.lease("udhcpc", 4, "-O", "staticroutes")
            words = lease["staticroutes"].split()
            hop = dict(zip(words[::2], words[1::2], strict=True))[f"{METADATA_V4}/32"]
            inside.use(f"{lease.address}/{lease['mask']}")
            inside.ip(f"route add {METADATA_V4} via {hop}")
            found = cloud_init.read(wiring.Namespace(name=inside.name))
        assert found["metadata"]["instance-id"] == guest.instance_id
        assert found["userdata"] == guest.user_data


@pytest.mark.long
def test_metadata_route_moves_to_a_router_and_back(site, cloud):
    network = served_network(site)
    guest, wire = cloud.port(network, "vm"), site.wire(network.network_id)
    site.wait_until_active(guest.port_id)

    def hop():
        with wire.probe(guest.mac) as probe:
            routes = probe.lease4()[0][121]
        return socket.inet_ntoa(routes.partition(socket.inet_aton(METADATA_V4))[2][:4])

    def proxies():
        return site.daemons(network.network_id, "haproxy")

    own = dhcp_ports(cloud, network.network_id)[0]["fixed_ips"][0]["ip_address"]
    assert hop() == own
    wait.until(lambda: len(proxies()) == 1, what="one haproxy")
    router = cloud.router(network.project_id)
    cloud.attach(router["id"], network.subnet_ids[0])
    wait.until(lambda: hop() == "10.20.0.1" and not proxies(), what="the route via the router")
    cloud.detach(router["id"], network.subnet_ids[0])
    wait.until(lambda: hop() == own and proxies(), what="the route via the DHCP port")


def test_agent_entry_counts_the_served_networks_subnets_and_ports(dhcp_node, cloud):
    dhcp_node.start(options={"agent.report_interval": 1})
    cloud.port(served_network(dhcp_node, "fd00:20::/64"), "vm")
    counts = {"networks": 1, "subnets": 2, "ports": 2}
    wait.until(
        lambda: dhcp_node.row()["configurations"].items() >= counts.items(),
        what="the counts",
        interval=0.2,
    )
    row = dhcp_node.row()
    assert (row["binary"], row["topic"], row["alive"]) == ("neutron-dhcp-agent", "dhcp_agent", True)
    assert row["availability_zone"] == dhcp_node.host


def test_a_deleted_network_leaves_nothing(site, cloud):
    network_id = served_network(site).network_id
    wait.until(lambda: site.daemons(network_id, "haproxy"), what="haproxy")
    pids = site.daemons(network_id, None)
    cloud.call("DELETE", f"networks/{network_id}")
    wait_until_gone(site, network_id, pids)


def test_an_unscheduled_network_leaves_and_comes_back_on_its_reserved_port(site, cloud):
    network = served_network(site)
    network_id, guest = network.network_id, cloud.port(network, "vm")
    site.wait_until_active(guest.port_id)
    pids, [before] = site.daemons(network_id, None), dhcp_ports(cloud, network_id)
    schedule = f"agents/{site.row()['id']}/dhcp-networks"

    cloud.call("DELETE", f"{schedule}/{network_id}")
    wait_until_gone(site, network_id, pids)
    assert [p["device_id"] for p in dhcp_ports(cloud, network_id)] == ["reserved_dhcp_port"]

    cloud.call("POST", schedule, {"network_id": network_id})
    assert site.wire(network_id).offered(guest.mac, seconds=20) == guest.ip
    [after] = dhcp_ports(cloud, network_id)
    kept = ("id", "device_id", "fixed_ips")
    assert [after[key] for key in kept] == [before[key] for key in kept]


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "switch"), [("network", "admin_state_up"), ("subnet", "enable_dhcp")]
)
def test_disabling_a_network_or_its_dhcp_stops_service_until_enabled_again(
    site, cloud, kind, switch
):
    network = served_network(site)
    network_id, guest = network.network_id, cloud.port(network, "vm")
    site.wait_until_active(guest.port_id)
    target = network_id if kind == "network" else network.subnet_ids[0]

    cloud.update(kind, target, **{switch: False})
    wait.until(lambda: not namespace(network_id).exists(), what="the namespace to go")
    wait.until(lambda: not dhcp_ports(cloud, network_id), what="the port to go", interval=0.2)
    cloud.update(kind, target, **{switch: True})
    assert site.wire(network_id).offered(guest.mac, seconds=20) == guest.ip


@pytest.mark.long
def test_dhcp_port_follows_added_and_deleted_subnets(site, cloud):
    network = served_network(site)
    network_id, guest = network.network_id, cloud.port(network, "vm")
    owned = {"network_id": network_id, "project_id": network.project_id}
    slaac = {"ipv6_address_mode": "slaac", "ipv6_ra_mode": "slaac"}

    def settled(count):
        listing = ["ip", "-n", namespace(network_id).name, "-o", "address", "show"]
        shown = subprocess.check_output([*listing, "scope", "global"], text=True)
        on_device = {line.split()[3].partition("/")[0] for line in shown.splitlines()}
        held = {ip["ip_address"] for p in dhcp_ports(cloud, network_id) for ip in p["fixed_ips"]}
        return len(held) == count and on_device == held | {METADATA_V4}

    added = [
        cloud.create("subnet", **owned, ip_version=4, cidr="10.21.0.0/24"),
        cloud.create("subnet", **owned, ip_version=6, cidr="fd00:21::/64", **slaac),
    ]
    wait.until(lambda: settled(3), what="an address in each subnet", interval=0.2)
    for subnet in added:
        cloud.call("DELETE", f"subnets/{subnet['id']}")
    wait.until(lambda: settled(1), what="one address", interval=0.2)
    assert site.wire(network_id).offered(guest.mac) == guest.ip


def test_helms_probe_passes(lab, site):
    command = [sys.executable, "-c", HELM_PROBE, site.host]
    said = subprocess.check_output(command, input=lab.transport_url, text=True, timeout=90)
    assert said.strip() in ("", "NoSuchMethod", "UnsupportedVersion")


@pytest.mark.long
def test_broker_restart_triggers_a_sync(lab, dhcp_node, cloud, request):
    agent = dhcp_node.start()
    network = served_network(dhcp_node)
    guest, wire = cloud.port(network, "vm"), dhcp_node.wire(network.network_id)
    dhcp_node.wait_until_active(guest.port_id)
    pids, changed = dhcp_node.daemons(network.network_id), "fa:16:3e:00:00:99"

    request.addfinalizer(lambda: services.start(lab, "rabbitmq", "neutron-rpc"))
    services.stop(lab, "rabbitmq")
    # Change the database directly, so that no RPC notification is sent.
    services.sql(lab, f"UPDATE ports SET mac_address = '{changed}' WHERE id = '{guest.port_id}'")
    assert wire.offered(guest.mac) == guest.ip
    services.start(lab, "rabbitmq", "neutron-rpc")

    assert wire.offered(changed, seconds=180) == guest.ip
    dhcp_node.wait_until_active(cloud.port(network, "later").port_id)
    assert dhcp_node.daemons(network.network_id) == pids
    assert agent.stop() == 0
