"""What an operator sees of the guests in dnsmasq mode: `guests`, the log and the metrics."""

import time

import pytest

from metadata_proxy.ctl import access
from metadata_proxy.monitoring.health import status
from tests.support import wait

OPTIONS = {"debug": True}
V4, V6 = "10.0.0.0/24", "fd00:1::/64"


def listed(node, port):
    path = node.folder / "metadata-proxy.dhcp" / status.SOCKET
    guests = access.ask_agent(path, "/guests", 30)["guests"]
    return next((each for each in guests if each["port_id"] == port["id"]), None)


def wait_leased(node, port, result):
    wait.until(lambda: listed(node, port)["dhcp"]["last_result"] == result, what="the lease")
    return listed(node, port)["dhcp"]


@pytest.fixture(scope="module")
def network(running):
    return running.network(V4, V6)


def test_a_guests_last_lease_is_listed(running, network):
    running.port(network, "10.0.0.4")  # dnsmasq runs before the next port exists.
    port = running.port(network, "10.0.0.5", device_id="vm-1")
    found = listed(running, port)
    assert (found["state"], found["instance_id"]) == ("served", "vm-1")
    assert (found["dhcp"]["last_result"], found["dhcp"]["complete_since"]) == (None, None)
    before = int(time.time()) - 1
    running.guest(port).lease("udhcpc")
    assert before <= wait_leased(running, port, "ack")["last_at"] <= time.time()


def test_a_dhcpv6_lease_is_listed_without_a_time(running, network):
    port = running.port(network, "10.0.0.6", "fd00:1::6")
    running.guest(port).lease("dhclient", 6)
    assert wait_leased(running, port, "reply")["last_at"] is None


def test_after_dnsmasq_restarts_the_record_is_complete_only_from_then(running):
    port = running.port(network := running.network(V4), "10.0.0.5")
    running.guest(port).lease("udhcpc")
    wait_leased(running, port, "ack")
    before, old = int(time.time()) - 1, running.daemon(network)
    old.kill()
    running.daemon(network, other_than=old)
    running.assert_offered(port)
    found = listed(running, port)["dhcp"]
    assert (found["last_result"], found["complete_since"] >= before) == (None, True)


def test_disabled_ports_are_marked_and_neutrons_own_are_left_out(running, network):
    disabled = running.port(network, "10.0.0.7", admin_state_up=False)
    router = running.port(network, "10.0.0.1", device_owner="network:router_interface")
    assert (listed(running, disabled)["state"], listed(running, router)) == ("disabled", None)
