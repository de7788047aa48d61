"""Host mode's DNS queries a second, with dnsmasq and an earlier release in the same run.

Ours answers through a tap and its rules for each guest. dnsmasq gets all guests on one device,
which spares it a bridge. Every round starts each server afresh. queries.c checks every reply.
"""

import collections
import contextlib
import ipaddress
import socket
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import dns.name
import psutil
from dns import rdatatype

from metadata_proxy.model.network import Network, Subnet
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from metadata_proxy.sources.neutron.parsing import parse_port
from tests.benchmarks import report
from tests.benchmarks.host import join
from tests.lab import install
from tests.lab.layout import LabError
from tests.support import bare_dnsmasq, compute_host, earlier_release, wait
from tests.support.deployment import new_id
from tests.support.dhcp_clients import Namespace
from tests.support.host_deployment import HostDeployment

PACKAGES = ("gcc", "libc6-dev", *bare_dnsmasq.PACKAGES, *compute_host.PACKAGES)
KINDS = ("dnsmasq", earlier_release.COMMIT, "Ours")
COLUMNS = ("Measure", *KINDS, "Our range", "To dnsmasq", "Target", "Verdict")
V4, V6 = map(ipaddress.ip_network, ("10.64.0.0/16", "fd00:64::/64"))
GUESTS, PORTS = 200, 2000
# Not a multiple of queries.c's five stub resolvers, so that each of them asks for every name.
CACHED_NAMES = 999
FORWARDER_PORT = 5353
FORWARDERS = (f"127.0.0.1#{FORWARDER_PORT}",)
# Both caches are enlarged, so that they hold all the cached names.
CACHE_KIB, DNSMASQ_CACHE_RECORDS = 4096, 10_000

FIRST = "Local names, each asked for the first time"
LOCAL = "Local names"
REVERSE = "Local reverse names"
CACHED = "Cached names"
FORWARDED = "Forwarded names, each new"
TARGETS = {FIRST: 0.3, LOCAL: 0.3, REVERSE: 0.3, CACHED: 0.3, FORWARDED: 0.25}


class Sample(NamedTuple):
    """One load's result. The CPU times are microseconds for each answer."""

    rate: float
    server_cpu: float
    generator_cpu: float
    lost: int


def wire(name):
    return dns.name.from_text(name).to_wire()


def question(name, kind, data=b""):
    return f"Q {wire(name).hex()} {kind:d} {data.hex() or '-'}\n"


def host_name(number):
    return f"server-{number}"


def addresses(number):
    return V4[10 + number], V6[10 + number]


def local_questions(numbers):
    return [
        question(host_name(number) + domain, kind, address.packed)
        for domain in (".openstacklocal", "")
        for number in numbers
        for kind, address in zip((rdatatype.A, rdatatype.AAAA), addresses(number), strict=True)
    ]


def reverse_questions(numbers):
    return [
        question(each.reverse_pointer, rdatatype.PTR, wire(f"{host_name(number)}.openstacklocal"))
        for number in numbers
        for each in addresses(number)
    ]


def outside_questions(names):
    return [question(name, kind) for name in names for kind in (rdatatype.A, rdatatype.AAAA)]


def populate(site):
    """Make one dual-stack network's ports. The first GUESTS of them are on this host."""
    ports, project = [], new_id()
    with site.neutron.quiet():
        network_id = site.network(str(V4), str(V6))
        for number in range(PORTS):
            name, own = host_name(number), list(map(str, addresses(number)))
            names = {"hostname": name, "fqdn": f"{name}.openstacklocal."}
            fields = {"dns_assignment": [names | {"ip_address": each} for each in own]}
            fields |= {"binding:host_id": "another"} if number >= GUESTS else {}
            fields |= {"device_id": new_id(), "project_id": project}
            ports.append(site.neutron.create_port(network_id, *own, **fields))
    return ports


