"""Which of dnsmasq's leases may stay."""

import pytest

from metadata_proxy.agents.network.dnsmasq import leases
from metadata_proxy.agents.network.dnsmasq.leases import LeaseOwner

MAC, OTHER_MAC = "fa:16:3e:00:00:01", "fa:16:3e:00:00:02"
V4, V6 = "10.0.0.5", "fd00::5"
PLAIN, OTHER, NAMED = LeaseOwner(MAC, b""), LeaseOwner(OTHER_MAC, b""), LeaseOwner(MAC, b"id")
DUID = "duid 00:01:02\n"
LINE_V6 = f"99 7 {V6} name 00:03:01\n"


def test_a_line_that_is_still_being_written_is_left_out():
    found = leases.parse(f"99 {MAC} {V4} * *\n{DUID}{LINE_V6}99 8 fd00::6 name 00:0")
    assert found.server_id == "00:01:02"
    assert [(each.holder, each.address) for each in found.leases] == [(MAC, V4), ("7", V6)]


@pytest.mark.parametrize(
    ("holder", "address", "client_id", "before", "now", "stale"),
    [
        (MAC, V4, "*", PLAIN, PLAIN, False),
        (MAC, V4, "01:02", PLAIN, PLAIN, False),
        (MAC, V4, "*", PLAIN, None, True),
        (MAC, V4, "*", None, OTHER, True),
        (MAC, V4, "69:64", NAMED, PLAIN, True),
        (MAC, V4, "69:64", NAMED, LeaseOwner(MAC, b"new"), True),
        (OTHER_MAC, V4, "69:64", NAMED, NAMED, False),
        ("7", V6, "00:03", PLAIN, PLAIN, False),
        ("7", V6, "00:03", PLAIN, OTHER, True),
        ("7", V6, "00:03", PLAIN, None, True),
    ],
)
def test_lease_is_stale_unless_it_belongs_to_the_addresses_owner(
    holder, address, client_id, before, now, stale
):
    [lease] = leases.parse(f"99 {holder} {address} * {client_id}\n").leases
    before, now = ({address: owner} if owner else {} for owner in (before, now))
    assert leases.is_stale(lease, now, before) is stale


def test_seeds_hold_each_ipv4_address_and_the_ipv6_leases_that_kept_their_owner():
    old = leases.parse(f"99 {OTHER_MAC} {V4} * *\n{DUID}{LINE_V6}99 8 fd00::6 * 00:04\n")
    now = dict.fromkeys([V4, V6, "fd00::6"], PLAIN)
    assert leases.seeded(old, now, {"fd00::6": OTHER}) == f"0 {MAC} {V4} * *\n{DUID}{LINE_V6}"


@pytest.mark.parametrize("spelling", ["id", "69:64"])
def test_owners_are_read_from_either_agents_host_file(spelling):
    text = (
        f"{MAC},id:{spelling},9lives.test.,{V4},set:port-1\n"
        f"{OTHER_MAC},tag:dhcpv6,set:port-2\n"
        f"{OTHER_MAC},tag:dhcpv6,name,[{V6}],[fd00:0::6]\n"
    )
    assert leases.owners_in(text) == {V4: NAMED, V6: OTHER, "fd00::6": OTHER}
