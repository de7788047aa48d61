"""A routed network, under Neutron's segments plugin."""

import uuid

import pytest

from tests.lab import services
from tests.support import wait

pytestmark = pytest.mark.long


def test_each_local_segment_is_served_and_removed_separately(lab, dhcp_node, cloud):
    node = dhcp_node
    node.start()
    project = {"project_id": uuid.uuid4().hex}
    network_id = cloud.create("network", **project, **node.zone)["id"]
    owned = {"network_id": network_id, **project}
    for _ in range(2):
        cloud.create("segment", **owned, network_type="vxlan")
    segments = [s["id"] for s in cloud.call("GET", f"segments?network_id={network_id}")["segments"]]
    # An L2 agent's report would make these rows.
    rows = ", ".join(map(str, zip(segments, [node.host, node.host, "elsewhere"], strict=True)))
    services.sql(lab, f"INSERT INTO segmenthostmappings (segment_id, host) VALUES {rows}")

    def add_subnet(segment, cidr):
        return cloud.create("subnet", **owned, segment_id=segment, ip_version=4, cidr=cidr)

    def boot(subnet):
        bound = {"device_owner": "compute:nova", "binding:host_id": node.host}
        port = cloud.create("port", **owned, **bound, fixed_ips=[{"subnet_id": subnet["id"]}])
        node.wait_until_active(port["id"])
        return port

    def is_offered(port):
        address = port["fixed_ips"][0]["ip_address"]
        return node.wire(network_id).offered(port["mac_address"]) == address

    def dhcp_ports():
        return cloud.call("GET", f"ports?network_id={network_id}&device_owner=network:dhcp")[
            "ports"
        ]

    subnets = [add_subnet(segment, f"10.60.{n}.0/24") for n, segment in enumerate(segments)]
    first, second = boot(subnets[0]), boot(subnets[1])
    assert is_offered(first)
    assert is_offered(second)
    assert len(node.daemons(network_id)) == len(dhcp_ports()) == 2

    third = boot(add_subnet(segments[0], "10.60.9.0/24"))
    assert all(map(is_offered, (first, second, third)))
    pids = node.daemons(network_id)

    node.kill()
    node.start()
    assert node.daemons(network_id) == pids

    cloud.call("DELETE", f"ports/{second['id']}")
    cloud.call("DELETE", f"subnets/{subnets[1]['id']}")
    wait.until(
        lambda: len(node.daemons(network_id)) == len(dhcp_ports()) == 1,
        what="the segment to leave",
        interval=0.2,
    )
    assert node.daemons(network_id)[0] in pids
    assert all(map(is_offered, (first, third)))
