"""After any changes, a network's indexes say what its current ports say."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metadata_proxy.agents.network.builtin.port_index import PortIndex
from metadata_proxy.model.port import DHCP_OWNER
from metadata_proxy.protocols.dns import packet, zones
from tests.support.dhcp_served import V4, V6, mac_of, port

DOMAIN, ROUTER = "openstacklocal", "network:router_interface"
# There are few values, so that ports often share one.
PLACES = [*((V4, f"10.0.0.{n}") for n in range(4)), (V6, "fd00::1")]
NAMES = [
    (),
    *((host, f"{host}.{rest}") for host in "ab" for rest in (f"{DOMAIN}.", "x.y.", "y.", "")),
]
IDS = "one", "two"
MACS = [port(number).mac for number in range(5)]


def _port(number, mac, placed, names, ids, owner):
    options = [("client-id", each, 4) for each in ids]
    return replace(port(number, *placed, names=names, options=options, owner=owner), mac=mac)


ports = st.builds(
    _port,
    st.integers(0, 5),
    st.sampled_from(MACS),
    st.lists(st.sampled_from(PLACES), max_size=3, unique=True),
    st.sampled_from(NAMES),
    st.lists(st.sampled_from(IDS), max_size=1),
    st.sampled_from(["compute:nova", "compute:nova", DHCP_OWNER, ROUTER, "network:floatingip"]),
)
# The ports that appear or change, those that go, and whether all come as new objects, as in a sync.
steps = st.tuples(
    st.lists(ports, max_size=3), st.sets(st.integers(0, 5), max_size=2), st.booleans()
)


def assert_one_of(found, holders):
    """Of ports that share a key, the index gives the latest, which a fresh build cannot know."""
    assert found in (holders or [None])


def assert_same_names(zone, current):
    fresh = zones.build(current, DOMAIN)
    assert ({*zone.domains}, {*zone.non_terminals}) == (fresh.domains, fresh.non_terminals)
    assert {name: sorted(held) for name, held in zone.by_name.items()} == {
        name: sorted(held) for name, held in fresh.by_name.items()
    }
    assert zone.by_address.keys() == fresh.by_address.keys()
    for address, host in zone.by_address.items():
        assert host in fresh.by_name[host.fqdn]
        assert host.address == address


@settings(max_examples=150)
@given(st.lists(steps, min_size=2, max_size=8))
def test_the_index_equals_a_fresh_build(history):
    index, current = PortIndex(DOMAIN), {}
    for put, removed, is_sync in [*history, ([], range(6), False)]:
        before, version, gone = current, index.version, {port(number).id for number in removed}
        current = {k: p for k, p in (before | {p.id: p for p in put}).items() if k not in gone}
        current = {key: replace(each) if is_sync else each for key, each in current.items()}
        held = [*current.values()]
        assert index.update(current) == [each for each in held if each != before.get(each.id)]
        assert (index.ports, index.version > version) == (current, current != before)
        assert index.service_ports == {p.id: p for p in held if p.owner in (DHCP_OWNER, ROUTER)}
        for number, mac in enumerate(MACS):
            assert_one_of(index.by_mac(mac_of(port(number))), [p for p in held if p.mac == mac])
        for _, address in PLACES:
            holders = [p for p in held if address in (ip.address for ip in p.fixed_ips)]
            assert_one_of(index.by_address(address), holders)
        for text in IDS:
            holders = [p for p in held if text in (option.value for option in p.options)]
            assert_one_of(index.by_client_id(text.encode()), holders * (len(holders) == 1))
        assert_same_names(index.names.zone, held)


@pytest.mark.parametrize("kept", [slice(3), slice(-3, None)], ids=["first", "last"])
def test_addresses_beyond_a_names_limit_are_served_once_others_go(kept):
    crowd = [
        port(n, (V6, f"fd00::1:{n}"), names=("crowd", f"crowd.{DOMAIN}."))
        for n in range(zones.MAX_ADDRESSES_PER_NAME + 5)
    ]
    (index := PortIndex(DOMAIN)).update({each.id: each for each in crowd})
    served = index.names.zone.by_name[packet.name_from_text("crowd")]
    assert len(served) == zones.MAX_ADDRESSES_PER_NAME
    index.update({each.id: each for each in crowd[kept]})
    assert_same_names(index.names.zone, crowd[kept])
