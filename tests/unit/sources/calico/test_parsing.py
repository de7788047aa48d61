"""Calico's keys and values. functional/calico has what guests then get."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.model.inventory import Inventory
from metadata_proxy.sources.calico import parsing
from metadata_proxy.sources.calico.client import KeyValue
from metadata_proxy.sources.calico.keys import Keys
from tests.support.fake_neutron.calico_driver import HOST, CalicoDriver

KEYS, DRIVER = Keys(HOST), CalicoDriver(None)
SUBNET = DRIVER.new_subnet(DRIVER.add_network(), "10.0.0.0/24", dns_nameservers=["192.0.2.53"])
GOOD, OTHER = (DRIVER.new_port(SUBNET["network_id"], f"10.0.0.{n}", fqdn="a.b.") for n in (5, 6))
JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=20),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner),
    max_leaves=5,
)


def endpoint(port, revision=1, value=None):
    value = value or DRIVER.endpoint_value(port)
    return KeyValue(DRIVER.endpoint_key(port), revision, value.encode())


def subnet(fields=SUBNET, value=None):
    return KeyValue(DRIVER.subnet_key(fields), 1, (value or DRIVER.subnet_value(fields)).encode())


def parse(*endpoints, subnets=None):
    return parsing.inventory(KEYS, endpoints, subnets or [subnet()], Inventory())


def damaged(data, text):
    """Replace one value anywhere in a JSON document."""
    root = holder = json.loads(text)
    while True:
        key = data.draw(st.sampled_from([*holder] if isinstance(holder, dict) else [0]))
        if not (holder[key] and isinstance(holder[key], dict | list) and data.draw(st.booleans())):
            holder[key] = data.draw(JSON)
            return json.dumps(root)
        holder = holder[key]


def test_the_prefixes_double_the_hosts_dashes_and_name_the_region():
    keys, root = Keys("cn-7", "east"), "/calico/resources/v3/projectcalico.org/workloadendpoints"
    assert keys.endpoints == f"{root}/openstack-region-east/cn--7-openstack-"
    assert keys.subnets == "/calico/dhcp/v2/region-east/subnet/"
    assert Keys("a").endpoints == f"{root}/openstack/a-openstack-"
    assert Keys("a").subnets == "/calico/dhcp/v2/no-region/subnet/"


@pytest.mark.parametrize("host", ["a", "cn-7.cloud", "a-openstack", "a-openstack-b"])
def test_a_key_tells_its_host_instance_and_port(host):
    key = DRIVER.endpoint_key(GOOD | {"binding:host_id": host})
    assert KEYS.endpoint_name(key) == (host, GOOD["device_id"], GOOD["id"])


def test_a_pair_that_equals_the_fixed_address_does_not_remove_it():
    pairs = [{"ip_address": each} for each in ("10.0.0.5", "203.0.113.0/28", "nonsense")]
    port = parse(endpoint(GOOD | {"allowed_address_pairs": pairs})).ports[GOOD["id"]]
    assert [(ip.address, ip.subnet_id) for ip in port.fixed_ips] == [("10.0.0.5", SUBNET["id"])]
    assert [str(each.address) for each in port.address_pairs] == ["10.0.0.5/32", "203.0.113.0/28"]


def test_an_address_is_placed_only_in_a_subnet_of_its_own_network():
    twin = DRIVER.new_subnet(DRIVER.add_network(), "10.0.0.0/24")
    [ip] = parse(endpoint(GOOD), subnets=[subnet(twin)]).ports[GOOD["id"]].fixed_ips
    assert ip.subnet_id == ""


def test_the_newest_of_a_ports_endpoints_counts_in_any_order():
    old, new = endpoint(GOOD, 9), endpoint(GOOD | {"device_id": OTHER["device_id"]}, 10)
    for each in parse(old, new), parse(new, old):
        port = each.ports[GOOD["id"]]
        assert (port.device_id, port.other_instances) == (OTHER["device_id"], (GOOD["device_id"],))


def test_an_unreadable_newest_endpoint_does_not_let_the_stale_one_count():
    found = parse(endpoint(GOOD, 1), endpoint(GOOD | {"device_id": "next"}, 2, "{"))
    assert (found.ports, [each.id for each in found.unusable]) == ({}, [GOOD["id"]])


@given(st.data())
def test_any_damage_to_an_endpoint_spares_the_others(data):
    bad = endpoint(OTHER, 2, damaged(data, DRIVER.endpoint_value(OTHER)))
    assert parse(endpoint(GOOD), bad).ports[GOOD["id"]] == parse(endpoint(GOOD)).ports[GOOD["id"]]


@given(st.data())
def test_any_damage_to_a_subnet_spares_the_others(data):
    route = {"destination": "198.51.100.0/24", "nexthop": "10.1.0.9"}
    other = SUBNET | {"id": OTHER["id"], "cidr": "10.1.0.0/24", "host_routes": [route]}
    bad = subnet(other, damaged(data, DRIVER.subnet_value(other)))
    found = parse(endpoint(GOOD), subnets=[subnet(), bad])
    assert found.ports == parse(endpoint(GOOD)).ports
