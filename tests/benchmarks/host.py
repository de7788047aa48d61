"""Host mode's exchanges a second, restart and memory, with Kea and dnsmasq in the same run.

Ours answers through a tap and its rules for each guest. The others get all guests on one device,
which spares them a bridge. Kea has its default threads, and keeps leases in memory only.
"""

import collections
import contextlib
import ipaddress
import json
import os
import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from metadata_proxy.model.network import Network, Subnet
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from metadata_proxy.sources.neutron.parsing import parse_port
from tests.benchmarks import report
from tests.lab import install, processes
from tests.lab.layout import LabError
from tests.support import bare_dnsmasq, compute_host, wait
from tests.support.deployment import new_id
from tests.support.dhcp_clients import Namespace
from tests.support.host_deployment import HostDeployment

PACKAGES = ("gcc", "libc6-dev", "kea-dhcp4-server", *bare_dnsmasq.PACKAGES, *compute_host.PACKAGES)
COLUMNS = ("Measure", "dnsmasq", "Kea", "Ours", "Our range", "Target", "Verdict")
KINDS = ("dnsmasq", "kea", "ours")
CIDR = ipaddress.ip_network("10.64.0.0/16")
FEW = 200

RATE = "Exchanges a second, repeated requests, {:,} ports"
FRESH = "Exchanges a second, new requests, {:,} ports"
START = "First start until all are served, {:,} guests (s)"
RESTART = "SIGTERM until all are served again, {:,} guests (s)"
MEMORY = "Memory of all processes, {:,} guests (PSS MiB)"


class Load:
    """The guests, in a namespace of their own. `ports` pairs each port with its device there."""

    def __init__(self, program, namespace, ports):
        self._argv, self.count = [*namespace.prefix, program], len(ports)
        with namespace.inside():
            indexes = {name: index for index, name in socket.if_nameindex()}
        self._lines = "".join(
            f"{indexes[device]} {port['mac_address']} {port['fixed_ips'][0]['ip_address']}\n"
            for port, device in ports
        )

    def _run(self, mode, seconds):
        argv = [*self._argv, mode, str(seconds)]
        done, wrong, took = subprocess.check_output(argv, input=self._lines, text=True).split()
        if int(wrong):
            raise LabError(f"{wrong} replies held the wrong address")
        return int(done), float(took)

    def serve_all(self, seconds=300):
        if (served := self._run("once", seconds)[0]) < self.count:
            raise LabError(f"only {served} of {self.count} guests had a lease after {seconds} s")

    def rate(self, seconds, mode="repeat"):
        done, took = self._run(mode, seconds)
        if not done:
            raise LabError("no exchange was completed")
        return done / took


def join(host, guests, names):
    """A veth pair for each name. Without IPv6, the devices send nothing of their own."""
    for each in host, guests:
        each.run("sysctl", "net.ipv6.conf.default.disable_ipv6=1")
    host.ip(*(f"link add {n} up type veth peer name {n} netns {guests.name}" for n in names))
    guests.ip(*(f"link set {name} up" for name in names))


def populate(site, count):
    with site.neutron.quiet():
        network_id = site.network(str(CIDR))
        addresses = (str(CIDR[10 + number]) for number in range(count))
        return [site.neutron.create_port(network_id, a, device_id=new_id()) for a in addresses]


@contextlib.contextmanager
def dnsmasq(namespace, ports):
    parsed = list(map(parse_port, ports))
    subnet = Subnet(parsed[0].fixed_ips[0].subnet_id, CIDR, True, str(CIDR[1]))
    network = Network(parsed[0].network_id, (subnet,), mtu=1450)
    with bare_dnsmasq.serving(namespace, "wire", network, parsed, DhcpSettings()) as process:
        yield process


