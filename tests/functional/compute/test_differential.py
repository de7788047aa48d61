"""Real dnsmasq and host mode's frame handler give the same DHCP replies for the same ports."""

import contextlib
import ipaddress
import itertools
import queue
from concurrent.futures import ThreadPoolExecutor

import dns.name
import pytest

from metadata_proxy.agents.network.dnsmasq.render import RELOAD_CHECK_OPTION
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import DHCP_OWNER
from metadata_proxy.protocols.dhcp import policy, server_addresses
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from metadata_proxy.sources.neutron.parsing import parse_port, parse_subnet
from tests.lab import install
from tests.support import bare_dnsmasq, dhcp_cases, dhcp_probe, host_packets, wait
from tests.support.deployment import new_id
from tests.support.dhcp_cases import CASES
from tests.support.dhcp_clients import Namespace
from tests.support.host_packets import SERVER_V4, SERVER_V6, association, ip

# The DHCP settings, and whether host mode serves metadata itself.
PROFILES = {
    "default": (DhcpSettings(), False),
    "tuned": (DhcpSettings("lab.test.", 600, 200, 400, True, True, isolated_metadata=True), True),
    "forced": (DhcpSettings(domain="", lease=policy.FOREVER, force_metadata=True), True),
}
# Host mode serves only instances, whose ports have a tap. A disabled port gets no rules, whereas
# dnsmasq lists it and leaves the refusal to the switch.
GUESTS = [
    (case, name)
    for case in CASES
    for name, port in CASES[case].ports.items()
    if not port.fields.keys() & {"device_owner", "admin_state_up"}
]
UNSERVED = {("subnets", "dhcp off"), ("ipv6 only", "wide prefix")}
SUCCESS, NO_ADDRESSES = b"\0\0", b"\0\2"
# The prefix of the routes to metadata and to the link-local server address.
OUR_ROUTES = b"\x20\xa9\xfe"


def build(case, domain):
    """The network, and its ports by name, as Neutron would describe them."""
    usual = {"enable_dhcp": True, "dns_nameservers": []}
    subnets = [
        parse_subnet(
            usual | {"id": new_id(), "gateway_ip": str(ipaddress.ip_network(s["cidr"])[1])} | s
        )
        for s in case.subnets
    ]
    network = Network(new_id(), tuple(subnets), case.fields.get("mtu", 1450))
    given = dict(case.ports)
    if case.router:
        owner = {"device_owner": "network:router_interface"}
        given["router"] = dhcp_cases.port(subnets[0].gateway, fields=owner)
    ports = {}
    for number, (name, port) in enumerate(given.items(), start=1):
        addresses = [*port.addresses]
        addresses += [str(s.cidr[0x1000 + number]) for s in subnets if policy.is_automatic(s)]
        label = port.fields.get("dns_name")
        names = {"hostname": label, "fqdn": f"{label}.{domain.removesuffix('.') or 'a.test'}."}
        raw = {
            "id": new_id(),
            "network_id": network.id,
            "mac_address": f"fa:16:3e:00:00:{number:02x}",
            "device_owner": "compute:nova",
            "extra_dhcp_opts": port.extra_dhcp_opts,
            "dns_assignment": [names | {"ip_address": each} for each in addresses if label],
            "fixed_ips": [
                {"subnet_id": subnet.id, "ip_address": each}
                for each, subnet in itertools.product(addresses, subnets)
                if ipaddress.ip_address(each) in subnet.cidr
            ],
        }
        ports[name] = parse_port(raw | port.fields_on(network.id))
    return network, ports


class HandlerWire(queue.SimpleQueue):
    """Stands in for a `Wire` and its socket. The frame handler replies at once or not at all."""

    def __init__(self, handler):
        self._handler = handler

    def probe(self, mac, seconds):
        return contextlib.nullcontext(dhcp_probe.Probe(self, mac, seconds=1, resend=1))

    def send(self, frame):
        if reply := self._handler.respond(frame)[1]:
            self.put(reply)

    def settimeout(self, seconds):
        self._seconds = seconds

    def recv(self, _):
        try:
            return self.get(timeout=self._seconds)
        except queue.Empty:
            raise TimeoutError from None


