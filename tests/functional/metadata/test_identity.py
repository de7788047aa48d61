"""How the agent identifies the instance behind a request."""

import pytest

from tests.support import guest, wait
from tests.support.deployment import PASSWORD, new_id, owner

OPTIONS = {"metadata_request_deadline": 20}


def test_guests_with_one_address_on_two_networks_get_their_own_data(shared):
    for vm in [shared.boot(), shared.boot()] * 2:
        vm.assert_served()


@pytest.mark.parametrize(
    "device_owner",
    [
        "network:router_interface",
        "network:ha_router_replicated_interface",
        "network:router_interface_distributed",
    ],
)
def test_guest_is_found_behind_each_kind_of_router_interface(shared, device_owner):
    router, vms = new_id(), [shared.boot("10.0.0.5"), shared.boot("10.0.1.5")]
    shared.boot("10.0.0.5")
    for vm in vms:
        shared.attach(router, vm.network, device_owner)
    for vm in vms:
        assert owner(guest.fetch(shared.socket, vm.address, router=router)) == vm.instance.id


def test_a_routers_gateway_network_is_not_searched(shared):
    router, vm = new_id(), shared.boot()
    shared.attach(router, vm.network, "network:router_gateway")
    assert guest.fetch(shared.socket, vm.address, router=router).status == 404


def test_router_without_interfaces_finds_nobody(shared):
    vm = shared.boot("10.9.9.1")
    assert guest.fetch(shared.socket, vm.address, router=new_id()).status == 404
    assert not shared.neutron.lookups_of(vm.address)


def test_lookup_follows_a_router_to_another_network_with_the_same_addresses(shared):
    router = new_id()
    for vm in [shared.boot(), shared.boot()] * 2:
        interface = shared.attach(router, vm.network)
        assert owner(guest.fetch(shared.socket, vm.address, router=router)) == vm.instance.id
        shared.neutron.delete_port(interface["id"])
    assert guest.fetch(shared.socket, vm.address, router=router).status == 404


@pytest.mark.parametrize(
    ("fixed", "forwarded"),
    [
        ("2001:db8::a", "2001:db8::a"),
        ("2001:db8::a", "2001:DB8:0:0:0:0:0:A"),
        ("10.0.0.5", "::ffff:10.0.0.5"),
        ("2001:db8::a", "fe80::f816:3eff:fe12:3456"),
    ],
)
def test_guest_is_found_by_each_form_of_its_ipv6_address(shared, fixed, forwarded):
    vm = shared.boot(fixed, mac_address="fa:16:3e:12:34:56")
    shared.boot("2001:db8::b", vm.network)
    router = new_id()
    shared.attach(router, vm.network)
    assert owner(guest.fetch(shared.socket, forwarded, network=vm.network)) == vm.instance.id
    assert owner(guest.fetch(shared.socket, forwarded, router=router)) == vm.instance.id


def test_link_local_privacy_address_is_unknown(shared):
    vm = shared.boot("2001:db8::a", mac_address="fa:16:3e:12:34:56")
    assert guest.fetch(shared.socket, "fe80::f816:3e00:12:3456", network=vm.network).status == 404


def test_unknown_guests_get_a_complete_404(shared):
    vm = shared.boot()
    for answer in (
        guest.fetch(shared.socket, "10.0.0.6", network=vm.network),
        guest.fetch(shared.socket, vm.address, network=new_id()),
        guest.fetch(shared.socket, vm.address, router=new_id()),
        guest.fetch(shared.socket, vm.address, "/", router="pod-health-probe"),
    ):
        assert answer.status == 404
        assert int(answer.headers["Content-Length"]) == len(answer.body)
    assert not shared.neutron.lookups_of("pod-health-probe")


def test_ambiguous_address_and_unattached_port_are_unknown(shared):
    twin = shared.boot()
    shared.boot(twin.address, twin.network)
    assert twin.fetch().status == 404
    assert shared.boot(device_id="").fetch().status == 404


def test_failed_lookup_is_not_cached(shared):
    network = new_id()
    assert guest.fetch(shared.socket, "10.0.0.5", network=network).status == 404
    shared.boot("10.0.0.5", network).assert_served()


