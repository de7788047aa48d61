"""A real Prometheus scrapes an agent in each DHCP mode, with the shipped rules and dashboard."""

import contextlib
import itertools

import pytest

from tests.lab import install
from tests.support import compute_host, wait
from tests.support.compute_host import SERVER_V4
from tests.support.dhcp_clients import DEVICE, offered
from tests.support.host_deployment import HostDeployment
from tests.support.network_node import Node
from tests.support.prometheus import QUERIES, Prometheus, expand

pytestmark = pytest.mark.long

HOST_ADDRESS, NODE_ADDRESS = "192.0.2.1", "192.0.2.2"


@pytest.fixture(scope="module")
def cloud(tmp_path_factory):
    """A compute host, a network node, and Prometheus. A veth joins the two sealed namespaces."""
    install.apt("dnsmasq-base", "haproxy", *compute_host.PACKAGES)
    with contextlib.ExitStack() as stack:
        host, node = stack.enter_context(HostDeployment()), stack.enter_context(Node())
        host.host.ip(f"link add scrapes type veth peer name scrapes netns {node.namespace.name}")
        for namespace, address in (host.host, HOST_ADDRESS), (node.namespace, NODE_ADDRESS):
            namespace.ip(f"address add {address}/30 dev scrapes", "link set scrapes up")
        host.start()
        node.health_address = "0.0.0.0"
        node.start()
        targets = [f"127.0.0.1:{host.health_port}", f"{NODE_ADDRESS}:{node.health_port}"]
        folder = tmp_path_factory.mktemp("prometheus")
        server = stack.enter_context(Prometheus(folder, host.host, targets))
        host.wait_synced()
        node.wait_synced()
        server.wait_ready()
        wait.until(lambda: len(server.query("metadata_proxy_ready == 1")) == 2, 90, interval=0.5)
        yield host, node, server


def test_every_query_of_the_dashboard_returns_data(cloud):
    host, node, server = cloud
    vm, network = host.boot(host.network("10.0.0.0/24"), "10.0.0.5"), node.network("10.1.0.0/16")
    vm.configure()
    addresses = (f"10.1.1.{n}" for n in itertools.count(1))
    empty = list(QUERIES)

    def all_have_data():
        # A rate needs a counter to grow between two scrapes, so the guests stay busy.
        assert offered(vm.ask(DEVICE, vm.port["mac_address"])) == "10.0.0.5"
        vm.resolve(SERVER_V4, "host-10-0-0-5.openstacklocal")
        vm.fetch()
        vm.fetch("/no-such-path")
        node.port(network, next(addresses))
        empty[:] = [query for query in empty if not server.query(expand(query))]
        print("no data yet from:", empty[:3])
        return not empty

    wait.until(all_have_data, 120, "every query to return data", interval=1)
    for counter in "dhcp_replies_total", "not_found_total", "networks", "dns_seconds_count":
        wait.until(lambda c=counter: server.query(f"metadata_proxy_{c} > 0"), 60, counter, 0.5)
    assert server.firing() == []


@pytest.mark.timeout(600)
def test_an_outage_of_nova_fires_its_alert_until_it_ends(cloud):
    host, _, server = cloud
    with host.nova.outage():
        [alert] = wait.until(server.firing, 360, "an alert", interval=1)
    assert (alert["alertname"], alert["peer"], alert["instance"]) == (
        "MetadataProxyPeerDown",
        "nova",
        f"127.0.0.1:{host.health_port}",
    )
    wait.until(lambda: not server.firing(), 120, "the alert to end", interval=1)
