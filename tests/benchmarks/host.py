"""Host mode's exchanges a second, start and memory, with Kea, dnsmasq and an earlier commit.

The agents answer through a tap and its rules for each guest. The others get all guests on one
device, which spares them a bridge. Kea has its default threads, and keeps leases in memory only.
"""

import collections
import contextlib
import ipaddress
import itertools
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
from tests.support import (
    bare_dnsmasq,
    client_messages,
    compute_host,
    earlier_release,
    nft_memory,
    wait,
)
from tests.support.agent import DHCP_WORKER
from tests.support.deployment import new_id
from tests.support.dhcp_clients import Namespace
from tests.support.host_deployment import HostDeployment

PACKAGES = (
    *("gcc", "libc6-dev", "kea-dhcp4-server"),
    *(*bare_dnsmasq.PACKAGES, *compute_host.PACKAGES, *nft_memory.PACKAGES),
)
KINDS = ("dnsmasq", "Kea", earlier_release.COMMIT, "Ours")
COLUMNS = ("Measure", *KINDS, "Our range", "To Kea", "Target", "Verdict")
CIDR = ipaddress.ip_network("10.64.0.0/16")
FEW, USUAL = 200, 1000

RATE = "Exchanges a second, none seen before, {:,} ports"
FIRST = "Exchanges a second, each guest's first, {:,} ports"
START = "First start until all are served, {:,} guests (s)"
RESTART = "SIGTERM until all are served again, {:,} guests (s)"
MEMORY = "Memory of all processes, {:,} guests (PSS MiB)"
NFT = "Peak memory of nft, {:,} taps (MiB)"


class Load:
    """The guests, in a namespace of their own. `ports` pairs each port with its device there.

    A quarter of the guests each send the options of dhclient, dhcpcd, udhcpc and systemd-networkd.
    """

    def __init__(self, program, namespace, ports):
        self._argv, self.count = [*namespace.prefix, program], len(ports)
        with namespace.inside():
            indexes = {name: index for index, name in socket.if_nameindex()}
        lines = []
        for (port, device), client in zip(ports, itertools.cycle(client_messages.CLIENTS)):
            mac, address = port["mac_address"], port["fixed_ips"][0]["ip_address"]
            packed = bytes.fromhex(mac.replace(":", ""))
            options = client_messages.options(client, packed, f"vm-{len(lines)}").items()
            encoded = b"".join(bytes([code, len(value)]) + value for code, value in options)
            lines.append(f"{indexes[device]} {mac} {address} {encoded.hex()}\n")
        self._lines = "".join(lines)

    def _run(self, mode, seconds):
        argv = [*self._argv, mode, str(seconds), str(CIDR.netmask), str(CIDR[1])]
        done, wrong, took = subprocess.check_output(argv, input=self._lines, text=True).split()
        if int(wrong):
            raise LabError(f"{wrong} replies were wrong or incomplete")
        return int(done), float(took)

    def serve_all(self, seconds=300, mode="wait"):
        if (served := self._run(mode, seconds)[0]) < self.count:
            raise LabError(f"only {served} of {self.count} guests were served after {seconds} s")

    def rate(self, seconds, mode="cycle"):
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
    # A unicast reply takes an entry in the neighbour table, which has room for only 1,024.
    settings = DhcpSettings(broadcast=True)
    with bare_dnsmasq.serving(namespace, "wire", network, parsed, settings) as process:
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


def timed_start(site, load, prefix, mode):
    began = time.monotonic()
    if site.agent:
        site.agent.stop()
    site.start(report_interval=30, prefix=prefix)
    load.serve_all(mode=mode)
    return time.monotonic() - began


def wait_until_idle(site):
    """Wait for the work that follows a start, such as saving the state and pinning the taps."""
    site.wait_synced()
    worker = site.agent.child(DHCP_WORKER)
    wait.until(lambda: worker.cpu_percent(1) < 10, 120, "the worker to be idle")