def test_a_port_naming_another_projects_instance_gets_nothing(shared):
    other = shared.boot()
    assert shared.boot(device_id=other.instance.id).fetch().status == 404


def test_a_device_id_cannot_add_headers(shared):
    other = shared.boot().instance
    vm = shared.boot(device_id=f"{other.id}\r\nX-Tenant-ID: {other.project_id}")
    assert vm.fetch().status == 404
    assert not shared.nova.requests_of(other)


def test_ports_outside_the_filter_in_a_reply_are_ignored(shared, monkeypatch):
    vm = shared.boot()
    shared.boot("10.0.0.6", vm.network)
    shared.boot()
    monkeypatch.setattr(shared.neutron, "widen", True)
    vm.assert_served()
    assert guest.fetch(shared.socket, "10.0.0.6", network=new_id()).status == 404


def test_only_the_last_forwarded_address_counts(shared):
    vm = shared.boot()
    neighbour = shared.boot("10.0.0.6", vm.network)
    for claim in (("X-Forwarded-For", neighbour.address), ("X-Forwarded-For", "nonsense")):
        assert owner(vm.fetch(headers=[claim])) == vm.instance.id


def test_header_names_with_underscores_do_not_override_the_identity(shared):
    vm, other = shared.boot(), shared.boot()
    extra = f"X_Neutron_Network_ID: {other.network}\r\nX_Forwarded_For: 10.0.0.6\r\n\r\n"
    answer = guest.send(shared.socket, vm.request()[:-2] + extra.encode())
    assert owner(answer) == vm.instance.id


@pytest.mark.parametrize("header", ["X-Neutron-Network-ID", "X-Neutron-Router-ID"])
def test_a_second_id_header_is_refused_before_any_lookup(shared, header):
    vm = shared.boot()
    assert vm.fetch(headers=[(header, vm.network)]).status == 400
    assert not shared.neutron.lookups_of(vm.network)
    assert not shared.nova.requests_of(vm.instance)


def test_reassigned_port_gets_the_new_instances_data_at_once(shared):
    vm = shared.boot()
    vm.assert_served()
    for _ in range(10):
        new_owner = shared.give_port(vm)
        assert owner(vm.fetch()) == new_owner.id


def test_reassigned_address_gets_the_new_ports_data_at_once(shared):
    network = new_id()
    for _ in range(10):
        vm = shared.boot("10.0.0.5", network)
        vm.assert_served()
        shared.neutron.delete_port(vm.port["id"])
    assert vm.fetch().status == 404


def test_a_post_goes_only_to_the_ports_present_owner(shared):
    vm = shared.boot()
    vm.assert_served()
    new_owner = shared.give_port(vm)
    assert vm.fetch(PASSWORD, method="POST", body=b"sealed").status == 200
    assert (vm.instance.password, new_owner.password) == (b"", b"sealed")


def send_all(site, requests):
    """Send each on its own connection, and return once the worker has read them all."""
    connections = [site.enter_context(guest.connect(site.socket)) for _ in requests]
    for connection, request in zip(connections, requests, strict=True):
        connection.sendall(request)
    # Connections are accepted in order, and this request is answered without a lookup.
    assert guest.fetch(site.socket, "10.0.0.5", router="marker").status == 404
    return connections


def test_a_lookup_already_under_way_is_not_shared(shared, background):
    vm = shared.boot()
    with shared.neutron.holding(vm.network) as held:
        early = background.submit(vm.fetch)
        wait.until(lambda: held.waiting, what="the first lookup")
        new_owner = shared.give_port(vm)
        late = send_all(shared, [vm.request()] * 4)
    assert owner(early.result()) in (vm.instance.id, new_owner.id)
    assert [owner(guest.read(connection)) for connection in late] == [new_owner.id] * 4


def test_waiting_guests_share_lookups(shared):
    network = new_id()
    vms = [shared.boot(f"10.0.0.{host}", network) for host in range(2, 52)]
    with shared.neutron.holding(network):
        connections = send_all(shared, [vm.request() for vm in vms])
    assert [owner(guest.read(each)) for each in connections] == [vm.instance.id for vm in vms]
    assert len(shared.neutron.lookups_of(network)) <= 10
