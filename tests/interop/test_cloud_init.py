"""Real cloud-init reads real Nova's data through real haproxy and the agent."""

import pytest

from tests.interop import wiring
from tests.lab.cloud import PUBLIC_KEY


@pytest.mark.parametrize("family", ["ipv4", "ipv6"])
@pytest.mark.parametrize("by", ["network", "router"])
def test_each_of_two_guests_with_one_address_reads_its_own_data(
    serving, cloud_init, twins, by, family
):
    for guest in (twins.red, twins.blue):
        with wiring.plugged_in(guest, by, serving.socket) as namespace:
            found = cloud_init.read(namespace, family)
        assert found["metadata"]["instance-id"] == guest.instance_id
        assert found["metadata"]["project_id"] == guest.project_id
        assert found["metadata"]["public_keys"] == {"lab": PUBLIC_KEY}
        assert found["userdata"] == guest.user_data
        assert found["vendordata"] == {}
        [link] = found["networkdata"]["links"]
        assert link["ethernet_mac_address"] == guest.mac
        assert found["ec2-metadata"]["local-ipv4"] == guest.ip
        assert found["ec2-metadata"]["hostname"].partition(".")[0] == guest.hostname
