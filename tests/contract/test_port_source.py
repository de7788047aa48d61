"""What every PortSource promises. A new source adds its fake cloud to the `cloud` fixture."""

import asyncio
import contextlib
import time

import pytest

from metadata_proxy.config.settings import load
from metadata_proxy.demo import transport
from metadata_proxy.model.port_source import PortQuery
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.inventory import InventoryScope
from metadata_proxy.sources.neutron.source import NeutronSource
from metadata_proxy.sources.neutron.sync_scheduler import SyncTiming
from tests.contract.calico_cloud import calico
from tests.contract.ovn_cloud import ovn
from tests.support import wait
from tests.support.fake_neutron import compute_ports
from tests.support.observer import Observer

SECONDS = 60


@contextlib.contextmanager
def neutron(folder):
    cloud = compute_ports.Neutron(url := transport.url(folder))
    cloud.start()
    cloud.created_at, cloud.damage = 1e9, {"mac_address": "not a MAC"}
    cloud.outage_text = "the database is down"
    (folder / "a.ini").write_text(f"[DEFAULT]\ntransport_url = {url}\n")
    conf = load(["--config-file", str(folder / "a.ini"), "--config-dir", "/dev/null"], "a").conf
    # No periodic sync comes during the tests, or after them.
    timing = SyncTiming(SECONDS, SECONDS, retry=0.1, interval=10**5, spread=0, heartbeat=30)
    client, scope = RpcClient(conf, "test"), InventoryScope(compute_ports.HOST)
    cloud.source = NeutronSource(client, scope, timing, ThreadGroup(), hints=False)
    try:
        yield cloud
    finally:
        cloud.source.close()
        client.transport.cleanup()
        cloud.stop()


@pytest.fixture(scope="module", params=[neutron, ovn, calico])
def cloud(request, tmp_path_factory):
    with request.param(tmp_path_factory.mktemp("cloud")) as cloud:
        cloud.observer = Observer()
        cloud.source.watch(cloud.observer)
        yield cloud


@pytest.fixture
def port(cloud):
    cloud.add_subnet(network_id := cloud.add_network(), "10.0.0.0/24")
    return cloud.create_port(network_id, "10.0.0.5", device_id="first")


def query(port, **fields):
    return PortQuery(frozenset([port["network_id"]]), **fields)


def find(cloud, query):
    return cloud.source.find_ports(query, time.monotonic() + SECONDS).result().ports


@pytest.mark.parametrize("single_try", [False, True])
def test_a_search_returns_only_its_own_matches(cloud, port, single_try):
    router = cloud.add_router(port["network_id"], "10.0.0.1")
    cloud.add_subnet(elsewhere := cloud.add_network(), "10.0.0.0/24")
    cloud.create_port(elsewhere, "10.0.0.5")

    def ids(**fields):
        return {each.id for each in find(cloud, query(port, single_try=single_try, **fields))}

    assert ids(address="10.0.0.5") == ids(mac=port["mac_address"]) == {port["id"]}
    assert ids(router_id=router["device_id"]) == {router["id"]}
    assert ids() == {port["id"], router["id"]}
    assert ids(address="10.0.0.6") == set()


# Calico's etcd has only the ports of instances, and nothing of their state.
@pytest.mark.parametrize("cloud", [neutron, ovn], indirect=True)
def test_an_operators_search_covers_every_network_and_shows_the_state(cloud, port):
    cloud.add_subnet(elsewhere := cloud.add_network(), "10.0.0.0/24")
    twin = cloud.create_port(elsewhere, "10.0.0.5", device_id=port["id"], admin_state_up=False)
    cloud.update_port(twin["id"], created_at="2001-09-09T01:46:40Z")
    server = cloud.add_dhcp_port(elsewhere, "10.0.0.2")

    def search(**fields):
        return {each.id: each for each in find(cloud, PortQuery(any_network=True, **fields))}

    assert search(address="10.0.0.5").keys() >= {port["id"], twin["id"]}
    assert [*search(mac=twin["mac_address"])] == [*search(instance_id=port["id"])] == [twin["id"]]
    [found] = search(port_ids=frozenset([twin["id"]])).values()
    assert (found.admin_state_up, found.host) == (False, compute_ports.HOST)
    assert found.created_at == cloud.created_at
    assert [each.id for each in find(cloud, query(twin, owner="network:dhcp"))] == [server["id"]]
    assert search() == {}


def test_answers_come_from_a_read_that_started_after_the_call(cloud, port):
    for instance in "second", "third":
        cloud.update_port(port["id"], device_id=instance)
        assert find(cloud, query(port, address="10.0.0.5"))[0].device_id == instance
        inventory = cloud.source.refresh().result(SECONDS)
        assert inventory.ports[port["id"]].device_id == instance
        assert cloud.observer.latest.ports[port["id"]].device_id == instance


def test_an_event_loop_can_await_a_search(cloud, port):
    async def search():
        future = cloud.source.find_ports(query(port, address="10.0.0.5"), time.monotonic() + 60)
        return await asyncio.wrap_future(future)

    assert [each.id for each in asyncio.run(search()).ports] == [port["id"]]


def test_an_unusable_port_does_not_fail_the_others(cloud, port):
    broken = cloud.create_port(port["network_id"], "10.0.0.6")
    cloud.update_port(broken["id"], **cloud.damage)
    inventory = cloud.source.refresh().result(SECONDS)
    assert port["id"] in inventory.ports
    assert [record.id for record in inventory.unusable] == [broken["id"]]
    assert [each.id for each in find(cloud, query(port))] == [port["id"]]


def test_a_field_that_only_dhcp_needs_does_not_fail_a_search(cloud, port):
    cloud.update_port(port["id"], allowed_address_pairs=[{"ip_address": "x", "mac_address": None}])
    assert [each.id for each in find(cloud, query(port, address="10.0.0.5"))] == [port["id"]]


def test_an_outage_fails_the_futures_and_shows_in_the_status(cloud, port):
    source = cloud.source
    with cloud.failing():
        with pytest.raises(Unavailable):
            source.find_ports(query(port, address="10.0.0.5"), time.monotonic() + 0.5).result()
        with pytest.raises(Unavailable):
            source.refresh().result(SECONDS)
        wait.until(lambda: source.status().outage, what="the outage")
        assert cloud.outage_text in source.status().last_error
        before = source.status().last_success
    wait.until(lambda: source.status().last_success > before, what="a sync")
    assert source.status()[1:] == ("", None)
