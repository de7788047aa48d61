"""The port source against each way in which a real etcd fails, and with TLS, logins and regions."""

import contextlib
import ssl
import threading

import pytest

from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.calico import client
from tests.support import wait
from tests.support.calico_source import source_of
from tests.support.etcd import Etcd
from tests.support.fake_neutron.calico_driver import ENDPOINTS, CalicoDriver
from tests.support.observer import Observer

PASSWORD = "p\N{LATIN SMALL LETTER A WITH DIAERESIS}ss word"


class Cloud(contextlib.ExitStack, Observer):
    """An etcd with one subnet, and a source for it. `syncs` counts the source's full reads."""

    def __init__(self, folder, region="", **etcd):
        super().__init__()
        Observer.__init__(self)
        self.etcd, self._region, self.syncs = self.enter_context(Etcd(folder, **etcd)), region, 0
        self.driver = CalicoDriver(self.etcd, region)
        self.network = self.driver.add_network()
        self.subnet = self.driver.add_subnet(self.network, "10.0.0.0/16")

    def on_sync_start(self):
        self.syncs += 1

    def watch(self, **settings):
        self.source = self.enter_context(source_of(self.etcd, self._region, **settings))
        self.source.watch(self)

    def add(self, **fields):
        return self.driver.create_port(self.network, "10.0.0.5", **fields)

    def wait_for(self, *ports):
        wanted = {each["id"] for each in ports}
        wait.until(lambda: self.latest.ports.keys() == wanted, 90, "the ports")

    def assert_follows(self):
        """Check that the source learns of a change while it is watching."""
        alive = [each for each in self.etcd.members if each.process.poll() is None]
        wait.until(lambda: sum(each.watchers() for each in alive) == 2, 90, "two watches", 0.1)
        port = self.add()
        wait.until(lambda: port["id"] in self.latest.ports, 90, "the new port")
        self.driver.delete_port(port)
        wait.until(lambda: port["id"] not in self.latest.ports, 90, "the port to go")

    def refusal(self, **settings):
        self.watch(**settings)
        with pytest.raises(Unavailable) as raised:
            self.source.refresh().result(60)
        self.source.close()
        return raised.value.reason


@pytest.fixture
def make(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Cloud(tmp_path, **options))


@pytest.fixture
def cloud(make):
    return make()


def test_more_keys_than_a_page_are_read_whole(cloud):
    ports = [cloud.driver.new_port(cloud.network) for _ in range(2 * client.PAGE_KEYS + 1)]
    cloud.etcd.write({cloud.driver.endpoint_key(p): cloud.driver.endpoint_value(p) for p in ports})
    cloud.watch()
    cloud.wait_for(*ports)


def test_changes_on_other_hosts_and_networks_cause_no_read(cloud):
    first = cloud.add()
    cloud.watch()
    cloud.wait_for(first)
    for host in "node-10", "node-1-openstack", "node":
        cloud.add(**{"binding:host_id": host})
    cloud.driver.delete_subnet(cloud.driver.add_subnet(cloud.driver.add_network(), "10.1.0.0/24"))
    cloud.driver.update_subnet(cloud.subnet, gateway_ip="10.0.0.9")
    wait.until(lambda: cloud.latest.networks[cloud.network].subnets[0].gateway == "10.0.0.9")
    assert (cloud.syncs, [*cloud.latest.ports], cloud.latest.unusable) == (2, [first["id"]], ())


def test_comparisons_of_a_current_source_cause_no_read(cloud):
    cloud.watch(compare_seconds=0.05)
    cloud.assert_follows()
    cloud.driver.add_subnet(cloud.driver.add_network(), "10.1.0.0/24")

    def is_quiet():
        syncs = cloud.syncs
        for _ in range(3):
            before = cloud.source.status().last_success
            wait.until(lambda before=before: cloud.source.status().last_success > before)
        return cloud.syncs == syncs

    wait.until(is_quiet, what="three comparisons without a read")


def test_only_its_own_region_is_read(make):
    cloud = make(region="east-1")
    for other in (CalicoDriver(cloud.etcd, name) for name in ("", "east", "east-10")):
        other.add_subnet(cloud.network, "10.0.0.0/24")
        other.create_port(cloud.network, "10.0.0.5")
    own = cloud.add()
    cloud.watch()
    cloud.wait_for(own)
    assert [each.id for each in cloud.latest.networks[cloud.network].subnets] == [
        cloud.subnet["id"]
    ]


def test_a_restart_heals(cloud):
    cloud.watch()
    cloud.assert_follows()
    with cloud.etcd.first.stopped():
        wait.until(lambda: cloud.source.status().last_error, what="the error")
    cloud.assert_follows()
    assert cloud.source.status()[1:] == ("", None)


