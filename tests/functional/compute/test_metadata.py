"""Metadata at the link-local addresses, where only the tap identifies the guest."""

import random
import re
import socket

import pytest

from tests.support import guest, wait
from tests.support.compute_host import METADATA_V6, SERVER_MAC, SERVER_V4, SERVER_V6
from tests.support.deployment import PASSWORD, USER_DATA, assert_try_again, owner
from tests.support.dhcp_clients import DEVICE

OPTIONS = {"metadata_request_deadline": 4}
BOTH = pytest.mark.parametrize("server", [SERVER_V4, METADATA_V6])


def boot(site, **fields):
    network = site.network("10.0.0.0/24", "2001:db8::/64")
    return site.boot(network, "10.0.0.5", "2001:db8::5", **fields).configure()


def reassign(site, vm):
    new_owner = site.nova.add_instance("new_owner")
    site.neutron.change_port(vm.port, device_id=new_owner.id, project_id=new_owner.project_id)
    return new_owner


def private_addresses(site, vm):
    [serial] = re.findall(rf'chain tap_(\d+) {{\s+type[^\n]*"{vm.outer}"', site.host.rules())
    chain = site.host.run("nft", f"list chain netdev metadata_proxy stack_{serial}")
    return set(re.findall(r"saddr set (10\.\S+)|\| (fd\S+)", chain))


@pytest.fixture(scope="module")
def twins(running):
    """Two tenants' guests with the same MAC and addresses."""
    return [boot(running, mac_address="fa:16:3e:aa:aa:aa") for _ in range(2)]


@BOTH
def test_guests_with_the_same_address_and_source_port_get_their_own_data(twins, server):
    family, *_ = socket.getaddrinfo(server.partition("%")[0], 80)[0]
    connections = []
    for vm in twins:
        with vm.inside():
            connections.append(each := socket.socket(family))
            each.settimeout(10)
            each.bind(("", 20000 + family))
            each.connect(socket.getaddrinfo(server, 80)[0][4])
    for vm, connection in zip(twins, connections, strict=True):
        with connection:
            connection.sendall(guest.request(None))
            assert owner(guest.read(connection)) == vm.port["device_id"]


@BOTH
def test_metadata_is_served_without_calls_to_neutron(running, twins, server):
    with running.neutron.failing():
        before = running.neutron.count("get_ports")
        for vm in twins * 20:
            assert owner(vm.fetch(server=server)) == vm.port["device_id"]
        # A fanout from an earlier test, or a health probe, may still cause a call.
        assert running.neutron.count("get_ports") - before < 5


@BOTH
@pytest.mark.parametrize("offload", ["on", "off"])
def test_large_documents_and_posts_are_relayed(running, server, offload):
    vm = boot(running)
    vm.run("ethtool", "-K", DEVICE, "tx", offload)
    vm.ip(f"link set {DEVICE} mtu 1300")
    running.host.ip(f"link set {vm.outer} mtu 1300")
    instance = running.nova.instances[vm.port["device_id"]]
    instance.user_data = random.Random(1).randbytes(2**20)
    assert vm.fetch(USER_DATA, server).body == instance.user_data
    assert vm.fetch(PASSWORD, server, method="POST", body=b"x" * 60_000).status == 400
    assert running.nova.requests_of(instance)[-1].body == b"x" * 60_000


@BOTH
def test_guests_headers_are_ignored(running, twins, server):
    vm, other = twins
    victim = other.port["device_id"]
    forged = {
        "X-Instance-ID": victim,
        "X-Tenant-ID": other.port["project_id"],
        "X-Instance-ID-Signature": running.nova.signature(victim),
        "X-Neutron-Network-ID": other.port["network_id"],
        "X-Forwarded-For": "10.0.0.99",
        "X-Peer": max(private_addresses(running, other))[0],
    }
    assert owner(vm.fetch(server=server, headers=forged.items())) == vm.port["device_id"]
    assert "10.0.0.99" not in str(running.nova.seen[-1][1].headers)


