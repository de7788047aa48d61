"""A large Calico cloud: every host's real source code against one real etcd."""

import contextlib
import ipaddress
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from tests.benchmarks import report
from tests.lab import install
from tests.support import etcd as etcd_support
from tests.support import wait
from tests.support.etcd import Etcd
from tests.support.fake_neutron.calico_driver import CalicoDriver

COLUMNS = ("Measure", "Result", "Target", "Verdict")
GUESTS_PER_HOST, NETWORKS, NEW_PER_SECOND, MANY_SUBNETS = 5, 50, 20, 500
_HOSTS_PER_PROCESS, _WINDOW, _OUTAGE = 250, 60, 30
_LOGIN = {"username": "agent", "password": "benchmark"}


class Cloud(contextlib.ExitStack):
    """An etcd with subnets. `known` has the time at which each port's host first knew it."""

    def __init__(self, other_subnets=0):
        super().__init__()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="mp-")))
        self.etcd = self.enter_context(Etcd(folder, flags=["--unsafe-no-fsync=false"]))
        self.driver, self.known, self.members = CalicoDriver(self.etcd), {}, []
        self._subnets = [
            self.driver.add_subnet(self.driver.add_network(), f"10.{n}.0.0/16")
            for n in range(NETWORKS)
        ]
        self._count = 0
        others = [
            self.driver.new_subnet(f"other-{n}", "10.99.0.0/24") for n in range(other_subnets)
        ]
        if others:
            self.etcd.write(
                {self.driver.subnet_key(s): self.driver.subnet_value(s) for s in others}
            )

    def add(self, hosts):
        """Write one new endpoint for each of these hosts, and return the ports."""
        ports = []
        for host in hosts:
            number, at = divmod(self._count, NETWORKS)
            subnet, self._count = self._subnets[at], self._count + 1
            address = str(ipaddress.ip_network(subnet["cidr"])[10 + number])
            fields = {"binding:host_id": host, "fqdn": f"vm-{self._count}.cloud.example."}
            ports.append(self.driver.new_port(subnet["network_id"], address, **fields))
        self.etcd.write({self.driver.endpoint_key(p): self.driver.endpoint_value(p) for p in ports})
        return ports

    def start(self, hosts, **settings):
        """Start all the hosts' sources at once, and return the time."""
        for at in range(0, len(hosts), _HOSTS_PER_PROCESS):
            options = json.dumps({"port": self.etcd.port} | settings)
            command = [sys.executable, "-m", "tests.benchmarks.calico_member", options]
            command += hosts[at : at + _HOSTS_PER_PROCESS]
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            member = self.enter_context(subprocess.Popen(command, text=True, **pipes))
            self.callback(member.kill)
            self.members.append(member)
            threading.Thread(target=self._follow, args=[member], daemon=True).start()
        self.wait_known([{"id": f"member-{each.pid}"} for each in self.members])
        began = time.monotonic()
        for member in self.members:
            print(file=member.stdin, flush=True)
        return began

    def _follow(self, member):
        with contextlib.suppress(ValueError):  # The pipe has been closed.
            for key, at in map(str.split, member.stdout):
                self.known.setdefault(key, float(at))

    def wait_known(self, ports):
        def are_known():
            self.etcd.first.assert_runs()
            return all(port["id"] in self.known for port in ports)

        wait.until(are_known, 900, "the hosts", 0.1)

    def seconds_until_current(self, began, ports, hosts):
        """A host is current once it knows its ports and has its two watches."""
        self.wait_known(ports)

        def all_watch():
            with contextlib.suppress(OSError):
                return self.etcd.first.watchers() >= 2 * len(hosts)

        wait.until(all_watch, 900, "the watches", interval=0.5)
        return time.monotonic() - began

    def churn(self, hosts):
        """Add an endpoint and delete the last, at a steady rate. Return the times of the writes."""
        began, written, choose, last = time.monotonic(), {}, random.Random(1).choice, None
        for number in range(_WINDOW * NEW_PER_SECOND):
            time.sleep(max(0, began + number / NEW_PER_SECOND - time.monotonic()))
            at, [port] = time.monotonic(), self.add([choose(hosts)])
            written[port["id"]] = at, port
            if last and (last["id"] in self.known or len(self.members) == 1):
                self.driver.delete_port(last)
            last = port
        return written

    def delays(self, hosts):
        """The milliseconds from before each write of the churn until its host knows the port."""
        written = self.churn(hosts)
        self.wait_known([port for _, port in written.values()])
        return [1000 * (self.known[key] - at) for key, (at, _) in written.items()]

    def restart(self, hosts):
        """Return the seconds from etcd's start until each host knows an endpoint that is newer."""
        self.etcd.first.kill()
        time.sleep(_OUTAGE)
        began = time.monotonic()
        self.etcd.first.start()
        return self.seconds_until_current(began, self.add(hosts), hosts)