class Bench:
    """A server's namespace with a forwarder in it, and the guests' namespace."""

    def __init__(self, stack, program, host, ports, devices):
        self.host, self._program = host, program
        self._guests = stack.enter_context(Namespace())
        join(host, self._guests, sorted(set(devices)))
        with self._guests.inside():
            indexes = {name: index for index, name in socket.if_nameindex()}
        self._lines = [
            f"G {indexes[device]} {port['mac_address']} {addresses(number)[0]}\n"
            for number, (port, device) in enumerate(zip(ports[:GUESTS], devices, strict=True))
        ]
        argv = [*host.prefix, program, "forwarder", str(FORWARDER_PORT)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._forwarder = stack.enter_context(subprocess.Popen(argv, **pipes))
        self.server = compute_host.SERVER_MAC, compute_host.SERVER_V4

    def forwarded(self):
        self._forwarder.stdin.write(b"?")
        return int(self._forwarder.stdout.readline())

    def run(self, questions, seconds=None):
        """Ask each question once, or all of them again and again for `seconds`."""
        mode = ["repeat", str(seconds)] if seconds else ["once", "60"]
        argv = [*self._guests.prefix, self._program, *mode, *self.server]
        output = subprocess.check_output(argv, input="".join(self._lines + questions), text=True)
        return [float(each) for each in output.split()]

    def sample(self, pid, questions, seconds=None, *, forwards=False):
        cpu_before, forwarded_before = cpu_seconds(pid), self.forwarded()
        answered, wrong, lost, took, generator_cpu = self.run(questions, seconds)
        cpu, forwarded = cpu_seconds(pid) - cpu_before, self.forwarded() - forwarded_before
        if wrong or not answered:
            raise LabError(f"{wrong:.0f} replies were wrong, and {answered:.0f} right")
        if forwarded < answered if forwards else forwarded > answered / 1000:
            raise LabError(f"{forwarded} of {answered:.0f} queries reached the forwarder")
        each = 1e6 / answered
        return Sample(answered / took, cpu * each, generator_cpu * each, int(lost))

    def local_samples(self, pid, seconds):
        names = local_questions(range(1, PORTS))
        yield FIRST, self.sample(pid, names)
        yield LOCAL, self.sample(pid, names, seconds)
        yield REVERSE, self.sample(pid, reverse_questions(range(PORTS)), seconds)

    def cached_sample(self, pid, seconds):
        questions = outside_questions(f"www.site-{n}.example.org" for n in range(CACHED_NAMES))
        self.run(questions * 5)  # Once in the form of each stub resolver.
        return self.sample(pid, questions, seconds)

    def forwarded_sample(self, pid, seconds):
        questions = outside_questions(["#" * 16 + ".example.org"])
        return self.sample(pid, questions, seconds, forwards=True)


def cpu_seconds(pid):
    """The CPU time of a process and its children. A short load needs more than clock ticks."""
    total = 0
    for process in psutil.Process(pid), *psutil.Process(pid).children(recursive=True):
        for thread in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
            with contextlib.suppress(OSError):
                total += int(thread.read_text().split()[0]) / 1e9
    return total


@contextlib.contextmanager
def dnsmasq(program, ports, named, *options):
    """Yield a Bench and the pid of a dnsmasq that has the names of the first `named` ports."""
    parsed = list(map(parse_port, ports))
    held = zip(parsed[0].fixed_ips, (V4, V6), strict=True)
    subnets = tuple(Subnet(each.subnet_id, cidr, True, str(cidr[1])) for each, cidr in held)
    network = Network(parsed[0].network_id, subnets, mtu=1450)
    with Namespace() as host, contextlib.ExitStack() as stack:
        bench = Bench(stack, program, host, ports, ["wire"] * GUESTS)
        host.run("sysctl", "net.ipv6.conf.wire.disable_ipv6=0")
        wait.until(lambda: host.show("link", "show", "wire")[0]["operstate"] == "UP")
        bench.server = host.show("link", "show", "wire")[0]["address"], str(V4[2])
        process = stack.enter_context(
            bare_dnsmasq.serving(
                host, "wire", network, parsed[:named], DhcpSettings(), FORWARDERS, options
            )
        )
        macs = enumerate(each.mac for each in parsed[:GUESTS])
        host.ip(*(f"neighbour add {addresses(n)[0]} lladdr {mac} dev wire" for n, mac in macs))
        yield bench, process.pid


def dnsmasq_samples(program, ports, seconds):
    with dnsmasq(program, ports, PORTS, f"--cache-size={DNSMASQ_CACHE_RECORDS}") as (bench, pid):
        yield from bench.local_samples(pid, seconds)
        yield CACHED, bench.cached_sample(pid, seconds)
    # To add a record to a full cache, dnsmasq searches all its records, and the ports' names too.
    # So it forwards fastest with its default cache and a single port.
    with dnsmasq(program, ports, 1) as (bench, pid):
        yield FORWARDED, bench.forwarded_sample(pid, seconds)


def agent_samples(program, seconds, earlier=()):
    """Sample this checkout's agent, or the one that runs behind the prefix `earlier`."""
    with HostDeployment() as site, contextlib.ExitStack() as stack:
        ports = populate(site)
        taps = list(map(compute_host.tap_name, ports[:GUESTS]))
        bench = Bench(stack, program, site.host, ports, taps)
        options = {} if earlier else {"host_dns_cache_kib": CACHE_KIB}
        agent = site.start(
            prefix=earlier, report_interval=30, dnsmasq_dns_servers=FORWARDERS[0], **options
        )
        # With the agent's rules in place, the kernel would search them all for each removed tap.
        stack.callback(agent.stop, 60)
        site.wait_synced()
        # This also makes the agent fetch the network's ports. The first port is not measured.
        own = local_questions([0]) * (GUESTS // 2)
        wait.until(lambda: bench.run(own)[0] == len(own), 60, "every guest to be served")
        elsewhere = reverse_questions([PORTS - 1])
        wait.until(lambda: bench.run(elsewhere)[0] == len(elsewhere), 60, "the network's names")
        yield from bench.local_samples(agent.pid, seconds)
        if not earlier:
            yield CACHED, bench.cached_sample(agent.pid, seconds)
        yield FORWARDED, bench.forwarded_sample(agent.pid, seconds)


def medians(samples, name, field):
    found = ([getattr(each, field) for each in samples[name, kind]] for kind in KINDS)
    return [statistics.median(each) if each else None for each in found]


def cells(figures):
    return ["" if each is None else report.number(each) for each in figures]


def rate_row(samples, name):
    rates, ours = medians(samples, name, "rate"), samples[name, KINDS[-1]]
    ratio, target = rates[-1] / rates[0], TARGETS[name]
    spread = " to ".join(cells([min(ours).rate, max(ours).rate]))
    verdict = report.verdict(ratio >= target and not any(each.lost for each in ours))
    return (f"{name} (queries/s)", *cells(rates), spread, f"{ratio:.0%}", f"{target:.0%}", verdict)


def detail_rows(samples):
    for name in LOCAL, CACHED, FORWARDED:
        yield f"{name}: CPU time of a query (µs)", *cells(medians(samples, name, "server_cpu"))
    generator = medians(samples, LOCAL, "generator_cpu")
    yield f"{LOCAL}: CPU time of the load generator (µs)", *cells(generator)
    lost = (sum(each.lost for name in TARGETS for each in samples[name, kind]) for kind in KINDS)
    yield "Queries without a reply", *cells(lost)


def measure(rounds, seconds=2):
    """A row of COLUMNS for each measure. Figures are medians."""
    install.apt(*PACKAGES)
    samples = collections.defaultdict(list)
    with HostDeployment() as site:
        ports = populate(site)
    with tempfile.TemporaryDirectory(prefix="mp-") as folder, earlier_release.unpacked() as earlier:
        program, source = Path(folder, "queries"), Path(__file__).with_name("queries.c")
        subprocess.run(["gcc", "-O2", "-o", program, source], check=True)
        for number in range(rounds):
            report.progress(f"DNS: round {number + 1} of {rounds}")
            runs = (
                dnsmasq_samples(program, ports, seconds),
                agent_samples(program, seconds, earlier),
                agent_samples(program, seconds),
            )
            for kind, run in zip(KINDS, runs, strict=True):
                for name, sample in run:
                    samples[name, kind].append(sample)
    rows = [rate_row(samples, name) for name in TARGETS]
    return rows + [(*row, "", "", "", "") for row in detail_rows(samples)]
