"""What an operator sees of the guests in dnsmasq mode: `guests`, the log and the metrics."""

import re
import time

import pytest

from metadata_proxy.ctl import access
from metadata_proxy.monitoring.health import status
from tests.support import ctl, guest, wait
from tests.support.agent import DHCP_WORKER

OPTIONS = {"debug": True, "services": "metadata,dhcp"}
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
    running.port(network, "10.0.0.4")  # So dnsmasq's start seeds no lease for the next port.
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


def wait_logged(node, text):
    wait.until(lambda: text in node.agent.output, what=repr(text))


def test_one_row_has_a_guests_lease_and_its_metadata_request(running, network):
    instance = running.nova.add_instance("vm")
    port = running.port(network, "10.0.0.8", device_id=instance.id, project_id=instance.project_id)
    running.guest(port).lease("udhcpc")
    wait_leased(running, port, "ack")
    wait.until(lambda: guest.fetch(running.socket, "10.0.0.8", network=network).status == 200)
    lines = ctl.run("guests", "--config-file", running.config).stdout.splitlines()
    [row] = [line for line in lines if instance.id in line]
    assert re.fullmatch(
        rf"\S+ +{port['id'][:11]} +10.0.0.8 +served +\d+ s \(ack\) +\d+ s \(200\) +1 +0", row
    )


def test_the_log_follows_a_network_and_its_port(running):
    port = running.port(network := running.network(V4), "10.0.0.5")
    wait_logged(running, f"Network {network} is now served here")
    wait_logged(running, f"Port {port['id']} of network {network} is reported as ready")
    leased = f"Port {port['id']} of network {network} has leased 10.0.0.5"
    assert leased not in running.agent.output
    running.guest(port).lease("udhcpc")
    wait_logged(running, leased)
    running.neutron.cast("network_delete_end", network_id=network)
    wait_logged(running, f"Network {network} is no longer served here")
    assert running.agent.output.count(f"Network {network} is now") == 1
    assert re.search(
        r"INFO .* Synced: Neutron lists \d+ networks and \d+ ports", running.agent.output
    )


def test_a_new_worker_counts_the_networks_again_and_summarises_active_ports(running):
    def is_counted():
        states = list(running.states().values())
        return set(states) == {"served"} and running.metric("networks", "served") == len(states)

    agent, kept, gone = running.agent, running.network(V4), running.network(V4)
    port = running.port(kept, "10.0.0.5", status="ACTIVE")
    running.port(gone, "10.0.0.5")
    wait.until(is_counted, what="the networks to be counted")
    wait_logged(running, f"Port {port['id']} of network {kept} is reported")
    (worker := agent.child(DHCP_WORKER)).kill()
    new_pid = agent.child(DHCP_WORKER, other_than=[worker]).pid

    def new_lines():
        return "".join(line for line in agent.output.splitlines() if f" {new_pid} INFO " in line)

    wait.until(lambda: "that were ACTIVE already" in new_lines(), 60, "the summary")
    running.wait_synced()
    assert port["id"] not in new_lines()
    running.neutron.cast("network_delete_end", network_id=gone)
    wait.until(lambda: gone not in running.states() and is_counted(), what="one network fewer")
