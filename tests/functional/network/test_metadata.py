"""A whole boot on an isolated network: a lease, then metadata through the namespace's haproxy."""

import http.client
import json

import pytest

from tests.support import guest as requests
from tests.support import wait
from tests.support.deployment import new_id
from tests.support.dhcp_clients import DEVICE
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER
from tests.support.network_node import bridge, qdhcp

V4, V6 = "169.254.169.254", "fe80::a9fe:a9fe"
OPTIONS = {
    "services": "metadata,dhcp",
    "enable_isolated_metadata": True,
    "enable_metadata_network": True,
    "sections": """
[metadata_rate_limiting]
rate_limit_enabled = true
base_window_duration = 600
base_query_rate_limit = 4
[metadata_haproxy]
timeout_http_request = 1
""",
}


def boot(node, network, *addresses):
    """A guest that has set itself up from its lease, and its instance's id."""
    instance = node.nova.add_instance("vm")
    port = node.port(network, *addresses, device_id=instance.id, project_id=instance.project_id)
    guest = node.guest(port)
    lease = guest.lease("udhcpc", 4, "-O", "staticroutes")
    guest.use(f"{lease.address}/{lease['mask']}")
    routes = lease["staticroutes"].split()
    guest.ip(
        *(f"route add {to} via {hop}" for to, hop in zip(routes[::2], routes[1::2], strict=True))
    )
    return guest, instance.id


def connect(guest, address=V4):
    connection = http.client.HTTPConnection(address, 80, timeout=20)
    with guest.inside():
        connection.connect()
    return connection


def fetch(guest, address=V4, **headers):
    """Return the instance ID that the guest gets, or the HTTP status of an error."""
    connection = connect(guest, address)
    try:
        connection.request("GET", requests.META_DATA, headers={"Host": "metadata", **headers})
        reply = connection.getresponse()
        return json.load(reply)["uuid"] if reply.status == 200 else reply.status
    finally:
        connection.close()


def has_v6_address(network):
    return V6 in str(qdhcp(network).show("address"))


def test_guests_with_one_address_each_get_their_own_metadata(running):
    networks = [running.network("10.0.0.0/24") for _ in range(2)]
    (first, first_id), (second, second_id) = (boot(running, n, "10.0.0.5") for n in networks)
    assert (fetch(first), fetch(second)) == (first_id, second_id)
    boot(running, networks[0], "10.0.0.6")
    claims = {
        "X-Neutron-Network-ID": networks[1],
        "X-Neutron-Router-ID": new_id(),
        "X-Forwarded-For": "10.0.0.6",
    }
    assert fetch(first, **claims) == first_id


def test_the_rate_limit_and_the_timeouts_apply_to_each_guest(running):
    network = running.network("10.0.0.0/24")
    (eager, eager_id), (calm, calm_id) = (boot(running, network, f"10.0.0.{n}") for n in (5, 6))
    assert [fetch(eager) for _ in range(5)] == [*[eager_id] * 4, 429]
    assert fetch(calm) == calm_id
    with connect(calm).sock as slow:
        slow.settimeout(8)
        slow.sendall(b"GET /")
        assert slow.recv(100).startswith(b"HTTP/1.1 408")


def test_ipv6_metadata_is_served_until_a_router_takes_over(running):
    network = running.network("10.0.0.0/24", "fd00:1::/64")
    guest, instance_id = boot(running, network, "10.0.0.5", "fd00:1::5")
    assert fetch(guest, f"{V6}%{DEVICE}") == instance_id
    owner = {"device_owner": "network:router_interface", "device_id": new_id()}
    router = running.port(network, "10.0.0.1", "fd00:1::1", **owner)
    assert qdhcp(network).processes("haproxy") == []
    assert not has_v6_address(network)
    running.neutron.remove_port(router)
    running.port(network, "10.0.0.6")
    assert fetch(guest, f"{V6}%{DEVICE}") == fetch(guest) == instance_id


def test_a_taken_ipv6_address_leaves_the_rest_working(running):
    network = running.network("10.0.0.0/24")
    running.port(network, "10.0.0.9")
    running.namespace.ip(f"address add {V6}/64 dev {bridge(network)} nodad")
    running.neutron.add_subnet(network, "fd00:1::/64")
    guest, instance_id = boot(running, network, "10.0.0.5", "fd00:1::5")
    assert fetch(guest) == instance_id
    assert not has_v6_address(network)
    assert f"Network {network}: another agent has {V6}" in running.agent.output
    wait.until(lambda: running.states()[network] == "served")
    assert len(running.neutron.ports(network, DHCP_OWNER)) == 1
    running.namespace.ip(f"address delete {V6}/64 dev {bridge(network)}")
    haproxy = running.daemon(network, "haproxy")
    running.sync()
    running.daemon(network, "haproxy", other_than=haproxy)
    assert fetch(guest, f"{V6}%{DEVICE}") == instance_id


def test_a_metadata_network_answers_for_its_routers_other_networks(running):
    router = {"device_owner": "network:router_interface", "device_id": new_id()}
    tenants, special = running.network("10.0.0.0/24"), running.network("169.254.169.240/28")
    instance = running.nova.add_instance("vm")
    running.port(tenants, "10.0.0.1", **router)
    running.port(tenants, "10.0.0.5", device_id=instance.id, project_id=instance.project_id)
    # This stands in for the router, and the guest behind it.
    gateway = running.guest(running.port(special, "169.254.169.241", **router))
    gateway.use("169.254.169.241/28")
    gateway.ip("address add 10.0.0.5/32 dev lo", f"route add {V4} dev {DEVICE} src 10.0.0.5")
    assert fetch(gateway) == instance.id


@pytest.mark.long
def test_the_rate_limit_can_apply_to_ipv6(node):
    sections = OPTIONS["sections"].replace(
        "[metadata_haproxy]", "ip_versions = 6\n[metadata_haproxy]"
    )
    node.start(**OPTIONS | {"sections": sections})
    network = node.network("10.0.0.0/24", "fd00:1::/64")
    (eager, eager_id), (calm, calm_id) = (
        boot(node, network, f"10.0.0.{n}", f"fd00:1::{n}") for n in (5, 6)
    )
    assert [fetch(eager, f"{V6}%{DEVICE}") for _ in range(5)] == [*[eager_id] * 4, 429]
    assert fetch(calm, f"{V6}%{DEVICE}") == calm_id


def test_a_haproxy_named_after_a_router_is_ended(node):
    """The stock agent leaves one on a metadata network. It would keep sending that router's ID."""
    node.start(**OPTIONS)
    node.port(network := node.network("169.254.169.240/28"), "169.254.169.250")
    assert node.agent.stop() == 0
    ours = node.folder / f"ns-metadata-proxy/{network}.conf"
    theirs = ours.with_stem(new_id())
    theirs.write_text(ours.read_text().replace(f"{network}.pid", f"{theirs.stem}.pid"))
    qdhcp(network).run("haproxy", "-f", theirs)
    assert len(qdhcp(network).processes("haproxy")) == 2
    node.start(**OPTIONS)
    node.port(network, "169.254.169.251")
    assert qdhcp(network).processes("haproxy") == [node.daemon(network, "haproxy")]