@contextlib.contextmanager
def kea(namespace, ports):
    namespace.ip(f"address add {CIDR[2]}/{CIDR.prefixlen} dev wire")
    given = {"routers": CIDR[1], "domain-name-servers": CIDR[2], "interface-mtu": 1450}
    subnet = {
        "id": 1,
        "subnet": str(CIDR),
        "option-data": [{"name": name, "data": str(data)} for name, data in given.items()],
        "reservations": [
            {"hw-address": port["mac_address"], "ip-address": port["fixed_ips"][0]["ip_address"]}
            for port in ports
        ],
    }
    with tempfile.TemporaryDirectory(prefix="mp-") as folder:
        config = Path(folder, "kea.json")
        log = {"name": "kea-dhcp4", "severity": "ERROR", "output_options": [{"output": "stderr"}]}
        settings = {
            "interfaces-config": {"interfaces": ["wire"]},
            "lease-database": {"type": "memfile", "persist": False},
            "host-reservation-identifiers": ["hw-address"],
            "subnet4": [subnet],
            "loggers": [log],
        }
        config.write_text(json.dumps({"Dhcp4": settings}))
        process = subprocess.Popen(
            [*namespace.prefix, "kea-dhcp4", "-c", config],
            env=os.environ | {"KEA_PIDFILE_DIR": folder, "KEA_LOCKFILE_DIR": "none"},
            stdout=subprocess.DEVNULL,
        )
        try:
            wait.until(lambda: ":67 " in namespace.run("ss", "-nul"), 60, "Kea to listen")
            yield process
        finally:
            process.kill()
            process.wait()


def other(stack, server, program, ports):
    host, guests = stack.enter_context(Namespace()), stack.enter_context(Namespace())
    join(host, guests, ["wire"])
    wait.until(lambda: host.show("link", "show", "wire")[0]["operstate"] == "UP", what="a carrier")
    stack.enter_context(server(host, ports))
    return Load(program, guests, [(port, "wire") for port in ports])


def timed_start(site, load):
    began = time.monotonic()
    if site.agent:
        site.agent.stop()
    site.start(report_interval=30)
    load.serve_all()
    return time.monotonic() - began


def measure_size(program, samples, count, rounds, seconds):
    report.progress(f"host mode: {count:,} guests")
    with contextlib.ExitStack() as stack:
        site, guests = stack.enter_context(HostDeployment()), stack.enter_context(Namespace())
        ports = populate(site, count)
        taps = list(map(compute_host.tap_name, ports))
        join(site.host, guests, taps)
        ours = Load(program, guests, list(zip(ports, taps, strict=True)))
        samples[START, count, "ours"].append(timed_start(site, ours))
        # With the agent's rules in place, the kernel would search them all for each removed tap.
        stack.callback(lambda: site.agent.stop(60))
        site.wait_synced()
        samples[MEMORY, count, "ours"].append(processes.pss_mib(site.agent.pid))
        if count == FEW:
            samples[RESTART, count, "ours"] += [timed_start(site, ours) for _ in range(rounds)]
            return
        loads = [other(stack, server, program, ports) for server in (dnsmasq, kea)]
        for _ in range(rounds):
            for kind, load in zip(KINDS, [*loads, ours], strict=True):
                samples[RATE, count, kind].append(load.rate(seconds))
        samples[FRESH, count, "ours"] += [ours.rate(seconds, "vary") for _ in range(rounds)]


def row(samples, name, count, least=None, most=None):
    places = 0 if name in (RATE, FRESH) else 1
    found = [samples[name, count, kind] for kind in KINDS]
    ours, target, verdict = statistics.median(found[-1]), "", ""
    if least or most:
        target = f"at least {least:,.0f}" if least else f"at most {most}"
        verdict = report.verdict(ours >= least if least else ours <= most)
    medians = [f"{statistics.median(each):,.{places}f}" if each else "" for each in found]
    spread = f"{min(found[-1]):,.{places}f} to {max(found[-1]):,.{places}f}"
    return (name.format(count), *medians, spread if found[-1][1:] else "", target, verdict)


def measure(rounds, many, seconds=2, ports=1000):
    """A row of COLUMNS for each measure. Figures are medians. Not every row has a target."""
    install.apt(*PACKAGES)
    samples, sizes = collections.defaultdict(list), (FEW, ports, many)
    with tempfile.TemporaryDirectory(prefix="mp-") as folder:
        program = Path(folder, "exchanges")
        source = Path(__file__).with_name("exchanges.c")
        subprocess.run(["gcc", "-O2", "-o", program, source], check=True)
        for count in sizes:
            measure_size(program, samples, count, rounds, seconds)
    kea_rate, our_rate = (statistics.median(samples[RATE, ports, kind]) for kind in KINDS[1:])
    return [
        row(samples, RATE, ports, least=max(10_000, 2 * kea_rate)),
        row(samples, RATE, many, least=0.7 * our_rate),
        *(row(samples, FRESH, count) for count in (ports, many)),
        row(samples, RESTART, FEW, most=3),
        *(row(samples, name, count) for name in (START, MEMORY) for count in sizes),
    ]
