"""Hundreds of host-mode agents against one Neutron: a start all at once, then an outage.

Also what each call and message costs, from which docs/sizing.md is calculated.
"""

import collections
import contextlib
import ipaddress
import json
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

import oslo_messaging

from metadata_proxy.config.settings import load
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron import inventory, port_finder
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.fanout import BULK_PULL, FanoutListener
from reporter import heartbeat
from tests.benchmarks import report
from tests.lab import config, processes, seed, services
from tests.lab.cloud import Cloud
from tests.support import guest as guests
from tests.support import wait

COLUMNS = (
    "Phase",
    "Seconds",
    "Sync calls",
    "Failed",
    "Shown dead",
    "Slowest lookup (s)",
    "Verdict",
)
COST_COLUMNS = ("Work", "Neutron's CPU (ms)", "The broker's CPU (ms)", "The host's CPU (ms)")

GUESTS_PER_HOST = 5
NETWORKS = 20
PROCESSES = 2
LOOKUP_SECONDS = 2
# By the rule in docs/sizing.md, for the lab's one RPC worker.
SPREAD_PER_HOST = 0.5
_CIDR = ipaddress.ip_network("10.128.0.0/16")


def populate(lab, count):
    """Returns each host's ports."""
    cloud, run = Cloud(lab), uuid.uuid4().hex[:6]
    networks = [cloud.network(str(_CIDR)) for _ in range(NETWORKS)]
    rows = [
        (
            networks[number % NETWORKS],
            f"fleet-{run}-{number // GUESTS_PER_HOST}",
            f"fa:16:3d:00:{number.to_bytes(2).hex(':')}",
            str(_CIDR[10 + number]),
        )
        for number in range(count * GUESTS_PER_HOST)
    ]
    hosts = collections.defaultdict(list)
    for key, (network, host, mac, address) in zip(seed.insert_ports(lab, rows), rows, strict=True):
        hosts[host].append((key, network.network_id, mac, address))
    return hosts


class Fleet(contextlib.ExitStack):
    def __init__(self, lab, hosts, *, control):
        super().__init__()
        self._lab, self._hosts, self._control, self._latest = lab, hosts, control, {}
        self.prefix = next(iter(hosts)).rpartition("-")[0]

    def start(self):
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="fleet-")))
        spread = 0 if self._control else SPREAD_PER_HOST * len(self._hosts)
        options = {"dhcp_mode": "host", "host_fanout_hints": False, "host_start_spread": spread}
        files = self._lab.neutron_conf, config.write_ini(folder / "fleet.ini", options)
        self.callback(services.sql, self._lab, "DELETE FROM agents WHERE host LIKE 'fleet-%';")
        members = []
        for number in range(PROCESSES):
            share = dict(list(self._hosts.items())[number::PROCESSES])
            plan = folder / f"{number}.json"
            plan.write_text(json.dumps({"hosts": share, "control": self._control}))
            command = [sys.executable, "-m", "tests.benchmarks.fleet", plan]
            command += [f"--config-file={file}" for file in files]
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            members.append(self.enter_context(subprocess.Popen(command, text=True, **pipes)))
            self.callback(members[-1].kill)
        for member in members:
            assert member.stdout.readline() == "ready\n"
        for member in members:
            print("go", file=member.stdin, flush=True)
            threading.Thread(target=self._follow, args=[member], daemon=True).start()

    def _follow(self, member):
        with contextlib.suppress(ValueError):
            for line in member.stdout:
                self._latest[member.pid] = collections.Counter(json.loads(line))

    def counts(self):
        return sum(self._latest.values(), collections.Counter())


def connect(lab):
    return RpcClient(
        load([f"--config-file={lab.neutron_conf}"], "metadata-proxy").conf, "benchmark"
    )


def phase(name, lab, fleet, client, done, *, judged=True):
    """Look up a port twice a second until `done()`."""

    def lookup():
        began = time.monotonic()
        with contextlib.suppress(Unavailable):
            port_finder.ping(client, 120)
        return time.monotonic() - began

    def dead():
        rows = f"FROM agents WHERE host LIKE '{fleet.prefix}-%'"
        late = "heartbeat_timestamp < UTC_TIMESTAMP() - INTERVAL 75 SECOND"
        return int(services.sql(lab, f"SELECT COUNT(*) {rows} AND {late};"))

    report.progress(f"cloud: {name}")
    began, before, most_dead = time.monotonic(), fleet.counts(), [0]
    with guests.Load(lookup, threads=1, pause=0.5, limit=900) as lookups:
        wait.until(lambda: most_dead.append(dead()) or done(), 900, name, interval=1)
        seconds = time.monotonic() - began
    counts, slowest = fleet.counts() - before, max(lookups.outcomes, default=0)
    shown_dead = max(*most_dead, counts["revived"])
    met = slowest <= LOOKUP_SECONDS and not shown_dead
    figures = f"{seconds:.0f}", counts["calls"], counts["failed"], shown_dead, f"{slowest:.1f}"
    report.progress(f"cloud: {figures}")
    return name, *figures, report.verdict(met) if judged else ""


