"""The service `ovn-metadata` beside neutron-ovn-metadata-agent, in a small and a large cloud."""

import collections
import contextlib
import dataclasses
import itertools
import shutil
import socket
import socketserver
import statistics
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil

from metadata_proxy.agents.compute.ovn.localport_plan import stock_device
from tests.benchmarks import load, ovn_ports, proxies, report
from tests.benchmarks.metadata import BOOT, LOGGED_REQUESTS
from tests.lab import ready, services
from tests.lab.ovn_node import OURS, STOCK, OvnNode
from tests.support import guest as guests
from tests.support import wait
from tests.support.compute_host import SERVER_V4

_START_SECONDS = 600
# Until it is served, each guest tries again this often.
_RETRY_SECONDS = 0.25
# The time for an agent to finish what a start or a load has left, such as writing its log.
_SETTLE_SECONDS = 1
# Each of the two loads may use half of a guest's lines in the access log.
_BOOTS = LOGGED_REQUESTS // len(BOOT) // 2


class _Counted(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as database:
            database.connect(self.server.target)
            threading.Thread(target=self._send, args=(database,), daemon=True).start()
            while data := database.recv(2**20):
                self.server.sizes.append(len(data))
                self.request.sendall(data)

    def _send(self, database):
        with contextlib.suppress(OSError):
            while data := self.request.recv(2**20):
                database.sendall(data)
            database.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def _counting(path, target):
    """Relay the socket `path` to `target`. Yields the sizes of all that `target` sends."""
    path.unlink(missing_ok=True)
    with socketserver.ThreadingUnixStreamServer(str(path), _Counted) as server:
        server.daemon_threads, server.target, server.sizes = True, str(target), []
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield server.sizes
        finally:
            server.shutdown()


def _total(node, measure):
    """Sum over the sandbox, which holds just the agent with all that it has started."""
    total = 0
    for process in node.sandbox.members():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += measure(process)
    return total


def _cpu_seconds(node):
    """A process that has ended is counted in its parent, or else in the sandbox's first."""
    return _total(node, lambda process: sum(process.cpu_times()[:4]))


def _pss_mib(node):
    def pss(process):
        is_sandbox = process == node.sandbox.first or process.name() == "cat"
        return 0 if is_sandbox else process.memory_full_info().pss

    return _total(node, pss) / 2**20


def _first_answer(vm, deadline):
    """Return the time of the guest's first good answer."""
    while (began := time.monotonic()) < deadline:
        with contextlib.suppress(OSError), vm.connect(SERVER_V4, 80, _RETRY_SECONDS) as link:
            link.settimeout(60)
            link.sendall(guests.request(None, BOOT[0]))
            if link.recv(2**16).startswith(b"HTTP/1.1 200"):
                return time.monotonic()
        time.sleep(max(0, began + _RETRY_SECONDS - time.monotonic()))
    raise AssertionError(f"{vm.port['name']} was not served within {_START_SECONDS} s")


def _in_turn(clients, seconds):
    """The guests boot one after another."""
    results, end = [], time.monotonic() + seconds
    for client in itertools.chain.from_iterable([clients] * _BOOTS):
        if (left := end - time.monotonic()) > 0:
            results.append(load.run([client], left, len(BOOT)))
    return results


def _at_once(clients, seconds):
    return [load.run(clients, seconds, _BOOTS * len(BOOT))]


@dataclasses.dataclass
class Bench:
    """`figures` has a list of readings for each agent, cloud and measure."""

    node: OvnNode
    seconds: float
    vms: list = dataclasses.field(default_factory=list)
    figures: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(list))

    def run(self, agent, cloud, database, loads=(), repeats=1):
        """Start an agent on a node that has no trace of one, load it, and remove it again."""
        node, relay = self.node, self.node.folder / "counted.sock"
        report.progress(f"ovn: {agent}, {cloud} cloud")

        def note(measure, value):
            self.figures[agent, cloud, measure].append(value)

        nova = {"nova_metadata_port": node.lab.port("fake-nova")}
        node.configure(nova | {"ovn.ovn_sb_connection": f"unix:{relay}"})
        with _counting(relay, database) as sizes:
            note("start", self._start(agent))
            self._wait_for_keys(database)
            time.sleep(_SETTLE_SECONDS)
            note("kib", sum(sizes) / 1024)
            clients = [proxies.in_vm(vm, BOOT) for vm in self.vms]
            for kind in [*loads] * repeats:
                before, results = _cpu_seconds(node), kind(clients, self.seconds)
                time.sleep(_SETTLE_SECONDS)
                statuses = sum((each.statuses for each in results), collections.Counter())
                report.progress(f"ovn: statuses {dict(statuses)}")
                note(kind, 1000 * (_cpu_seconds(node) - before) / statuses["200"])
                note((kind, "failed"), statuses.total() - statuses["200"])
            note("memory", _pss_mib(node))
            self._remove(database)

    def _start(self, agent):
        began = time.monotonic()
        self.node.start_ours() if agent == OURS else self.node.start_stock()
        with ThreadPoolExecutor(len(self.vms)) as pool:
            deadline = began + _START_SECONDS
            return max(pool.map(_first_answer, self.vms, itertools.repeat(deadline))) - began

    def _keys(self, database, verb, *more):
        row = "Chassis_Private", self.node.name, "external_ids"
        return self.node.run("ovn-sbctl", f"--db=unix:{database}", verb, *row, *more)

    def _wait_for_keys(self, database):
        """A start has read all that it needs only once the agent has registered."""
        wait.until(lambda: "metadata-id" in self._keys(database, "get"), 120, interval=0.5)

    def _remove(self, database):
        node = self.node
        node.sandbox.stop(OURS)
        node.new_sandbox()
        shutil.rmtree(node.state)
        self._keys(database, "clear")
        devices = {stock_device(vm.port["network_id"]) for vm in self.vms}
        node.vsctl(*(word for each in devices for word in ("--", "--if-exists", "del-port", each)))
        wait.until(lambda: not devices & node.host.devices(), 120, "the stock agent's veths to go")


