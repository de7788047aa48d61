"""Two agents with the same networks, one of them with real dnsmasq, give the same DHCP replies."""

import contextlib
import ipaddress
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.functional.compute.test_differential import (
    SUCCESS,
    domains,
    exchanges,
    with_known_differences,
)
from tests.support import dhcp_cases
from tests.support.dhcp_cases import PROFILES, Case, port, subnet
from tests.support.dhcp_clients import DEVICE
from tests.support.dhcp_probe import DISCOVER, INFORMATION_REQUEST, REQUEST, SOLICIT, Wire
from tests.support.dhcp_served import INFINIBAND_ID
from tests.support.host_packets import association, ip
from tests.support.network_node import Node, bridge, option

# The options that Ironic sets for each way to boot, and those that a firmware sends.
TFTP = {"66": "10.7.0.9", "150": "10.7.0.9", "server-ip-address": "10.7.0.9"}
PXE = TFTP | {"67": "pxelinux.0", "210": "/tftpboot/"}
IPXE = TFTP | {"tag:!ipxe,67": "snponly.efi", "tag:ipxe,67": "http://10.7.0.9:8080/boot.ipxe"}
HTTP = {"67": "http://10.7.0.9:8080/bootx64.efi", "60": "HTTPClient"}
IPXE_V6 = dhcp_cases.IPXE_V6


def firmware(name, architecture):
    return {
        55: bytes(
            [*range(1, 7), 12, 13, 15, 17, 18, 22, 23, 28, 43, 60, 66, 67, 97, *range(128, 136)]
        ),
        60: f"{name}:Arch:{architecture:05}:UNDI:003016".encode(),
        93: architecture.to_bytes(2),
        94: b"\1\3\x10",
        97: bytes(range(17)),
    }


CASES = dhcp_cases.CASES | {
    "ironic": Case(
        [subnet("10.7.0.0/24"), subnet("fd00:7::/64", "dhcpv6-stateful")],
        {
            "bios": port("10.7.0.10", v4=PXE, sends=firmware("PXEClient", 0)),
            "bios without names": port("10.7.0.11", v4=PXE, sends={55: b"\1\3", 60: b"PXEClient"}),
            "uefi": port(
                "10.7.0.12", "fd00:7::12", v4=IPXE, v6=IPXE_V6, sends=firmware("PXEClient", 7)
            ),
            "ipxe": port("10.7.0.13", "fd00:7::13", v4=IPXE, v6=IPXE_V6, ipxe=True),
            "uefi http": port(
                "10.7.0.14",
                "fd00:7::14",
                v4=HTTP,
                v6={"59": "http://[fd00:7::9]:8080/bootx64.efi"},
                sends=firmware("HTTPClient", 16),
            ),
        },
        router=True,
    )
}
GUESTS = [(case, name) for case in CASES for name in CASES[case].ports]
UNSERVED = {
    *(("subnets", "dhcp off"), ("ipv6 only", "wide prefix")),
    *(("routed", "floating"), ("subnets", "other agent"), ("slaac", "ovn metadata")),
}
STRANGER = "02:00:00:00:00:99"


@pytest.fixture(
    scope="module",
    params=[
        "tuned",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("default", "forced")),
    ],
)
def nodes(request):
    """dnsmasq's node, then the built-in mode's."""
    with contextlib.ExitStack() as stack:
        both = [stack.enter_context(Node()) for _ in range(2)]
        for node, mode in zip(both, ("dnsmasq", "builtin"), strict=True):
            node.start(dhcp_mode=mode, **PROFILES[request.param])
        for node in both:
            node.wait_synced()
        yield both


