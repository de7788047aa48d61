"""A guest and its haproxy, in two network namespaces joined by one cable and nothing else.

haproxy is set up as Neutron's DHCP agent ("network") or L3 agent ("router") sets it up. The
metadata addresses exist only in these namespaces, which have no link or route to anywhere else.
"""

import contextlib
import ipaddress
import json
import subprocess
import tempfile
import uuid
from pathlib import Path

from tests.support import wait
from tests.support.haproxy import stock_config

METADATA_V4 = "169.254.169.254"
METADATA_V6 = "fe80::a9fe:a9fe"
ROUTER_PORT = 9697
GUEST_DEVICE = "eth0"
PROXY_DEVICE = "proxy0"


class Namespace:
    def __init__(self, role="", name=None):
        self.name = name or f"lab-{role}-{uuid.uuid4().hex[:8]}"
        self.prefix = ["ip", "netns", "exec", self.name]

    def __enter__(self):
        subprocess.run(["ip", "netns", "add", self.name], check=True)
        return self

    def __exit__(self, *_):
        subprocess.run(["ip", "netns", "delete", self.name], check=True)

    def run(self, command):
        return subprocess.check_output([*self.prefix, *command.split()], text=True, timeout=30)

    def assert_sealed(self, device):
        links = json.loads(self.run("ip -json link show up"))
        assert {link["ifname"] for link in links} == {"lo", device}
        for family in ("-4", "-6"):
            assert self.run(f"ip {family} route show default") == ""


def haproxy_config(guest, by, socket_path):
    if by == "network":
        binds = [f"{METADATA_V4}:80", f"{METADATA_V6}:80 interface {PROXY_DEVICE}"]
    else:
        binds = [f":::{ROUTER_PORT}"]
    return stock_config(binds, by, guest.via(by)[by], socket_path)


def _cable(guest, inside, proxy):
    subnet = ipaddress.ip_network(guest.cidr)
    gateway = subnet[1]
    for namespace in (inside, proxy):
        # Addresses are usable at once, and the link-local one is derived from the MAC.
        for setting in ("accept_dad=0", "addr_gen_mode=0"):
            namespace.run(f"sysctl -qw net.ipv6.conf.default.{setting}")
        namespace.run("ip link set lo up")
    inside.run(
        f"ip link add {GUEST_DEVICE} address {guest.mac} type veth "
        f"peer name {PROXY_DEVICE} netns {proxy.name}"
    )
    for namespace, device, address in (
        (inside, GUEST_DEVICE, guest.ip),
        (proxy, PROXY_DEVICE, gateway),
    ):
        namespace.run(f"ip address add {address}/{subnet.prefixlen} dev {device}")
        namespace.run(f"ip link set {device} up")
        namespace.assert_sealed(device)
    inside.run(f"ip route add {METADATA_V4} via {gateway}")
    wait.until(
        lambda: inside.run("ip -6 address show scope link -tentative"),
        what="the guest's link-local address",
    )


def _claim_metadata_addresses(proxy, by):
    proxy.run(f"ip address add {METADATA_V6}/64 dev {PROXY_DEVICE} nodad")
    if by == "network":
        proxy.run(f"ip address add {METADATA_V4}/32 dev {PROXY_DEVICE}")
        return
    for command, address in (("iptables", METADATA_V4), ("ip6tables", METADATA_V6)):
        proxy.run(
            f"{command} -t nat -A PREROUTING -i {PROXY_DEVICE} -d {address} -p tcp --dport 80 "
            f"-j REDIRECT --to-ports {ROUTER_PORT}"
        )


@contextlib.contextmanager
def plugged_in(guest, by, socket_path):
    """Yield the guest's namespace, from which the metadata addresses lead to `socket_path`."""
    with (
        Namespace("guest") as inside,
        Namespace("proxy") as proxy,
        tempfile.TemporaryDirectory() as scratch,
    ):
        _cable(guest, inside, proxy)
        _claim_metadata_addresses(proxy, by)
        config = Path(scratch, "haproxy.cfg")
        config.write_text(haproxy_config(guest, by, socket_path))
        with subprocess.Popen([*proxy.prefix, "haproxy", "-db", "-f", config]) as haproxy:
            try:
                listeners = 2 if by == "network" else 1
                wait.until(
                    lambda: len(proxy.run("ss -Hltn").splitlines()) == listeners,
                    what="haproxy to listen",
                )
                yield inside
            finally:
                haproxy.kill()
