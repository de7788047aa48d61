"""The worker does haproxy's job. The tests that it shares with dnsmasq mode are imported."""

import contextlib
import http.client
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.functional.network.test_metadata import (  # noqa: F401 - for pytest to collect
    OPTIONS,
    V4,
    V6,
    boot,
    connect,
    fetch,
    test_a_metadata_network_answers_for_its_routers_other_networks,
    test_guests_with_one_address_each_get_their_own_metadata,
    test_ipv6_metadata_is_served_until_a_router_takes_over,
    test_the_rate_limit_and_the_timeouts_apply_to_each_guest,
)
from tests.support import wait
from tests.support.deployment import PASSWORD, USER_DATA, new_id
from tests.support.dhcp_clients import DEVICE
from tests.support.fake_nova import raw_reply

LINK_LOCAL = f"{V6}%{DEVICE}"


def request(guest, method, path, body=None, address=V4, **headers):
    with contextlib.closing(connect(guest, address)) as connection:
        connection.request(method, path, body, {"Host": "metadata", **headers})
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()


@pytest.mark.parametrize("address", [V4, LINK_LOCAL])
def test_large_replies_head_and_post(running, address):
    network = running.network("10.0.0.0/24", "fd00::/64")
    guest, instance_id = boot(running, network, "10.0.0.5", "fd00::5")
    instance = running.nova.instances[instance_id]
    instance.user_data = random.Random(1).randbytes(5 * 2**20)
    status, _, body = request(guest, "GET", USER_DATA, address=address)
    assert (status, body == instance.user_data) == (200, True)
    status, headers, body = request(guest, "HEAD", USER_DATA, address=address)
    assert (status, headers["Content-Length"], body) == (200, str(5 * 2**20), b"")
    assert request(guest, "POST", PASSWORD, b"secret", address)[0] == 200
    assert instance.password == b"secret"
    assert request(guest, "POST", PASSWORD, b"again", address)[0] == 409


def test_a_document_that_is_cut_short_does_not_look_complete(running):
    guest, instance_id = boot(running, running.network("10.0.0.0/24"), "10.0.0.5")
    running.nova.faults[instance_id] = lambda _: raw_reply(200, bytes(2**20))[:-1000]
    with contextlib.suppress(http.client.IncompleteRead, ConnectionResetError):
        assert request(guest, "GET", USER_DATA)[0] == 503
    del running.nova.faults[instance_id]
    assert fetch(guest) == instance_id


def test_requests_over_the_rate_limit_are_counted(running):
    guest, _ = boot(running, running.network("10.0.0.0/24"), "10.0.0.5")
    before = running.metric("drops_total", "metadata_rate")
    assert [fetch(guest) for _ in range(6)].count(429) == 2
    assert running.metric("drops_total", "metadata_rate") == before + 2


def test_any_metadata_service_gets_only_our_headers_and_may_be_away(node):
    node.start(dhcp_mode="builtin", force_metadata=True)
    network = node.network("10.0.0.0/24", "fd00::/64")
    guest, _ = boot(node, network, "10.0.0.5", "fd00::5")
    status, headers, _ = request(guest, "GET", "/")
    assert (status, headers["Retry-After"]) == (503, "1")
    wait.until(lambda: node.health("/readyz")[0] == 503)
    [own] = guest.show("-6", "address", "show", DEVICE)[0]["addr_info"]
    claims = dict.fromkeys(
        ["X-Neutron-Router-ID", "X-Neutron-Network-ID", "X-Instance-ID"], new_id()
    )
    claims |= {"X-Forwarded-For": "10.0.0.6", "Connection": "X-Forwarded-For"}

    def serve_one(service):
        while True:  # The readiness check connects too, and sends nothing.
            with service.accept()[0] as connection, connection.makefile("rb") as lines:
                if lines.readline():
                    seen = http.client.parse_headers(lines)
                    connection.sendall(raw_reply(200, b"served"))
                    return {name.lower(): ",".join(seen.get_all(name)) for name in seen}

    with (
        socket.create_server(str(node.socket), family=socket.AF_UNIX) as service,
        ThreadPoolExecutor(1) as pool,
    ):
        service.settimeout(20)
        for address, source in (V4, "10.0.0.5"), (LINK_LOCAL, own["local"]):
            seen = pool.submit(serve_one, service)
            assert request(guest, "GET", "/", None, address, **claims)[2] == b"served"
            identity = {"x-neutron-network-id": network, "x-forwarded-for": source}
            assert seen.result() == identity | {"host": V4, "connection": "close"}
        node.wait_synced()


@pytest.mark.long
@pytest.mark.parametrize("mode", ["dnsmasq", "builtin"])
@pytest.mark.parametrize(("version", "over_ipv6"), [(4, [200] * 4), (6, [200, 200, 429, 429])])
def test_the_burst_limit_covers_the_ip_versions_that_haproxys_does(node, mode, version, over_ipv6):
    sections = f"""[metadata_rate_limiting]
rate_limit_enabled = true
ip_versions = {version}
burst_window_duration = 600
burst_query_rate_limit = 2
"""
    node.start(dhcp_mode=mode, **OPTIONS | {"sections": sections})
    guest, _ = boot(node, node.network("10.0.0.0/24", "fd00::/64"), "10.0.0.5", "fd00::5")
    for address, expected in (V4, [200, 200, 429, 429]), (LINK_LOCAL, over_ipv6):
        assert [request(guest, "GET", "/openstack", None, address)[0] for _ in range(4)] == expected
