"""A lease file shows a port's last lease, and from when a missing lease proves anything."""

import pytest

from metadata_proxy.agents.network.dnsmasq import last_lease, leases
from metadata_proxy.model.guest_status import ServiceUse
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import DHCP_OWNER, FixedIp, Port
from tests.support.dhcp_samples import MAC, subnet

SUBNET = subnet(1, "10.0.0.0/24")
STARTED, NOW = 1000, 2000


def use(line, seconds, servers=1):
    held = {each.address: each for each in leases.parse(f"{line}\n").leases}
    record = last_lease.LeaseRecord(held, [SUBNET.cidr], seconds, STARTED)
    ports = [Port("guest", "n", MAC, (FixedIp(SUBNET.id, "10.0.0.5"),))]
    for number in range(servers):
        ports.append(Port(str(number), "n", "", (FixedIp(SUBNET.id, "10.0.0.2"),), DHCP_OWNER))
    by_id = {each.id: each for each in ports}
    return last_lease.by_port([record], Network("n", (SUBNET,)), by_id, NOW)["guest"]


@pytest.mark.parametrize(
    ("line", "seconds", "expected"),
    [
        pytest.param(f"5100 {MAC} 10.0.0.5 vm *", 3600, ServiceUse(1500, "ack"), id="leased"),
        pytest.param(f"2100 {MAC} 10.0.0.5 vm *", 3600, ServiceUse(None, "ack"), id="shortened"),
        pytest.param(f"0 {MAC} 10.0.0.5 vm *", 3600, ServiceUse(complete_since=STARTED), id="seed"),
        pytest.param(f"0 {MAC} 10.0.0.5 vm 01:02", None, ServiceUse(None, "ack"), id="infinite"),
        pytest.param(f"0 {MAC} 10.0.0.5 vm *", None, ServiceUse(complete_since=NOW), id="either"),
        pytest.param("5100 fa:00:00:00:00:01 10.0.0.5 vm *", 3600, ServiceUse(), id="stale"),
        pytest.param("", 3600, ServiceUse(), id="never"),
        pytest.param("", 600, ServiceUse(complete_since=NOW - 600), id="may have expired"),
    ],
)
def test_last_lease(line, seconds, expected):
    assert use(line, seconds) == expected


def test_with_a_second_dhcp_agent_the_record_is_never_complete():
    assert use("", 3600, servers=2).complete_since == NOW


@pytest.mark.parametrize(("text", "seconds"), [("86400s", 86400), ("5s", 120), ("infinite", None)])
def test_lease_time_comes_from_the_command_line(text, seconds):
    arguments = ["--no-hosts", f"--dhcp-range=set:a,10.0.0.0,static,255.255.255.0,{text}"]
    assert last_lease.lease_seconds(arguments) == seconds
