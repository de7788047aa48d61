"""How long `explain` and `guests` take at 1,000 guests, from the command's start to its exit."""

import contextlib
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from tests.benchmarks import host, report
from tests.lab import install
from tests.lab.layout import LabError
from tests.support import compute_host, ctl, guest
from tests.support.dhcp_clients import Namespace
from tests.support.host_deployment import HostDeployment
from tests.support.network_node import Node, address

COLUMNS = ("Mode", "Command", "Median (s)", "Range", "Target", "Verdict")
GUESTS, TARGET = 1000, 2


def populate(site, network_id):
    with site.neutron.quiet():
        instances = (site.nova.add_instance("vm") for _ in range(GUESTS))
        return [
            site.neutron.create_port(
                network_id, str(host.CIDR[10 + n]), device_id=each.id, project_id=each.project_id
            )
            for n, each in enumerate(instances)
        ]


@contextlib.contextmanager
def host_mode():
    """Every guest has a tap, and has taken a lease."""
    with HostDeployment() as site, Namespace() as guests, tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "exchanges"), Path(__file__).with_name("exchanges.c")
        subprocess.run(["gcc", "-O2", "-o", program, source], check=True)
        ports = populate(site, site.network(str(host.CIDR)))
        host.join(site.host, guests, taps := list(map(compute_host.tap_name, ports)))
        site.start(report_interval=30)
        try:
            host.Load(program, guests, list(zip(ports, taps, strict=True))).serve_all()
            site.wait_synced()
            yield site, ports[-1]
        finally:
            site.agent.stop(60)


@contextlib.contextmanager
def dnsmasq_mode():
    """All guests are on one network, and each has asked for metadata."""
    with Node() as node:
        ports = populate(node, network_id := node.network(str(host.CIDR)))
        node.start("metadata,dhcp", enable_isolated_metadata=True)
        node.wait_ready(*ports, timeout=120)
        for port in ports:
            guest.fetch(node.socket, address(port), network=network_id)
        yield node, ports[-1]


def timed(site, *argv):
    began = time.monotonic()
    done = ctl.run(*argv, "--config-file", site.config, "--services=metadata,dhcp")
    took = time.monotonic() - began
    if done.returncode or (argv[0] == "explain" and "Nova answers 200" not in done.stdout):
        raise LabError(f"{argv[0]} ended early: {done.stdout[-500:]}{done.stderr}")
    return took


def measure(rounds):
    install.apt("gcc", "libc6-dev", "dnsmasq-base", "haproxy", *compute_host.PACKAGES)
    rows = []
    for mode, serving in ("host", host_mode), ("dnsmasq", dnsmasq_mode):
        report.progress(f"tickets: {GUESTS:,} guests in {mode} mode")
        with serving() as (site, port):
            commands = {
                "explain INSTANCE": ("explain", port["device_id"]),
                "explain TAP": ("explain", compute_host.tap_name(port)),
                "guests": ("guests",),
            }
            for name, argv in commands.items():
                seconds = [timed(site, *argv) for _ in range(rounds)]
                median, spread = (
                    statistics.median(seconds),
                    f"{min(seconds):.2f} to {max(seconds):.2f}",
                )
                verdict = report.verdict(median <= TARGET)
                rows.append((mode, name, f"{median:.2f}", spread, f"at most {TARGET}", verdict))
    return rows