def for_bootp(reply):
    """Keep the fields that both servers fit into a BOOTP reply, which holds few options.

    dnsmasq may leave out the router option, whereas host mode puts it first.
    """
    kept = ("address", "next server", "file", "sname", 1, 51, 53, 54)
    return reply and {key: value for key, value in reply.items() if key in kept}


def exchanges(wire, mac, case, guest, is_served):
    found = dhcp_cases.replies(wire, mac, case, guest, is_served)
    with wire.probe(mac, seconds=30) as probe:
        if ack := found.get("ack"):
            sent = guest.sends | (dhcp_probe.IPXE_V4 if guest.ipxe else {})
            mine = sent | {50: ip(ack["address"])}
            found["few options"] = probe.ask4(
                dhcp_probe.DISCOVER, sent | {55: b"\1\3\6", 57: b"\2\x40"}
            )
            found["short lease"] = probe.ask4(dhcp_probe.DISCOVER, sent | {51: (300).to_bytes(4)})
            found["reboot"] = probe.ask4(dhcp_probe.REQUEST, mine | {81: b"\4\0\0\4mine\0"})
            found["text name"] = probe.ask4(dhcp_probe.REQUEST, mine | {81: b"\1\0\0mine"})
            found["bootp"] = for_bootp(probe.ask4(None, sent))
            found["nak"] = probe.ask4(dhcp_probe.REQUEST, sent | {50: ip("192.0.2.1")})
        if reply := found.get("reply"):
            sent = dhcp_probe.IPXE_V6 if guest.ipxe else {}
            held = sent | dict([association(*reply["addresses"])])
            found["named"] = probe.ask6(dhcp_probe.REQUEST_V6, held | {2: reply[2], 39: b"\0\1a\0"})
            found["confirm"] = probe.ask6(4, held)
            found["moved"] = probe.ask6(4, dict([association("2001:db8::1")]))
            found["release"] = probe.ask6(8, held | {2: reply[2]})
    assert all(found.values()), found
    return found


def survey(networks, wire_for):
    def ask(guest):
        case, name = guest
        port = networks[case][1][name]
        wire, wishes = wire_for(case, port), CASES[case].ports[name]
        return exchanges(wire, port.mac, CASES[case], wishes, guest not in UNSERVED)

    with ThreadPoolExecutor(len(GUESTS)) as pool:
        return dict(zip(GUESTS, pool.map(ask, GUESTS), strict=True))


def by_dnsmasq(networks, settings):
    with Namespace() as servers, Namespace() as guests, contextlib.ExitStack() as stack:
        servers.run("sysctl", "net.ipv6.conf.default.accept_dad=0")
        devices = {case: f"net{number}" for number, case in enumerate(networks)}
        pair = "link add {0} up type veth peer name {0} netns " + guests.name
        servers.ip(*map(pair.format, devices.values()))
        guests.ip(*(f"link set {device} up" for device in devices.values()))
        wait.until(lambda: servers.run("ip", "address").count("fe80::") == len(devices))
        for case, (network, ports) in networks.items():
            # dnsmasq would offer a second agent's port as a resolver. Host mode needs none.
            others = [port for port in ports.values() if port.owner != DHCP_OWNER]
            stack.enter_context(
                bare_dnsmasq.serving(servers, devices[case], network, others, settings)
            )
        return survey(networks, lambda case, _: dhcp_probe.Wire(guests.name, devices[case]))


def by_host_mode(networks, settings, local_metadata, has_dhcp_port):
    def wire_for(case, port):
        network, ports = networks[case]
        gateways = [each for each in ports.values() if each.owner == "network:router_interface"]
        gateways += [bare_dnsmasq.own_port(network)] * has_dhcp_port
        return HandlerWire(
            host_packets.handler_for(port, network, settings, gateways, local_metadata)
        )

    return survey(networks, wire_for)


def domains(data):
    at = 0
    while at < len(data):
        name, size = dns.name.from_wire(data, at)
        yield name
        at += size