def create(node, case):
    """Return the case's ports by name. Ids decide some orders, so both nodes get the same order."""
    given, ports = dict(case.ports), {}
    with node.neutron.quiet():
        network = node.network(**case.fields)
        subnets = [
            node.neutron.add_subnet(
                network, id=f"{n}{network[1:]}", **{"ipv6_address_mode": None} | each
            )
            for n, each in enumerate(case.subnets)
        ]
        if case.router:
            owner = {"device_owner": "network:router_interface"}
            given["router"] = port(subnets[0]["gateway_ip"], fields=owner)
        automatic = [s for s in subnets if s["ipv6_address_mode"] in ("slaac", "dhcpv6-stateless")]
        for number, (name, each) in enumerate(given.items(), start=0x80):
            addresses = [*each.addresses]
            addresses += [str(ipaddress.ip_network(s["cidr"])[number]) for s in automatic]
            label = each.fields.get("dns_name")
            names = {"hostname": label, "fqdn": f"{label}.lab.test."}
            ports[name] = node.neutron.create_port(
                network,
                *addresses,
                id=f"ffffff{number:x}{network[8:]}",
                mac_address=f"fa:16:3e:00:01:{number:x}",
                extra_dhcp_opts=each.extra_dhcp_opts,
                dns_assignment=[names | {"ip_address": a} for a in addresses if label],
                **each.fields_on(network),
            )
    node.neutron.cast("network_create_end", network={"id": network})
    return ports


def wire(node, some_port):
    return Wire(node.namespace.name, bridge(some_port["network_id"]))


def survey(node):
    ports = {name: create(node, case) for name, case in CASES.items()}
    node.wait_ready(*(next(iter(each.values())) for each in ports.values()))

    def ask(guest):
        case, name = guest
        found, wishes = ports[case][name], CASES[case].ports[name]
        mac, is_served = found["mac_address"], guest not in UNSERVED
        return exchanges(wire(node, found), mac, CASES[case], wishes, is_served)

    with ThreadPoolExecutor(len(GUESTS)) as pool:
        return dict(zip(GUESTS, pool.map(ask, GUESTS), strict=True))


def comparable(reply):
    """Leave out the server's DUID, the texts of errors, and the compression of names."""
    if "type" in reply:
        return reply | {2: None, 13: reply.get(13, SUCCESS)[:2]}
    return reply | {56: None, 119: [*domains(reply.get(119, b""))]}


def differences(guest, theirs, ours):
    theirs, ours = ({k: comparable(reply) for k, reply in each.items()} for each in (theirs, ours))
    case, name = guest
    has_own = any(":" in each for each in CASES[case].ports[name].addresses)
    # Intended: only a port that is in a subnet with DHCPv6 gets any DHCPv6 reply.
    if guest in UNSERVED or not (has_own or case == "stateless"):
        theirs = {key: reply for key, reply in theirs.items() if "type" not in reply}
    for exchange in {*theirs, *ours}:
        expected, got = theirs.get(exchange, {}), ours.get(exchange, {})
        if "type" in expected:  # That function names the differences that host mode has too.
            expected = with_known_differences(exchange, expected, theirs["information"])
        # Intended: a refusal names our address in the port's subnet. dnsmasq names any of its own.
        if (case, exchange) == ("subnets", "nak") and expected:
            expected[54] = theirs["ack"][54]
        for key in {*expected, *got}:
            if expected.get(key) != got.get(key):
                yield f"{guest} {exchange} {key}: dnsmasq {expected.get(key)}, ours {got.get(key)}"


def test_every_port_gets_the_same_replies(nodes):
    with ThreadPoolExecutor(2) as pool:
        theirs, ours = pool.map(survey, nodes)
    assert {guest for guest in GUESTS if not ours[guest].keys() & {"ack", "reply"}} == UNSERVED
    found = [line for guest in GUESTS for line in differences(guest, theirs[guest], ours[guest])]
    assert not found, "\n".join(sorted(found))

    def boot_file(name):
        ack = ours["ironic", name]["ack"]
        return (ack["file"] or ack[67]).rstrip(b"\0").decode()

    assert boot_file("bios") == boot_file("bios without names") == "pxelinux.0"
    assert (boot_file("uefi"), boot_file("ipxe")) == ("snponly.efi", IPXE["tag:ipxe,67"])
    assert ours["ironic", "uefi http"]["ack"][60] == b"HTTPClient"
    urls = [ours["ironic", name]["reply"][59].decode() for name in ("uefi", "ipxe")]
    assert urls == [*IPXE_V6.values()]


