"""A real dnsmasq with the arguments and files that dnsmasq mode would give it, but no agent."""

import contextlib
import subprocess
import tempfile
import uuid
from pathlib import Path

from metadata_proxy.agents.network.dnsmasq import render
from metadata_proxy.agents.network.network_plan import Segment
from metadata_proxy.agents.network.settings import DnsmasqOptions
from metadata_proxy.model.port import DHCP_OWNER, FixedIp, Port
from metadata_proxy.protocols.dhcp import policy
from tests.support import wait

PACKAGES = ("dnsmasq-base",)


def own_address(subnet):
    return str(subnet.cidr[2])


def own_port(network):
    held = tuple(FixedIp(s.id, own_address(s)) for s in network.subnets if s.dhcp)
    return Port(str(uuid.uuid4()), network.id, "fa:16:3e:ff:ff:02", held, DHCP_OWNER)


@contextlib.contextmanager
def serving(namespace, device, network, ports, rules, forwarders=(), more_arguments=()):
    """Gives the device its addresses, and yields the process once it has read its files."""
    subnets = tuple(subnet for subnet in network.subnets if subnet.dhcp)
    own = own_port(network)
    segment, by_id = Segment(0, "", subnets, own), {each.id: each for each in network.subnets}
    options = render.subnet_options(
        network, segment, policy.find_service_ports(network, [*ports, own]), rules
    )
    files = render.files(options, [render.port_lines(port, by_id, rules) for port in ports])
    namespace.ip(
        *(f"address add {own_address(s)}/{s.cidr.prefixlen} dev {device}" for s in subnets)
    )
    with tempfile.TemporaryDirectory(prefix="mp-") as name:
        folder, log = Path(name), Path(name, "log")
        for file, text in (files.texts | {"log": ""}).items():
            (folder / file).write_text(text)
        argv = [*namespace.prefix, "dnsmasq", "--keep-in-foreground", "--user=root", "--quiet-dhcp"]
        argv += render.arguments(
            network, segment, folder, rules, DnsmasqOptions(forwarders=forwarders)
        )
        argv += [*render.confinement(device), f"--log-facility={log}", *more_arguments]
        process = subprocess.Popen(argv)
        try:
            wait.until(lambda: f"read {folder}/opts" in log.read_text(), what="dnsmasq to start")
            yield process
        finally:
            process.kill()
            process.wait()