def _cpu(*processes):
    return sum(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in processes)


def _row(name, value, at_most=None):
    target = ("", "") if at_most is None else (f"{at_most:g}", report.verdict(value <= at_most))
    report.progress(f"{name}: {report.number(value)}")
    return name, report.number(value), *target


def _names(count):
    return [f"compute-{n}" for n in range(count)]


def _large_cloud(count):
    hosts = _names(count)
    with Cloud() as cloud:
        ports, server = cloud.add(sorted(hosts * GUESTS_PER_HOST)), cloud.etcd.first
        seconds = cloud.seconds_until_current(cloud.start(hosts), ports, hosts)
        yield _row("All hosts start at once, until all are current (s)", seconds)
        report.progress("calico: churn")
        before, delays = _cpu(server.process), cloud.delays(hosts)
        share = (_cpu(server.process) - before) / _WINDOW
        yield _row("A new endpoint is known, median (ms)", statistics.median(delays))
        slow = statistics.quantiles(delays, n=100)[-1]
        yield _row("A new endpoint is known, 99th percentile (ms)", slow, 1000)
        yield _row("etcd's CPU meanwhile (% of a core)", 100 * share)
        memory = psutil.Process(server.process.pid).memory_info().rss
        yield _row("etcd's memory (MiB)", memory / 2**20)
        report.progress("calico: restart")
        yield _row("etcd restarts, until all are current (s)", cloud.restart(hosts), 60)


def _with_logins(count):
    hosts = _names(count)
    with Cloud() as cloud:
        ports = cloud.add(sorted(hosts * GUESTS_PER_HOST))
        cloud.etcd.add_reader(*_LOGIN.values(), "/calico/")
        cloud.etcd.require_logins()
        seconds = cloud.seconds_until_current(cloud.start(hosts, **_LOGIN), ports, hosts)
        yield _row("With logins: all hosts start at once (s)", seconds)
        yield _row("With logins: etcd restarts (s)", cloud.restart(hosts), 60)


def _with_many_subnets(count):
    hosts, name = _names(count), f"With {MANY_SUBNETS:,} subnets"
    with Cloud(MANY_SUBNETS - NETWORKS) as cloud:
        ports, server = cloud.add(sorted(hosts * GUESTS_PER_HOST)), cloud.etcd.first
        cloud.seconds_until_current(cloud.start(hosts), ports, hosts)
        before, delays = _cpu(server.process), cloud.delays(hosts)
        yield _row(
            f"{name}: etcd's CPU (% of a core)", 100 * (_cpu(server.process) - before) / _WINDOW
        )
        yield _row(f"{name}: 99th percentile (ms)", statistics.quantiles(delays, n=100)[-1])
        yield _row(f"{name}: etcd restarts (s)", cloud.restart(hosts))


def _bytes_sent(etcd):
    return etcd.first.metric("etcd_network_client_grpc_sent_bytes_total")


def _one_host(others):
    """Return the bytes of one host's start, and its CPU while other hosts' endpoints change."""
    with Cloud() as cloud:
        own, elsewhere = ["compute-1"], [each for each in _names(others + 1) if each != "compute-1"]
        ports = cloud.add(own * GUESTS_PER_HOST)
        if others:
            cloud.add(elsewhere * GUESTS_PER_HOST)
        before = _bytes_sent(cloud.etcd)
        cloud.seconds_until_current(cloud.start(own), ports, own)
        size, before = _bytes_sent(cloud.etcd) - before, _cpu(*cloud.members)
        cloud.churn(elsewhere) if others else time.sleep(_WINDOW)
        return size / 1024, 1000 * (_cpu(*cloud.members) - before)


def measure(count):
    install.apt(*etcd_support.PACKAGES)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    rows = [*_large_cloud(count)]
    report.progress("calico: one host")
    (size, cpu), (size_among, cpu_among) = _one_host(0), _one_host(count - 1)
    rows += [
        _row("One host reads at its start, alone in the cloud (KiB)", size),
        _row("The same among all the others (KiB)", size_among, round(1.05 * size, 1)),
        _row("One host's CPU in a minute, alone (ms)", cpu),
        # The kernel counts CPU time in ticks of 10 ms.
        _row("The same while the others' endpoints change (ms)", cpu_among, round(cpu + 20)),
    ]
    report.progress("calico: logins")
    rows += _with_logins(count)
    report.progress("calico: many subnets")
    return [*rows, *_with_many_subnets(count)]
