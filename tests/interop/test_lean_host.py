"""What a host without routers costs the real broker and Neutron, with hints and without."""

import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import oslo_messaging
import psutil
import pytest

from metadata_proxy.config.settings import load
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.sources.neutron import fanout, inventory, port_finder
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.inventory import InventoryScope
from tests.interop.lean_host import lean_host
from tests.lab import broker, config
from tests.support import wait


@pytest.mark.parametrize(
    ("hints", "connections"), [(True, 5), pytest.param(False, 4, marks=pytest.mark.long)]
)
def test_broker_connections_before_and_after_a_reconnect(lab, cloud, hints, connections):
    def heartbeat_times():
        return {row["heartbeat_timestamp"] for row in cloud.agents(host=host.name)}

    def use_every_connection(resolver):
        before = heartbeat_times()
        wait.until(lambda: heartbeat_times() - before, 90, "a heartbeat", interval=0.2)
        [fixed_ip] = host.vm.port["fixed_ips"]
        cloud.update("subnet", fixed_ip["subnet_id"], dns_nameservers=[resolver])
        packed = socket.inet_aton(resolver)
        wait.until(lambda: host.offered(6) == packed, 90, "the new resolver", interval=0.2)

    def count():
        return len(host.to_broker.open_connections())

    with lean_host(lab, cloud, hints=hints) as host:
        if hints:
            wait.until(lambda: "Listening to neutron-vo-Subnet" in host.agent.output, 60)
        use_every_connection("192.0.2.1")
        first = host.to_broker.open_connections()
        assert len(first) == connections
        host.to_broker.cut()
        wait.until(lambda: not first & host.to_broker.open_connections())
        # The sync that follows a reconnect may bring the first change, but not the second too.
        for resolver in "192.0.2.2", "192.0.2.3":
            use_every_connection(resolver)
        wait.until(lambda: count() >= connections, what="every connection to be back")
        assert count() == connections


@pytest.fixture
def client(lab):
    conf = load([f"--config-file={lab.neutron_conf}"], "metadata-proxy").conf
    client = RpcClient(conf, "test", one_sender=True)
    yield client
    client.transport.cleanup()


def test_a_burst_of_calls_opens_no_more_connections(lab, client):
    def connections():
        sockets = psutil.Process().net_connections("tcp")
        return {each.laddr for each in sockets if each.raddr[1:] == (lab.port("rabbitmq"),)}

    others = connections()
    with ThreadPoolExecutor(32) as callers:
        list(callers.map(lambda _: port_finder.ping(client, 60), range(32)))
    assert len(connections() - others) == 2


@pytest.mark.long
def test_hints_of_every_kind_arrive_through_streams(lab, tmp_path, monkeypatch):
    broker.add_vhost(lab, vhost := f"streams-{uuid.uuid4().hex[:8]}")
    options = {"transport_url": lab.broker_url(vhost=vhost), **config.QUORUM_QUEUES}
    ini = config.write_ini(tmp_path / "a.ini", options)
    client = RpcClient(load([f"--config-file={ini}"], "metadata-proxy").conf, "test")
    monkeypatch.setattr(fanout, "topic", lambda _, kind, *__: f"neutron-vo-{kind}-1.0")
    kinds, received = {"Port", "Subnet", "Network"}, set()
    listener = fanout.FanoutListener(client, lambda event: received.add(event.kind))

    def all_arrive():
        for kind in kinds:
            target = oslo_messaging.Target(topic=f"neutron-vo-{kind}-1.0", fanout=True)
            changed = {"versioned_object.name": kind, "versioned_object.data": {"id": "a"}}
            sender = oslo_messaging.get_rpc_client(client.transport, target)
            sender.cast({}, "push", resource_list=[changed], event_type="deleted")
        return received == kinds

    try:
        for kind in kinds:
            assert listener.subscribe({kind: "a"}, 60)
        wait.until(all_arrive, 60, interval=0.5)
    finally:
        listener.close()
        client.transport.cleanup()


@pytest.mark.long
def test_a_check_finds_each_change_that_a_lease_rests_on_and_no_other(cloud, client):
    scope, network = InventoryScope(f"node-{uuid.uuid4().hex[:8]}"), cloud.network("10.7.0.0/24")
    guest, neighbour = (cloud.port(network, name, host=scope.host) for name in "ab")
    in_network = {"network_id": network.network_id, "project_id": network.project_id}
    made = {}

    def is_found(change):
        known = inventory.fetch(client, scope, 60, Inventory())
        assert not inventory.has_changed(client, scope, 60, known, [guest.port_id])
        change()
        return inventory.has_changed(client, scope, 60, known, [guest.port_id])

    def update(kind, key=None, **fields):
        return lambda: cloud.update(kind, key or made[kind], **fields)

    def create(kind, **fields):
        return lambda: made.update({kind: cloud.create(kind, **in_network, **fields)["id"]})

    def delete(kind, key=None):
        return lambda: cloud.call("DELETE", f"{kind}s/{key or made[kind]}")

    [subnet_id], option = network.subnet_ids, {"opt_name": "tftp-server", "opt_value": "a"}
    route = {"destination": "192.0.2.0/24", "nexthop": "10.7.0.9"}
    assert not is_found(update("port", neighbour.port_id, extra_dhcp_opts=[option]))
    changes = {
        "option": update("port", guest.port_id, extra_dhcp_opts=[option]),
        "name": update("port", guest.port_id, dns_name="renamed"),
        "address": update("port", guest.port_id, fixed_ips=[{"ip_address": "10.7.0.250"}]),
        "instance": update("port", guest.port_id, device_id=str(uuid.uuid4())),
        "resolvers": update("subnet", subnet_id, dns_nameservers=["192.0.2.53"]),
        "routes": update("subnet", subnet_id, host_routes=[route]),
        "gateway": update("subnet", subnet_id, gateway_ip=None),
        "new subnet": create("subnet", ip_version=4, cidr="10.8.0.0/24"),
        "deleted subnet": delete("subnet"),
        "MTU": update("network", network.network_id, mtu=1400),
        "network down": update("network", network.network_id, admin_state_up=False),
        "new DHCP port": create("port", device_owner="network:dhcp"),
        "moved DHCP port": update("port", fixed_ips=[{"ip_address": "10.7.0.251"}]),
        "deleted DHCP port": delete("port"),
        "deleted port": delete("port", guest.port_id),
    }
    assert [name for name, change in changes.items() if not is_found(change)] == []
