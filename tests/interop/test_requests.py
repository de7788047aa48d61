"""What guests get from real Nova, and how they are identified through real Neutron."""

import dataclasses
import gzip
import random
import uuid

import pytest

from tests.interop import wiring
from tests.interop.node import instance_of
from tests.support import guest as guests
from tests.support import wait

PASSWORD = "/openstack/2013-04-04/password"
USER_DATA = {
    "gzipped": gzip.compress(b"#cloud-config\npackages: [tea]\n" * 100, mtime=0),
    "every-byte": bytes(range(256)),
    "largest": random.Random(0).randbytes(65_535 // 4 * 3),
}
by_either_proxy = pytest.mark.parametrize("by", ["network", "router"])


@pytest.fixture(scope="module")
def fleet(cloud):
    network = cloud.network("192.168.1.0/24", router=cloud.router())
    fleet = {name: cloud.port(network, name) for name in (*USER_DATA, "windows")}
    cloud.boot(fleet.values(), USER_DATA)
    return fleet


@pytest.mark.parametrize("name", USER_DATA)
def test_user_data_arrives_byte_for_byte(serving, cloud_init, fleet, name):
    for path in ("/openstack/latest/user_data", "/latest/user-data"):
        answer = serving.fetch(fleet[name], path, headers=[("accept-encoding", "gzip")])
        assert (answer.status, answer.body) == (200, USER_DATA[name])
        assert "Content-Encoding" not in answer.headers
    with wiring.plugged_in(fleet[name], "network", serving.socket) as namespace:
        assert cloud_init.read(namespace)["userdata"] == USER_DATA[name]


def test_a_password_can_be_posted_once(serving, fleet):
    guest, password = fleet["windows"], b"c2VjcmV0" * 100
    before = serving.fetch(guest, PASSWORD)
    assert (before.status, before.body) == (200, b"")
    assert serving.fetch(guest, PASSWORD, method="POST", body=password).status == 200
    wait.until(
        lambda: serving.fetch(guest, PASSWORD).body == password,
        what="Nova's cache to show the password",
        interval=0.2,
    )
    assert serving.fetch(guest, PASSWORD, method="POST", body=b"another").status == 409
    assert serving.fetch(guest, PASSWORD).body == password


def test_a_wrong_shared_secret_gives_403(node, twins):
    node.start({"metadata_proxy_shared_secret": "not Nova's"})
    wait.until(lambda: node.fetch(twins.red).status not in (0, 503), what="the agent to serve")
    assert node.fetch(twins.red).status == 403


@by_either_proxy
def test_an_unknown_address_gives_404(serving, twins, by):
    unknown = dataclasses.replace(twins.red, ip="192.168.0.99")
    assert serving.fetch(unknown, by=by).status == 404


@by_either_proxy
def test_address_is_looked_up_only_on_the_proxys_own_networks(serving, twins, fleet, by):
    elsewhere = dataclasses.replace(twins.red, ip=fleet["gzipped"].ip)
    assert serving.fetch(elsewhere, by=by).status == 404


@by_either_proxy
def test_an_unknown_network_or_router_gives_404(serving, fleet, by):
    answer = guests.fetch(serving.socket, fleet["gzipped"].ip, **{by: uuid.uuid4()})
    assert answer.status == 404


def test_a_router_without_interfaces_gives_404(serving, cloud, fleet):
    guest = fleet["gzipped"]
    assert instance_of(serving.fetch(guest, by="router")) == guest.instance_id
    bare = dataclasses.replace(guest, router_id=cloud.router(guest.project_id)["id"])
    assert serving.fetch(bare, by="router").status == 404


@by_either_proxy
def test_a_guest_is_found_by_its_global_ipv6_address(serving, twins, by):
    for guest in (twins.red, twins.blue):
        answer = guests.fetch(serving.socket, guest.ipv6, **guest.via(by))
        assert instance_of(answer) == guest.instance_id


def test_two_tenants_with_one_address_asking_at_once_each_get_their_own(node, twins):
    # On a busy machine, the lab needs longer than the default deadline for 16 requests at once.
    node.start({"metadata_request_deadline": 120})
    node.wait_until_served(twins.red)
    assert twins.red.ip == twins.blue.ip
    cases = [(guest, by) for guest in (twins.red, twins.blue) for by in ("network", "router")]
    choose = random.Random(0).choice

    def ask():
        guest, by = choose(cases)
        return guest.instance_id, instance_of(node.fetch(guest, by=by, timeout=130))

    with guests.Load(ask, threads=16, limit=240) as load:
        wait.until(lambda: len(load.outcomes) >= 200, 240, "200 answers")
    assert set(load.outcomes) == {(guest.instance_id,) * 2 for guest, _ in cases}
