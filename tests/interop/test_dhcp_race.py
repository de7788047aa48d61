"""Subnets that arrive while dnsmasq is still starting are served before their ports go ACTIVE."""

import shutil
import uuid

import pytest

from tests.lab import services
from tests.support import wait

# A slow dnsmasq. Like the real one, it returns before the daemon exists. It logs its arguments.
SLOW_DNSMASQ = """#!/bin/sh
(sleep 0.7; echo "$*" >> "$0.started"; exec {real} "$@") > /dev/null 2>&1 &
"""


def one_round(node, cloud, started):
    owned = {"project_id": uuid.uuid4().hex}
    owned["network_id"] = network_id = cloud.create("network", **owned, **node.zone)["id"]
    subnets = [cloud.create("subnet", **owned, ip_version=4, cidr=f"10.40.{n}.0/24") for n in "012"]
    bound = {"device_owner": "compute:nova", "binding:host_id": node.host, **owned}
    wanted = [{"fixed_ips": [{"subnet_id": subnet["id"]}], **bound} for subnet in subnets]
    ports = cloud.call("POST", "ports", {"ports": wanted})["ports"]
    subnet_of = {port["id"]: port["fixed_ips"][0]["subnet_id"] for port in ports}

    def all_active():
        query = f"SELECT id FROM ports WHERE status = 'ACTIVE' AND network_id = '{network_id}'"
        active = subnet_of.keys() & services.sql(node.lab, query).split()
        ranges = started.read_text()
        assert all(f"range=set:subnet-{subnet_of[each]}" in ranges for each in active)
        return active == subnet_of.keys()

    wait.until(all_active, 90, "the ports to go ACTIVE")
    wire = node.wire(network_id)
    for port in ports:
        # Ask only once, so that a dnsmasq that starts later cannot answer.
        assert wire.offered(port["mac_address"], resend=5) == port["fixed_ips"][0]["ip_address"]
    assert len(node.daemons(network_id)) == 1


@pytest.mark.parametrize(
    "rounds", [3, pytest.param(100, marks=[pytest.mark.long, pytest.mark.timeout(1800)])]
)
def test_three_subnets_back_to_back_are_all_served(dhcp_node, cloud, rounds):
    wrapper, started = dhcp_node.dir / "bin/dnsmasq", dhcp_node.dir / "bin/dnsmasq.started"
    wrapper.parent.mkdir()
    real = shutil.which("dnsmasq", path=dhcp_node.lab.environment()["PATH"])
    wrapper.write_text(SLOW_DNSMASQ.format(real=real))
    wrapper.chmod(0o755)
    started.touch()
    dhcp_node.start()
    for _ in range(rounds):
        one_round(dhcp_node, cloud, started)
    print(f"{rounds} rounds, {len(started.read_text().splitlines())} starts of dnsmasq")