def after(seconds):
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def storm(lab, hosts, client, outage):
    def converged():
        counts = fleet.counts()
        return counts["converged"] == counts["new"] == len(hosts)

    with Fleet(lab, hosts, control=False) as fleet:
        fleet.start()
        rows = [phase(f"{len(hosts)} agents start at once", lab, fleet, client, converged)]
        stopped = time.monotonic()
        services.stop(lab, "neutron-rpc")
        try:
            time.sleep(outage)
        finally:
            services.start(lab, "neutron-rpc")
        port_finder.ping(
            client, 120
        )  # Neutron is back once it has answered; its first call is slow.
        # Long enough for every agent's next heartbeat, and for a call that was lost to time out.
        settled = after(45)
        name = f"Neutron returns from {time.monotonic() - stopped:.0f} s away"
        rows.append(
            phase(name, lab, fleet, client, lambda: settled() and not fleet.counts()["failing"])
        )
    with Fleet(lab, hosts, control=True) as fleet:
        fleet.start()
        name = "Control: the start, without jitter or back-off"
        return [*rows, phase(name, lab, fleet, client, converged, judged=False)]


def costs(lab, hosts, client, times=40):
    """Measure the cost of each call and message. Neutron's CPU time includes its database's."""
    groups = ("neutron-rpc", "mariadb"), ("rabbitmq",)

    def used():
        servers = [sum(processes.cpu_seconds(services.pid_of(lab, n)) for n in g) for g in groups]
        return [*servers, time.process_time()]

    def cost(name, work, count=times, each=1):
        work()
        before = used()
        for _ in range(count):
            work()
        spent = (1000 * (now - was) / count / each for now, was in zip(used(), before, strict=True))
        return name, *(f"{figure:.2g}" if figure < 10 else f"{figure:.0f}" for figure in spent)

    host, (port, *_) = next(iter(hosts.items()))
    row = {"agent_type": "Host DHCP agent", "binary": "bench", "host": host, "topic": "N/A"}

    def beat():
        arguments = heartbeat.arguments(row, datetime.now(UTC), first=False)
        client.call(heartbeat.REPORT_STATE, arguments, 30)

    size = len(hosts) * GUESTS_PER_HOST // NETWORKS
    rows = [
        cost("A heartbeat", beat),
        cost(
            f"A sync of {GUESTS_PER_HOST} guests",
            lambda: inventory.fetch(client, inventory.InventoryScope(host), 30, Inventory()),
        ),
        cost(
            f"The names of {size} ports",
            lambda: port_finder.get_ports(client, {"network_id": [port[1]]}, 30),
            10,
        ),
    ]
    services.sql(lab, "DELETE FROM agents WHERE host LIKE 'fleet-%';")
    listeners = 10
    return [
        *rows,
        cost(
            "A port's fanout, for each host",
            fanout_sender(client, port[0], listeners),
            200,
            listeners,
        ),
    ]


def fanout_sender(client, port_id, listeners):
    """Return a function that sends a port's fanout notification and waits for every listener."""
    received = threading.Semaphore(0)
    for _ in range(listeners):
        listener = FanoutListener(client, lambda *_: received.release())
        listener.subscribe({"Port": port_id}, 30)
    pull = {"resource_type": "Port", "version": None, "filter_kwargs": {"id": [port_id]}}
    objects = client.call(BULK_PULL, pull, 30)
    topic = f"neutron-vo-Port-{objects[0]['versioned_object.version']}"
    target = oslo_messaging.Target(topic=topic, version="1.1", fanout=True)
    sender = oslo_messaging.get_rpc_client(client.transport, target)

    def send():
        sender.cast({}, "push", resource_list=objects, event_type="updated")
        for _ in range(listeners):
            assert received.acquire(timeout=30)

    return send


def measure(lab, count, outage):
    hosts, client = populate(lab, count), connect(lab)
    return storm(lab, hosts, client, outage), costs(lab, hosts, client)