def unusual_exchanges(node):
    network = node.network("10.0.0.0/24")
    node.port(network, "10.0.0.6", **option("client-id", INFINIBAND_ID.hex(":")))
    node.port(network, "10.0.0.7", **option("client-id", "blade-7"))
    node.port(network, "10.0.0.8", **option("client-id", "blade-8"))
    plain = node.port(network, "10.0.0.5", mac_address="fa:16:3e:00:01:05")
    relay = node.guest({"network_id": network, "mac_address": "02:00:00:00:00:01"})
    relay.use("10.0.0.1/24", "192.0.2.1/24")
    relayed, outside = (
        {"giaddr": int.from_bytes(ip(a)), "flags": 0} for a in ("10.0.0.1", "192.0.2.1")
    )
    infiniband = {"hrd": 32, "hln": 0, "chaddr": b"", "flags": 0x8000}
    ours = {"chaddr": bytes.fromhex("fa163e000105")}
    circuit, selection = b"\1\4eth7", b"\5\4" + ip("10.0.0.0")
    cases = {
        "infiniband": ({61: INFINIBAND_ID}, infiniband),
        "relayed infiniband": ({61: INFINIBAND_ID}, relayed | infiniband),
        "client id alone": ({61: b"blade-7"}, {}),
        "client id after a zero": ({61: b"\0blade-8"}, {}),
        "relayed": ({}, relayed | ours),
        "option 82": ({82: circuit}, relayed | ours),
        "option 82 from a switch": ({82: circuit}, ours),
        "link selection": ({82: circuit + selection}, outside | ours),
        "subnet selection": ({118: ip("10.0.0.0")}, outside | ours),
        "server override": ({82: selection + b"\x0b\4" + ip("10.0.0.254")}, outside | ours),
    }
    found = {}
    with Wire(relay.name, DEVICE).probe(STRANGER, seconds=10) as probe:
        for name, (options, header) in cases.items():
            found[name, "offer"] = offer = probe.ask4(DISCOVER, options, **header)
            assert offer, name
            chosen = {50: ip(offer["address"]), 54: offer[54]}
            found[name, "ack"] = probe.ask4(REQUEST, options | chosen, **header)
        wrong = {50: ip("10.0.0.99"), 82: circuit}
        found["relayed", "nak"] = probe.ask4(REQUEST, wrong, **relayed | ours)
    with wire(node, plain).probe(plain["mac_address"]) as probe:
        copied = probe.ask4(DISCOVER, {61: b"blade-7"})["address"]
    return {key: comparable(reply) for key, reply in found.items()}, copied


def test_relays_infiniband_and_client_ids_get_the_same_replies(nodes):
    (theirs, their_choice), (ours, our_choice) = map(unusual_exchanges, nodes)
    # Intended: option 118 goes only to a relay that has sent it.
    for (name, _), reply in theirs.items():
        if name in ("link selection", "server override"):
            del reply[118]
    assert ours == theirs
    assert ours["relayed infiniband", "ack"]["address"] == "10.0.0.6"
    # Intended: with one port's MAC and another's client id, the MAC decides.
    assert (their_choice, our_choice) == ("10.0.0.7", "10.0.0.5")


def stranger_and_new_duid(node):
    guest = node.port(node.network("fd00::/64"), "fd00::5")
    with wire(node, guest).probe(guest["mac_address"], seconds=20) as probe:
        assert probe.ask6(INFORMATION_REQUEST)
        assert [*probe.lease6()[1]["addresses"]] == ["fd00::5"]
        later = probe.ask6(SOLICIT, {1: b"\0\4" + bytes(16)} | dict([association()]))
    with wire(node, guest).probe(STRANGER, seconds=3) as probe:
        return bool(probe.ask6(INFORMATION_REQUEST)), [*later.get("addresses", ())]


def test_the_intended_differences_in_dhcpv6(nodes):
    """A stranger gets no settings, and a firmware's lease does not lock out the next stage."""
    assert [*map(stranger_and_new_duid, nodes)] == [(True, []), (False, ["fd00::5"])]