def test_a_compaction_between_the_read_and_the_watch_heals(cloud):
    missed = []

    def on_change(inventory):
        cloud.latest = inventory
        if not missed:
            missed.append(cloud.add())
            cloud.etcd.compact()

    cloud.on_change = on_change
    cloud.watch()
    wait.until(lambda: missed)
    cloud.wait_for(*missed)
    cloud.assert_follows()


def test_a_frozen_server_is_noticed_and_heals(cloud):
    port = cloud.add()
    cloud.watch(compare_seconds=0.2, timeout=1)
    cloud.wait_for(port)
    with cloud.etcd.first.frozen():
        assert "no answer in time" in wait.until(lambda: cloud.source.status().outage, 60)
        assert [*cloud.latest.ports] == [port["id"]]
    cloud.assert_follows()


def test_a_server_that_is_restored_to_an_earlier_revision_heals(cloud):
    kept = cloud.add()
    snapshot, lost = cloud.etcd.snapshot(), [cloud.add() for _ in range(10)]
    cloud.watch()
    cloud.wait_for(kept, *lost)
    cloud.etcd.first.restore(snapshot)
    cloud.wait_for(kept)
    cloud.assert_follows()


def test_a_watch_that_has_gone_silent_is_replaced(cloud, monkeypatch):
    """A firewall that forgets a connection does this."""
    cloud.watch(compare_seconds=0.2)
    cloud.assert_follows()
    for each in cloud.source._watches:
        monkeypatch.setattr(each, "take", list)
    cloud.wait_for(cloud.add())


def test_a_cluster_that_loses_a_member_or_its_quorum_heals(make):
    cloud = make(size=3)
    cloud.watch(compare_seconds=0.5, timeout=3)
    cloud.assert_follows()

    def in_use():
        return wait.until(lambda: next((m for m in cloud.etcd.members if m.watchers()), None))

    with in_use().stopped():
        cloud.assert_follows()
    with in_use().frozen():
        cloud.wait_for(port := cloud.add())
    for each in (lost := cloud.etcd.members[1:]):
        each.kill()
    wait.until(lambda: cloud.source.status().last_error, 60, "the lost quorum")
    assert [*cloud.latest.ports] == [port["id"]]
    lost[0].start()
    cloud.assert_follows()


def test_tls_checks_the_server_and_shows_the_clients_certificate(make):
    cloud = make(tls=True)
    anonymous = ssl.create_default_context(cafile=cloud.etcd.ca_file)
    assert "certificate verify failed" in cloud.refusal(tls=ssl.create_default_context())
    assert "not valid for 'localhost'" in cloud.refusal(tls=cloud.etcd.tls, hosts=("localhost",))
    assert cloud.refusal(tls=anonymous)
    assert cloud.refusal()
    cloud.watch(tls=cloud.etcd.tls)
    cloud.assert_follows()


def test_a_login_that_is_slower_than_a_read_may_be_is_made_once(cloud, monkeypatch):
    cloud.etcd.add_reader("agent", PASSWORD, "/calico/")
    cloud.etcd.require_logins()
    logins, go_on, log_in = [], threading.Event(), client.Session.new_token

    def slow_login(session):
        logins.append(session)
        go_on.wait()
        return log_in(session)

    monkeypatch.setattr(client.Session, "new_token", slow_login)
    cloud.callback(go_on.set)
    port = cloud.add()
    cloud.watch(username="agent", password=PASSWORD, timeout=1)
    wait.until(lambda: cloud.syncs >= 3, 60, "two reads to time out")
    go_on.set()
    cloud.wait_for(port)
    assert len(logins) == 1


def test_a_login_with_the_least_rights_works_and_outlasts_its_token(make):
    cloud = make(flags=["--bcrypt-cost=4"])
    own = f"{ENDPOINTS}/openstack/node--1-openstack-", cloud.driver.subnet_prefix
    cloud.etcd.add_reader("agent", PASSWORD, *own)
    cloud.etcd.add_reader("other", PASSWORD, "/other")
    cloud.watch(username="agent", password=PASSWORD)
    cloud.assert_follows()
    cloud.etcd.require_logins()
    cloud.assert_follows()
    with cloud.etcd.first.stopped():
        pass
    cloud.assert_follows()
    assert "user name is empty" in cloud.refusal()
    assert "permission denied" in cloud.refusal(username="other", password=PASSWORD)
    refusal = cloud.refusal(username="agent", password="wrong secret")
    assert ("authentication failed" in refusal, "wrong secret" in refusal) == (True, False)
