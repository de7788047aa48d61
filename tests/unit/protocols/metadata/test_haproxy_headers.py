import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metadata_proxy.model.identity import InstanceNotFound
from metadata_proxy.protocols.metadata import haproxy_headers
from metadata_proxy.protocols.metadata.haproxy_headers import (
    FORWARDED,
    NETWORK,
    ROUTER,
    MalformedRequest,
)

ID = "0b0c8a52-7d55-4a3e-9f0e-0a1b2c3d4e5f"


@given(st.text(), st.ip_addresses(v=4))
def test_nothing_a_guest_puts_before_haproxys_address_counts(claim, address):
    found = haproxy_headers.parse({NETWORK: ID, FORWARDED: f"{claim}, {address}"})
    assert (found.ip_or_mac, found.address) == (str(address), str(address))


@given(st.binary(min_size=6, max_size=6))
def test_a_link_local_address_gives_back_its_mac(mac):
    interface = bytes([mac[0] ^ 2]) + mac[1:3] + b"\xff\xfe" + mac[3:]
    address = ipaddress.IPv6Address(b"\xfe\x80" + bytes(6) + interface)
    found = haproxy_headers.parse({ROUTER: ID.upper(), FORWARDED: str(address)})
    assert (found.via, found.via_id, found.ip_or_mac, found.by_mac) == (
        "router",
        ID,
        mac.hex(":"),
        True,
    )


@given(st.dictionaries(st.sampled_from([NETWORK, ROUTER, FORWARDED]), st.text() | st.just(ID)))
def test_any_headers_give_a_client_or_an_expected_error(headers):
    try:
        found = haproxy_headers.parse(headers)
    except (MalformedRequest, InstanceNotFound):
        return
    assert found.via_id == ID
    assert ipaddress.ip_address(found.address)


@pytest.mark.parametrize(
    "headers",
    [
        {NETWORK: ID, ROUTER: "", FORWARDED: "10.0.0.5"},
        {NETWORK: f"{ID},{ID}", FORWARDED: "10.0.0.5"},
        {NETWORK: ID, FORWARDED: "fe80::f816:3eff:fe12:3456%eth0"},
        {NETWORK: ID, FORWARDED: "010.0.0.5"},
        {NETWORK: ID, FORWARDED: "10.0.0.5,"},
    ],
)
def test_malformed_headers_are_refused(headers):
    with pytest.raises(MalformedRequest):
        haproxy_headers.parse(headers)
