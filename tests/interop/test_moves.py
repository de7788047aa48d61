"""An address moves between instances under load, while its earlier instances still exist.

Each change takes effect at some point during its API call. So an answer may show the state left by
the last call that returned before the request was sent, or that of any call begun before the answer
came. It may show nothing older.
"""

import itertools
import time
from dataclasses import dataclass

import pytest

from tests.interop.node import instance_of
from tests.support import guest as guests
from tests.support import wait

ADDRESS = "192.168.2.10"
CIDR = "192.168.2.0/24"
NOBODY = 404
LAPS = pytest.mark.parametrize("laps", [1, pytest.param(6, marks=pytest.mark.long)])


@dataclass(frozen=True)
class Change:
    began: float
    ended: float
    owner: str | int


def allowed(changes, answer):
    settled = [change for change in changes if change.ended < answer.started][-1]
    answered = answer.started + answer.seconds
    return {change.owner for change in changes if settled.began <= change.began < answered}


def check_under_load(socket_path, proxies, first_owner, moves):
    """`moves` changes Neutron each time it is advanced, and yields the address's new owner."""
    changes = [Change(0, 0, first_owner)]
    turns = itertools.cycle(proxies)

    def ask(proxy):
        return guests.fetch(socket_path, ADDRESS, **proxy)

    with guests.Load(lambda: ask(next(turns)), threads=8) as load:
        wait.until(lambda: len(load.outcomes) >= 8, what="the load to start")
        began = time.monotonic()
        for owner in moves:
            changes.append(Change(began, time.monotonic(), owner))
            for proxy in proxies:
                assert instance_of(ask(proxy)) == owner
            began = time.monotonic()

    seen = [(instance_of(answer), allowed(changes, answer)) for answer in load.outcomes]
    assert [(got, expected) for got, expected in seen if got not in expected] == []
    assert {got for got, _ in seen} == {change.owner for change in changes}


@pytest.fixture(scope="module")
def trios(cloud):
    """For each test, three instances of one tenant; the first has the address.

    One tenant, because Nova would itself refuse an instance that the port's tenant does not own.
    """
    trios = {}
    for name in ("address", "port"):
        network = cloud.network(CIDR, router=cloud.router())
        trios[name] = [cloud.port(network, f"{name}-{n}", f"192.168.2.1{n}") for n in range(3)]
    cloud.boot(trios["address"] + trios["port"])
    return trios


def both_proxies(guest):
    return [guest.via("network"), guest.via("router")]


@LAPS
def test_an_address_moves_between_ports(serving, cloud, trios, laps):
    trio = trios["address"]

    def moves():
        for old, new in itertools.islice(itertools.pairwise(itertools.cycle(trio)), 3 * laps):
            cloud.update("port", old.port_id, fixed_ips=[])
            yield NOBODY
            cloud.update("port", new.port_id, fixed_ips=[{"ip_address": ADDRESS}])
            yield new.instance_id

    check_under_load(serving.socket, both_proxies(trio[0]), trio[0].instance_id, moves())


@LAPS
def test_a_port_moves_between_instances(serving, cloud, trios, laps):
    trio = trios["port"]

    def moves():
        for new in (trio[1], trio[2], None, trio[0]) * laps:
            cloud.update("port", trio[0].port_id, device_id=new.instance_id if new else "")
            yield new.instance_id if new else NOBODY

    check_under_load(serving.socket, both_proxies(trio[0]), trio[0].instance_id, moves())


@pytest.mark.long
def test_a_router_swaps_a_network_for_one_with_the_same_addresses(serving, cloud):
    router = cloud.router()
    subnets, owners = [], []
    for name in ("old", "new"):
        network = cloud.network(CIDR, router=router)
        cloud.detach(router["id"], network.subnet_ids[0])
        subnets.append(network.subnet_ids[0])
        owners.append(cloud.port(network, name, ADDRESS))
    cloud.boot(owners)

    def moves():
        for subnet, owner in list(zip(subnets, owners, strict=True)) * 2:
            cloud.attach(router["id"], subnet)
            yield owner.instance_id
            cloud.detach(router["id"], subnet)
            yield NOBODY

    check_under_load(serving.socket, [{"router": router["id"]}], NOBODY, moves())