def test_another_guests_private_address_cannot_be_used_as_the_source(running, twins):
    vm = boot(running).configure(max(private_addresses(running, twins[0]))[0])
    with pytest.raises(TimeoutError):
        vm.connect(SERVER_V4, 80, timeout=0.5)


def test_a_moved_ports_new_tap_waits_for_a_lookup_that_began_after_it(running):
    old = boot(running)
    assert owner(old.fetch()) == old.port["device_id"]
    with running.neutron.holding("binding:host_id") as earlier:
        running.neutron.change_port(old.port, name="causes a lookup")
        wait.until(lambda: earlier.waiting)
        with running.neutron.quiet():
            new_owner = reassign(running, old)
        old.unplug()
        new = running.plug(old.port).configure()
        with running.neutron.holding("binding:host_id") as later:
            earlier.release()  # Its reply still names the old instance.
            wait.until(lambda: later.waiting)
            assert_try_again(new.fetch())
            assert new.wire.offered(new.mac) == "10.0.0.5"
    wait.until(lambda: new.fetch().status != 503)
    assert owner(new.fetch()) == owner(new.fetch(server=METADATA_V6)) == new_owner.id


def test_the_old_tap_never_gets_the_new_instances_data(running):
    old = boot(running)
    assert owner(old.fetch()) == old.port["device_id"]
    new_owner = reassign(running, old)
    wait.until(lambda: old.fetch().status == 404, interval=0.05)
    running.host.ip(f"link set {old.outer} nomaster", f"link set {old.outer} down")
    running.host.ip(f"link set {old.outer} up")
    boot(running)  # This forces a lookup that starts after the changes above.
    assert old.fetch().status == old.fetch(server=METADATA_V6).status == 404
    assert running.nova.requests_of(new_owner) == []
    assert old.wire.offered(old.mac, seconds=0.5) is None


def test_pending_reply_is_not_given_to_the_next_guest_on_the_tap(running):
    old = boot(running)
    instance, used = running.nova.instances[old.port["device_id"]], private_addresses(running, old)
    with old.connect(SERVER_V4, 80) as connection, running.nova.holding(instance) as held:
        source = connection.getsockname()
        connection.sendall(guest.request(None))
        wait.until(lambda: held.waiting)
        old.unplug()
        new_owner = reassign(running, old)
        new = running.plug(old.port).configure()
        assert len(used) == 3  # For its two fixed addresses, and its link-local ones.
        assert not used & private_addresses(running, new)
        with new.inside():
            same = socket.create_connection((SERVER_V4, 80), 10, source)
    with same:
        same.sendall(guest.request(None))
        assert owner(guest.read(same)) == new_owner.id


def test_nothing_on_the_host_is_reachable_and_the_host_cannot_reach_the_listener(running, twins):
    vm = twins[0]
    assert owner(vm.fetch()) == vm.port["device_id"]
    with running.host.inside():
        servers = [
            socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
            for port in (22, 53, 80)
        ]
    for each in servers:
        running.enter_context(each).setblocking(False)
    for server in SERVER_V4, METADATA_V6:
        assert owner(vm.fetch(server=server)) == vm.port["device_id"]
    closed = [(SERVER_V4, 22), (METADATA_V6, 22), (METADATA_V6, 53), (SERVER_V6, 80)]
    for server, port in [*closed, (SERVER_V4, running.health_port)]:
        with pytest.raises(TimeoutError):
            vm.connect(server, port, timeout=0.2)
    for each in servers:
        with pytest.raises(BlockingIOError):
            each.accept()

    # The listener is unreachable even if the host takes a guest's private address and adds a route
    # into the service namespace.
    private = max(private_addresses(running, vm))[0]
    before = len(running.nova.seen)
    running.host.ip(
        f"address add {private}/32 dev lo",
        f"route add {SERVER_V4} dev mp-stack",
        f"neighbour replace {SERVER_V4} lladdr {SERVER_MAC} dev mp-stack",
    )
    with running.host.inside(), pytest.raises(TimeoutError):
        socket.create_connection((SERVER_V4, 80), 0.5, (private, 0))
    assert len(running.nova.seen) == before