def comparable(reply, own_addresses, gateways):
    """Return the reply without the server's id and address, routes to it, and status texts."""
    found = dict(reply)
    if "type" in found:
        del found[2]
        found[13] = found.get(13, SUCCESS)[:2]  # RFC 8415, section 21.13.
    else:
        found.pop(56, None)
        found[119] = list(domains(found.get(119, b"")))
        if found["next server"] in own_addresses:
            found["next server"] = "the server"
        for code in found.keys() & {121, 249}:
            routes = dhcp_probe.routes(found[code])
            found[code] = [each for each in routes if not each.startswith(OUR_ROUTES)]
            # A lone default route is there only because option 121 overrides the router option.
            if found[code] in ([], *([b"\0" + ip(each)] for each in gateways)):
                del found[code]
    for code, own in itertools.product(found.keys() & {6, 23, 54}, own_addresses):
        found[code] = found[code].replace(ip(own), b"the server")
    return found


def with_known_differences(exchange, reply, information):
    """Return what host mode should send instead of dnsmasq's DHCPv6 reply. DHCPv4 is identical."""
    expected = dict(reply)
    # RFC 8415, section 18.3.9: the refusal is inside the association, and settings may follow.
    if exchange == "advertise" and reply[13] == NO_ADDRESSES:
        expected |= {13: SUCCESS, 7: b"\0", "status": 2, "addresses": {}, "timers": (0, 0)}
        expected |= {k: v for k, v in information.items() if k not in ("type", 32)}
    # Only dnsmasq mode has a reload check.
    expected.pop(RELOAD_CHECK_OPTION[6], None)
    # RFC 4704, section 6: a name goes only to a client that has sent one.
    if exchange != "named":
        expected.pop(39, None)
    # RFC 3646, section 3: the option lists one or more resolvers.
    if expected.get(23) == b"":
        del expected[23]
    return expected


def differences(network, port, theirs, ours):
    """Yield each difference between the two servers' replies to one guest."""
    own = [bare_dnsmasq.own_address(subnet) for subnet in network.subnets]
    gateways = [subnet.gateway for subnet in network.subnets if subnet.gateway]
    theirs = {key: comparable(reply, own, gateways) for key, reply in theirs.items()}
    # Beside a DHCP port's IPv6 address, the link-local one is offered as a second resolver.
    for reply, address in itertools.product(ours.values(), own):
        if reply.get(23) == ip(address, SERVER_V6):
            reply[23] = ip(address)
    own += [server_addresses.link_local_address(port, network, SERVER_V4), SERVER_V6]
    ours = {key: comparable(reply, own, gateways) for key, reply in ours.items()}
    # Host mode leaves a port's DHCPv6 to others unless it is in a subnet that has DHCPv6.
    served = {s.id for s in network.subnets if s.version == 6 and policy.has_range(s)}
    if not any(each.subnet_id in served for each in port.fixed_ips):
        theirs = {key: reply for key, reply in theirs.items() if "type" not in reply}
    for exchange in {*theirs, *ours}:
        expected, got = theirs.get(exchange, {}), ours.get(exchange, {})
        if "type" in expected:
            expected = with_known_differences(exchange, expected, theirs["information"])
        for key in {*expected, *got}:
            if expected.get(key) != got.get(key):
                yield f"{exchange} {key}: dnsmasq {expected.get(key)}, host mode {got.get(key)}"


@pytest.mark.parametrize("profile", PROFILES)
def test_both_modes_give_the_same_replies(profile):
    install.apt(*bare_dnsmasq.PACKAGES)
    settings, local_metadata = PROFILES[profile]
    networks = {name: build(case, settings.domain) for name, case in CASES.items()}
    theirs = by_dnsmasq(networks, settings)
    for has_dhcp_port in False, True:
        ours = by_host_mode(networks, settings, local_metadata, has_dhcp_port)
        assert {guest for guest in GUESTS if not ours[guest].keys() & {"ack", "reply"}} == UNSERVED
        found = [
            f"{case}, {name}: {line}"
            for case, name in GUESTS
            for network, ports in [networks[case]]
            for line in differences(network, ports[name], theirs[case, name], ours[case, name])
        ]
        assert not found, "\n".join(sorted(found))
    for guest in GUESTS:
        assert ours[guest].get("ack", {}).get(54) == theirs[guest].get("ack", {}).get(54)
