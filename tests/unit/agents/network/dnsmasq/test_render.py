"""dnsmasq's files and arguments. Above all, no tenant's text adds a line or a field."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from metadata_proxy.agents.network import network_plan
from metadata_proxy.agents.network.dnsmasq import render
from metadata_proxy.agents.network.settings import DnsmasqOptions
from metadata_proxy.model.network import STATEFUL, STATELESS
from metadata_proxy.protocols.dhcp import extra_opts, policy
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from metadata_proxy.sources.neutron.parsing import parse_subnet
from tests.support.dhcp_samples import (
    DUAL,
    MAC,
    V4,
    V6,
    an_id,
    hostile_option,
    hostile_text,
    network,
    port,
    subnet,
)

TAG = f"port-{an_id(200)}"
NAME = r"[A-Za-z0-9_.-]+"
START = rf"{MAC}(,id:([0-9a-f]{{2}}(:[0-9a-f]{{2}})+|[A-Za-z0-9_.+=/@-]))?"
FQDN = rf"({NAME}\.|host-[-0-9a-f]+\.openstacklocal)"
HOSTS = re.compile(
    rf"{START},{FQDN},10\.0\.0\.5(,set:{TAG})?\n{START},tag:dhcpv6,{FQDN},\[fd00::5\](,set:{TAG})?\n"
)
NAMES = re.compile(rf"10\.0\.0\.5\t{FQDN} {NAME}\nfd00::5\t{FQDN} {NAME}\n")
# Outside quotes there is no space, quote or #, and a colon only in hex or a bracketed address.
ITEM = (
    r'"([^"\\\x00-\x1f]|\\["\\tnrbe])*"|[A-Za-z0-9_./-]+|\[[0-9a-f:]+\]|[0-9a-f]{2}(:[0-9a-f]{2})+'
)
OPTION = re.compile(rf"tag:{TAG}(,tag:!?{NAME})*,(option6:)?[0-9]+(,({ITEM})?)*")


def lines(guest, dhcp_settings=None, subnets=(V4, V6)):
    return render.port_lines(
        guest, {each.id: each for each in subnets}, dhcp_settings or DhcpSettings()
    )


@settings(max_examples=500)
@given(st.lists(hostile_option, max_size=3), st.tuples(hostile_text, hostile_text))
@example([("client-id", "x\nfa:16:3e:00:00:02,10.0.0.6", 4)], ("a", "a.\n"))
@example([("121", "10.0.0.0/8,10.0.0.1\n3,10.0.0.9", 4)], ("a b", "a."))
@example([("224", 'a","b', 4), ("tag:x\n,3", "10.0.0.1", 4)], ("ignore", "ignore"))
def test_no_tenant_text_adds_a_line_or_a_field(options, names):
    found = lines(port(*DUAL, options=options, names=names))
    assert HOSTS.fullmatch(found.hosts)
    assert NAMES.fullmatch(found.names)
    written = found.options.splitlines()
    assert len(written) == len(found.offer.extras.options) <= len(options)
    assert all(map(OPTION.fullmatch, written))


@given(hostile_text, st.sampled_from(["gateway_ip", "resolver", "destination", "nexthop"]))
@example("fd00::9%\n3", "resolver")
@example("fd00::9%\n3", "nexthop")
@example("fd00::%\n3/64", "destination")
def test_no_text_in_a_subnet_adds_a_line_or_a_field(text, place):
    fields = {"gateway_ip": "10.0.0.1", "resolver": "10.0.0.2", "nexthop": "10.0.0.3"}
    fields |= {"destination": "10.9.0.0/16", place: text}
    raw = {"id": V4.id, "cidr": "10.0.0.0/24", "enable_dhcp": True, **fields}
    raw |= {"dns_nameservers": [fields["resolver"]], "host_routes": [fields]}
    try:
        parsed = parse_subnet(raw)
    except ValueError:
        return
    options = policy.subnet_options(
        parsed, network(parsed), DhcpSettings(), hop=None, resolvers=(), route_bytes=248
    )
    for line in render.files({V4.id: options}, []).texts["opts"].splitlines()[:-2]:
        assert re.fullmatch(rf"tag:subnet-{V4.id},(3|6|121|249)(,[0-9./]+)*", line)


def test_a_port_with_a_bad_option_is_served_with_the_rest():
    found = lines(port(DUAL[0], options=[("router", "nonsense", 4), ("tag:ipxe,67", "a b", 4)]))
    assert found.hosts == f"{MAC},host-10-0-0-5.openstacklocal,10.0.0.5,set:{TAG}\n"
    assert found.options == f'tag:{TAG},tag:ipxe,67,"a b"\n'


@pytest.mark.parametrize("text", ["\\" * 255, "1.1.1.1," * 31 + "1.1.1.1", "a," * 127, "€" * 255])
@pytest.mark.parametrize(("name", "version"), [("224", 4), ("60", 6), ("59", 6)])
def test_no_line_is_longer_than_dnsmasq_reads(text, name, version):
    found = lines(port(*DUAL, options=[(f"tag:{'t' * 50},{name}", text, version)]))
    assert len(found.options.encode()) < 1024
    assert HOSTS.fullmatch(found.hosts)


def test_a_stateless_port_gets_its_tag_before_its_ipv4_line():
    stateless = replace(V6, address_mode=STATELESS)
    found = lines(port(*DUAL, options=[("23", "::1", 6)]), subnets=(V4, stateless))
    assert found.hosts.splitlines() == [
        f"{MAC},tag:dhcpv6,set:{TAG}",
        f"{MAC},host-10-0-0-5.openstacklocal,10.0.0.5,set:{TAG}",
    ]


def test_an_address_list_holds_a_subnets_addresses_in_whatever_order_they_come():
    guest = port((V6, "fd00::5"), (V4, "10.0.0.5"), (V6, "fd00::6"))
    hosts = lines(guest, DhcpSettings(domain="", address_lists=True)).hosts.splitlines()
    assert f"{MAC},tag:dhcpv6,host-fd00--5,[fd00::5],[fd00::6]" in hosts
    assert len(hosts) == 2


def test_the_generation_follows_every_file():
    one = lines(port(*DUAL))
    changed = [replace(one, **{part: "#\n"}) for part in ("hosts", "names", "options")]
    assert len({render.files({}, [each]).generation for each in (one, one, *changed)}) == 4


def test_a_range_waits_for_our_address_in_its_subnet():
    second = subnet(3, "10.1.0.0/25")
    segment = network_plan.Segment(0, "", (V4, V6, second), port(*DUAL))
    words = render.arguments(
        network(V4, V6, second), segment, Path("/d"), DhcpSettings(), DnsmasqOptions()
    )
    assert [word for word in words if "range" in word] == [
        f"--dhcp-range=set:subnet-{V4.id},10.0.0.0,static,255.255.255.0,86400s",
        f"--dhcp-range=set:subnet-{V6.id},fd00::,static,64,86400s",
    ]


@pytest.mark.parametrize("size", [extra_opts.MAX_CLIENT_ID, extra_opts.MAX_CLIENT_ID + 1, 255])
def test_the_longest_host_line_is_not_left_out(size):
    """If the line were dropped, its port would be reported ready without being served."""
    wide = subnet(2, "fd00:1111:2222:3333::/64", address_mode=STATEFUL)
    placed = [(wide, f"fd00:1111:2222:3333:4444:5555:6666:777{n}") for n in range(8)]
    fqdn = ".".join(["a" * 63] * 3 + ["a" * 60, ""])
    options = [("client-id", "x" * size, 6), ("ntp-server", "[fd00::9]", 6)]
    guest = port(*placed, options=options, names=("a" * 63, fqdn))
    found = lines(guest, DhcpSettings(address_lists=True), [wide])
    assert fqdn in found.hosts
    assert (
        (",id:" in found.hosts)
        == (size <= extra_opts.MAX_CLIENT_ID)
        != bool(found.offer.extras.skipped)
    )