def measure_size(program, samples, kind, prefix, count, rounds, seconds):
    report.progress(f"host mode: {kind}, {count:,} guests")
    with contextlib.ExitStack() as stack:
        site, guests = stack.enter_context(HostDeployment()), stack.enter_context(Namespace())
        nft = nft_memory.NftMemory(site.folder)
        prefix = [*prefix, "env", f"PATH={site.folder}:{os.environ['PATH']}"]
        ports = populate(site, count)
        taps = list(map(compute_host.tap_name, ports))
        join(site.host, guests, taps)
        agent = Load(program, guests, list(zip(ports, taps, strict=True)))
        # ARP shows that a tap is served, and leaves each guest's first DHCP exchange to be timed.
        samples[START, count, kind].append(timed_start(site, agent, prefix, "arp"))
        # With the agent's rules in place, the kernel would search them all for each removed tap.
        stack.callback(lambda: site.agent.stop(60))
        wait_until_idle(site)
        loads = {kind: agent}
        if kind == "Ours" and count != FEW:
            loads["Kea"] = other(stack, kea, program, ports)
            loads["dnsmasq"] = other(stack, dnsmasq, program, ports)
        for name, load in loads.items():
            samples[FIRST, count, name].append(load.rate(3 * seconds, "once"))
        samples[MEMORY, count, kind].append(processes.pss_mib(site.agent.pid))
        for _ in range(rounds):
            if count == FEW:
                samples[RESTART, count, kind].append(timed_start(site, agent, prefix, "wait"))
                continue
            for name, load in loads.items():
                samples[RATE, count, name].append(load.rate(seconds))
        if count == USUAL:
            # The agent notices this and replaces its table, for which nft needs the most memory.
            site.host.run("nft", "flush chain netdev metadata_proxy from_frames")
            agent.serve_all(120)
            samples[NFT, count, kind].append(nft.peak_mib())


def row(samples, name, count, times_kea=None, most=None):
    places = 0 if name in (RATE, FIRST) else 1
    found = {kind: samples[name, count, kind] for kind in KINDS}
    medians = {kind: statistics.median(each) for kind, each in found.items() if each}
    ratio = medians["Ours"] / medians["Kea"] if "Kea" in medians else None
    target = verdict = ""
    if times_kea:
        target, verdict = f"{times_kea} times Kea", report.verdict(ratio >= times_kea)
    elif most:
        target, verdict = f"at most {most}", report.verdict(medians["Ours"] <= most)
    spread = f"{min(found['Ours']):,.{places}f} to {max(found['Ours']):,.{places}f}"
    return (
        name.format(count),
        *(f"{medians[kind]:,.{places}f}" if kind in medians else "" for kind in KINDS),
        spread if found["Ours"][1:] else "",
        f"{ratio:.1f} times" if ratio else "",
        target,
        verdict,
    )


def measure(rounds, many, seconds=4):
    """A row of COLUMNS for each measure. Figures are medians. Not every row has a target."""
    install.apt(*PACKAGES)
    samples, sizes = collections.defaultdict(list), (FEW, USUAL, many)
    with tempfile.TemporaryDirectory(prefix="mp-") as folder, earlier_release.unpacked() as earlier:
        program = Path(folder, "exchanges")
        source = Path(__file__).with_name("exchanges.c")
        subprocess.run(["gcc", "-O2", "-o", program, source], check=True)
        for count in sizes:
            for kind, prefix in (earlier_release.COMMIT, earlier), ("Ours", []):
                measure_size(program, samples, kind, prefix, count, rounds, seconds)
    return [
        *(row(samples, RATE, count, times_kea=1.2) for count in (USUAL, many)),
        *(row(samples, FIRST, count) for count in (USUAL, many)),
        row(samples, NFT, USUAL, most=50),
        row(samples, RESTART, FEW, most=3),
        *(row(samples, name, count) for name in (START, MEMORY) for count in sizes),
    ]
