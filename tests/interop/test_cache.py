"""The identity cache, with a lifetime so long that only fanout notifications can end an entry."""

import re
import time

import pytest

from tests.interop.node import instance_of
from tests.lab import broker, services
from tests.support import guest as guests
from tests.support import wait

LIFETIME = 30


def hits(node):
    request = guests.request(None, "/metrics?checks=false")
    text = guests.send(node.dir / "health", request).body.decode()
    return float(re.search(r"^metadata_proxy_identity_cache_hits_total (\S+)", text, re.M)[1])


def start(cloud, node):
    network = cloud.network("10.77.0.0/24", router=cloud.router())
    first, second = cloud.port(network, "first"), cloud.port(network, "second")
    cloud.boot([first, second])
    options = {"identity_cache_seconds": LIFETIME, "metadata_workers": 1}
    node.start(options | {"health_bind": f"unix:{node.dir / 'health'}"})
    node.wait_until_served(first)
    return network, first, second


def test_fanout_notification_invalidates_a_cached_identity(lab, cloud, node):
    network, first, second = start(cloud, node)

    def is_cached(by):
        before = hits(node)
        return node.fetch(first, by=by).status == 200 and hits(node) > before

    def changes_to(outcome, by):
        wait.until(
            lambda: instance_of(node.fetch(first, by=by)) == outcome, LIFETIME / 2, "a fanout"
        )

    wait.until(lambda: is_cached("network"), what="a hit")
    before = hits(node)
    node.fetch(first, "/openstack/2013-04-04/password", method="POST", body=b"secret")
    assert hits(node) == before, "a write always gets a lookup"

    cloud.update("port", first.port_id, device_id=second.instance_id)
    changes_to(second.instance_id, "network")

    wait.until(lambda: is_cached("router"), what="a hit")
    cloud.detach(network.router_id, network.subnet_ids[0])
    changes_to(404, "router")

    wait.until(lambda: is_cached("network"), what="a hit")
    cloud.call("DELETE", f"ports/{first.port_id}")
    changes_to(404, "network")

    def fanout_queues():
        return [name for name in broker.consumers(lab) if re.match("neutron-vo-.*fanout", name)]

    listening = fanout_queues()
    assert node.agent.stop() == 0
    # Queues that stayed would collect every notification.
    wait.until(
        lambda: len(set(listening) - set(fanout_queues())) == 3, what="the queues to be deleted"
    )


@pytest.mark.long
def test_reconnect_invalidates_every_cached_identity(lab, cloud, node):
    _, first, second = start(cloud, node)

    def lookup_and_hit():
        """Return the time at which a new cache entry was made, or False if none was."""
        asked, before = time.monotonic(), hits(node)
        node.fetch(first), node.fetch(first)
        return hits(node) == before + 1 and asked

    cached_at = wait.until(lookup_and_hit, 2 * LIFETIME, "a new entry")
    # Change the database directly, as if the fanout notification had been lost.
    moved = f"device_id = '{second.instance_id}'"
    services.sql(lab, f"UPDATE ports SET {moved} WHERE id = '{first.port_id}'")
    assert instance_of(node.fetch(first)) == first.instance_id
    broker.cut_connections(lab)
    wait.until(lambda: instance_of(node.fetch(first)) == second.instance_id, what="a lookup")
    assert time.monotonic() < cached_at + LIFETIME, "the entry has merely expired"
