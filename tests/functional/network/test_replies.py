"""Names and routes that a real dnsmasq could reject, or leave out of its reply."""

import contextlib
import socket
from dataclasses import replace

import pytest

from metadata_proxy.model.network import Route
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from tests.support import bare_dnsmasq
from tests.support.dhcp_clients import DEVICE, Guest, Namespace, offered
from tests.support.dhcp_samples import MAC, V4, network, port

ROUTES = tuple(Route(f"10.9.{n}.0/24", "10.0.0.9") for n in range(40))
ESSENTIAL = bytes([32, 169, 254, 169, 254, 10, 0, 0, 2, 0, 10, 0, 0, 1])
LONG_DOMAIN = ".".join(["d" * 60] * 3)


@contextlib.contextmanager
def serving(subnet, ports, **options):
    with Namespace() as host, Guest(MAC, host) as guest:
        dhcp_settings = DhcpSettings(force_metadata=True, **options)
        with bare_dnsmasq.serving(host, guest.outer, network(subnet), ports, dhcp_settings):
            yield guest


def numbered(ports):
    return [replace(each, mac=f"fa:16:3e:00:01:{n:02x}") for n, each in enumerate(ports)]


def acknowledged(guest, each, *options):
    address = each.fixed_ips[0].address
    asked = [(50, socket.inet_aton(address)), (54, socket.inet_aton("10.0.0.2")), *options]
    reply = guest.ask(DEVICE, each.mac, 3, asked)
    assert offered(reply) == address, each.fixed_ips
    return reply


def test_real_clients_get_the_default_and_metadata_routes():
    with serving(replace(V4, routes=ROUTES[:28]), [port((V4, "10.0.0.5"))]) as guest:
        routes = guest.lease("udhcpc", 4, "-O", "staticroutes", "-F", "vm")["staticroutes"]
        assert routes.endswith("169.254.169.254/32 10.0.0.2 0.0.0.0/0 10.0.0.1")
        assert routes.count("/24") == 21
        routes = guest.lease("dhclient")["rfc3442_classless_static_routes"]
        assert bytes(map(int, routes.split())).endswith(ESSENTIAL)


@pytest.mark.parametrize("domain", ["", "openstacklocal", LONG_DOMAIN])
@pytest.mark.parametrize("resolvers", [0, 20])
def test_the_routes_fit_beside_whatever_else_is_sent(domain, resolvers):
    subnet = replace(V4, routes=ROUTES, resolvers=tuple(f"10.8.0.{n}" for n in range(resolvers)))
    details = [
        {},
        {"names": ("n" * 63, f"{'n' * 63}.{domain}.".replace("..", "."))},
        {"options": [("224", "x" * 100, 4), ("tag:ipxe,67", "y" * 100, 4)]},
        {"options": [("224", "x" * 200, 4)]},
    ]
    ports = numbered(
        port((V4, f"10.0.0.{100 + n}"), number=n, **each) for n, each in enumerate(details)
    )
    wanted = (55, bytes([1, 3, 6, 12, 15, 26, 28, 121, 224, 249]))
    with serving(subnet, ports, domain=domain) as guest:
        for each in ports:
            for options in [wanted], [wanted, (81, b"\1\0\0vm")]:
                # They may be in the header's spare fields, where dpkt does not look.
                reply = acknowledged(guest, each, *options)
                fields = reply.sname + reply.file + dict(reply.opts).get(121, b"")
                assert ESSENTIAL in fields, (each, options)


def test_long_name_on_one_port_does_not_shorten_other_ports_routes():
    long_name = {"names": ("n" * 63, f"{'n' * 63}.openstacklocal.")}
    ports = numbered([port((V4, "10.0.0.5")), port((V4, "10.0.0.6"), number=7, **long_name)])
    with serving(replace(V4, routes=ROUTES[:20]), ports) as guest:
        plain, named = (dict(acknowledged(guest, each, (55, b"\x79")).opts)[121] for each in ports)
    assert len(plain) == 20 * 8 + len(ESSENTIAL) > len(named)
    assert plain.endswith(named)


def test_port_gets_its_lease_whatever_its_dns_name():
    labels = ["_a", "-a", "a_", "a-", "A-", "_A", "Ab--c", "ab--c", "Xn--a", "xn--", "-", "_"]
    labels += ["xn--bcher-kva", "1", "12h", "infinite", "ignore", "A" * 63]
    forms = "{}.", "{}.openstacklocal.", "a.{}.org.", "A.{}.org."
    names = [form.format(label) for label in labels for form in forms]
    ports = numbered(
        port((V4, f"10.0.0.{10 + n}"), number=n, names=(name.partition(".")[0], name))
        for n, name in enumerate(names)
    )
    with serving(V4, ports) as guest:
        told = {
            name: dict(acknowledged(guest, each, (55, b"\x0c")).opts).get(12)
            for name, each in zip(names, ports, strict=True)
        }
        assert told["_a.openstacklocal."] == b"host-10-0-0-11"
        assert told["a_.openstacklocal."] == b"a_"
        assert told["xn--bcher-kva.openstacklocal."] == b"xn--bcher-kva"
        guest.use("10.0.0.5/24")
        assert guest.resolve("10.0.0.2", "-a.openstacklocal") == ["10.0.0.15"]
