"""A whole boot on an isolated network, with no daemon in its namespace."""

import signal

from tests.functional.network.test_metadata import V6, boot, fetch
from tests.support import wait
from tests.support.agent import DHCP_WORKER
from tests.support.dhcp_clients import DEVICE

OPTIONS = {"services": "metadata,dhcp", "enable_isolated_metadata": True}


def test_a_guest_gets_leases_names_and_metadata_and_keeps_them_in_a_reload(running):
    network = running.network("10.0.0.0/24")
    running.neutron.add_subnet(network, "fd00:1::/64", ipv6_address_mode="dhcpv6-stateful")
    guest, instance = boot(running, network, "10.0.0.5", "fd00:1::5")

    def assert_served():
        assert guest.lease("dhclient", 6).address == "fd00:1::5"
        assert guest.resolve(running.server_address(network), "host-10-0-0-5") == ["10.0.0.5"]
        assert fetch(guest) == fetch(guest, f"{V6}%{DEVICE}") == instance
        assert not running.daemons(network)

    assert_served()
    old = running.agent.child(DHCP_WORKER)
    running.agent.signal(signal.SIGHUP)
    wait.until(lambda: old not in running.agent.children(), what="the old worker to exit")
    assert_served()
    running.assert_offered(running.port(network, "10.0.0.6"))