def _boot_guests(bench, networks):
    """Put one guest on each new network. Returns one more, whose port is on no host."""
    node, cloud, project = bench.node, bench.node.cloud, uuid.uuid4().hex
    for number in range(networks):
        # Under load, Open vSwitch 3.1 can abort in its userspace connection tracking.
        network = cloud.network("10.1.0.0/24", project=project, port_security_enabled=False)
        bench.vms.append(node.boot(cloud.port(network, f"guest-{number}", host=node.name)))
        if not number:  # Python compiles an agent's modules when it first runs.
            for agent in STOCK, OURS:
                bench.run(agent, "first", node.lab.southbound)
    assert not ready.wait_until_active(node.lab, [vm.port["id"] for vm in bench.vms])
    return cloud.port(cloud.network("10.2.0.0/24", project=project), "model", "10.2.0.99")


def measure(lab, rounds, seconds, networks, other_ports):
    """Return rows of report.COLUMNS. The lab is of no more use afterwards."""
    with OvnNode(lab) as node, proxies.instant_nova(lab, node.host):
        bench = Bench(node, seconds)
        model = _boot_guests(bench, networks)
        for name in "nova", "neutron-api", "mariadb":
            services.stop(lab, name)
        services.ovn_ctl(lab, "nb", "--wait=sb", "sync")
        # A second server keeps the small cloud, so that the two can be measured alternately.
        shutil.copy(lab.state / "ovn-sb.db", node.folder / "small.db")
        node.database("small", "ovn/ovn-sb")
        small, large = node.folder / "small.sock", lab.southbound
        report.progress(f"ovn: adding {other_ports:,} ports")
        ovn_ports.add_copies(lab, model, other_ports)
        # ovn-controller has worked through the new rows once it confirms a change.
        services.ovn_ctl(lab, "nb", "--wait=hv", "sync")
        for name in "ovn-northd", "ovn-nb":
            services.stop(lab, name)
        for number in range(rounds):
            bench.run(OURS, "small", small, (_in_turn, _at_once))
            bench.run(OURS, "large", large, (_in_turn,))
            if not number:  # The stock agent's starts take minutes.
                bench.run(STOCK, "small", small, (_in_turn, _at_once), rounds)
                bench.run(STOCK, "large", large, (_in_turn,), rounds)
    return _rows(bench.figures, networks, other_ports)


def _rows(figures, networks, other_ports):
    def failed(agent, loads=(_in_turn, _at_once)):
        pairs = itertools.product(("small", "large"), loads)
        return sum(sum(figures[agent, cloud, (kind, "failed")]) for cloud, kind in pairs)

    def failures(title, kind):
        return title, *(f"{failed(agent, [kind]):,}" for agent in (STOCK, OURS)), "", "", "", ""

    def row(title, cloud, measure, share=None):
        both = (figures[agent, cloud, measure] for agent in (STOCK, OURS))
        return report.compare(title, *both, at_most=share, flawed=failed(OURS))

    large = f"{other_ports:,} other ports"
    small_ms, large_ms = (statistics.median(figures[OURS, c, _in_turn]) for c in ("small", "large"))
    is_level = large_ms <= 1.2 * small_ms and not failed(OURS)
    growth = f"{large_ms / small_ms:.0%}", "", "", "120%", report.verdict(is_level)
    return [
        row(f"Memory under OVN, {networks} networks (PSS MiB)", "small", "memory", 0.2),
        row(f"Memory, with {large} (PSS MiB)", "large", "memory"),
        row("CPU per request under OVN, one guest at a time (ms)", "small", _in_turn, 0.1),
        # No target: the stock agent's figure includes its work on the requests that it fails.
        row(f"CPU per request under OVN, {networks} guests at once (ms)", "small", _at_once),
        row(f"CPU per request, one guest at a time, with {large} (ms)", "large", _in_turn),
        ("That, as a share of our own in the small cloud", "", *growth),
        row("Start until all are served, small cloud (s)", "small", "start"),
        row(f"Start until all are served, with {large} (s)", "large", "start", 0.1),
        row("Read from the southbound database at that start (KiB)", "large", "kib", 0.01),
        failures("Failed requests, one guest at a time", _in_turn),
        failures(f"Failed requests, {networks} guests at once", _at_once),
    ]
