"""Thousands of host-mode agents against one Neutron: a cold start, churn, and an outage."""

import contextlib
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from metadata_proxy.config.settings import load
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron import port_finder
from metadata_proxy.sources.neutron.client import RpcClient
from tests.benchmarks import call_costs, report
from tests.benchmarks.churn import Churn
from tests.benchmarks.fleet import Fleet, populated
from tests.lab import processes, services
from tests.support import guest as guests

COLUMNS = (
    "Phase",
    "Seconds",
    "Cores busy",
    "Calls a second",
    "In the busiest 10 s",
    "Failed calls",
    "Hints received",
    "Shown dead",
    "Hosts behind at the end",
    "Slowest lookup (s)",
    "Target",
    "Verdict",
)

REPORT_INTERVAL, AGENT_DOWN_TIME, SYNC_INTERVAL = 30, 75, 300
HINTED_ONE_IN = 10
LOOKUP_SECONDS = 2
# A retry storm is this many times the calls of the busiest 10 s of steady churn.
STORM = 2
STEADY_SECONDS = 45
# The time that a heartbeat or a change may take to get through, once it has been sent.
DELIVERY_SECONDS = 5
CALM = "No call fails, no host is dead or behind, lookups under 2 s"


def connect(lab):
    conf = load([f"--config-file={lab.neutron_conf}"], "metadata-proxy").conf
    return RpcClient(conf, "benchmark")


class Phase:
    """Samples the fleet each second until `done()`, and looks up a guest twice a second."""

    def __init__(self, run, name, done, *, lookups=True):
        report.progress(f"cloud: {name}")
        self.name, self.dead = name, 0
        began, cpu, samples = time.monotonic(), run.cpu_seconds(), []
        with guests.Load(run.lookup, threads=int(lookups), pause=0.5, limit=math.inf) as load:
            while True:
                samples.append((time.monotonic(), run.fleet.counts()))
                self.dead = max(self.dead, run.silent_for(run.down_time))
                if done():
                    break
                time.sleep(1)
            self.seconds = time.monotonic() - began
        self.cores = (run.cpu_seconds() - cpu) / self.seconds
        self.counts, self.behind = samples[-1][1] - samples[0][1], samples[-1][1]["behind"]
        self.slowest = max(load.outcomes, default=None)
        calls = [(at, counts["calls"] + counts["heartbeats"]) for at, counts in samples]
        self.rate = (calls[-1][1] - calls[0][1]) / self.seconds
        self.peak = max(
            (later - earlier) / max(10, end - start)
            for (start, earlier), (end, later) in zip(calls, calls[10:] or calls[-1:], strict=False)
        )
        report.progress(f"cloud: {self.row('', True)[1:-2]}")

    def is_calm(self):
        return not (self.counts["failed"] or self.dead or self.behind) and self.is_quick()

    def is_quick(self):
        return self.slowest < LOOKUP_SECONDS

    def row(self, target, met):
        return (
            self.name,
            f"{self.seconds:.0f}",
            f"{self.cores:.1f}",
            *(f"{each:,.0f}" for each in (self.rate, self.peak)),
            *(f"{self.counts[each]:,}" for each in ("failed", "hints")),
            self.dead,
            self.behind,
            "" if self.slowest is None else f"{self.slowest:.1f}",
            target,
            report.verdict(met),
        )


class CloudRun:
    """One run of a fleet whose intervals are `factor` times their defaults."""

    def __init__(self, lab, client, networks, hosts, factor, spread):
        self._lab, self._client, self._networks = lab, client, networks
        self._interval, self.down_time = REPORT_INTERVAL * factor, AGENT_DOWN_TIME * factor
        self._spread = spread
        options = {
            "dhcp_mode": "host",
            "host_start_spread": self._spread,
            "host_sync_interval": SYNC_INTERVAL * factor,
            "agent.report_interval": self._interval,
        }
        self.fleet = Fleet(lab, hosts, list(hosts)[::HINTED_ONE_IN], options)
        self._ports = [port for ports in hosts.values() for port in ports]

    def lookup(self):
        """Look up a random guest as a metadata worker does, and return the seconds that it took."""
        port, began = random.choice(self._ports), time.monotonic()
        filters = {"network_id": [port.network_id], "fixed_ips": {"ip_address": [port.address]}}
        with contextlib.suppress(Unavailable):
            found = port_finder.get_ports(self._client, filters, 60)
            assert [each.id for each in found] == [port.id]
            return time.monotonic() - began
        return math.inf

    def silent_for(self, seconds):
        """Count the hosts whose last heartbeat, in Neutron's database, is older than this."""
        late = f"heartbeat_timestamp < UTC_TIMESTAMP() - INTERVAL {math.ceil(seconds)} SECOND"
        query = f"SELECT COUNT(*) FROM agents WHERE host LIKE 'fleet-%' AND {late};"
        return int(services.sql(self._lab, query))

    def cpu_seconds(self):
        leaders = filter(None, (services.pid_of(self._lab, name) for name in services.CORE))
        hosts = (sum(psutil.Process(pid).cpu_times()[:2]) for pid in self.fleet.pids())
        return sum(map(processes.cpu_seconds, leaders)) + sum(hosts)

    def is_current(self):
        counts = self.fleet.counts()
        return not (counts["behind"] or counts["failing"])

    def _cold_start(self):
        count, limit = len(self.fleet.hosts), after(self._spread + self._interval)

        def is_up():
            return self.is_current() and self.fleet.counts()["reported"] == count

        self.fleet.tell("start")
        phase = Phase(self, f"{count:,} hosts start at once", lambda: is_up() or limit())
        met = phase.is_calm() and self.fleet.counts()["reported"] == count
        return phase.row(CALM, met)

    def _caught_up(self, seconds):
        """Return a condition: the time has passed, and every change so far has reached its host."""
        passed, limit = after(seconds), after(seconds + 4 * DELIVERY_SECONDS)
        return lambda: (passed() and self.is_current()) or limit()

    def _outage(self, seconds):
        """The phase ends when Neutron answers a lookup that was sent as soon as it listened."""

        def restart():
            time.sleep(seconds)
            services.start(self._lab, "neutron-rpc")
            return self.lookup()

        services.stop(self._lab, "neutron-rpc")
        with ThreadPoolExecutor() as pool:
            first_lookup = pool.submit(restart)
            phase = Phase(self, "Neutron's RPC server is down", first_lookup.done, lookups=False)
        phase.slowest = first_lookup.result()
        return phase

    def _recovery(self):
        """Also count the hosts that have not reported within one interval of Neutron's return.

        Long intervals let a host miss the whole outage unnoticed. This count does not rest on that.
        """
        returned, seconds, silent = time.monotonic(), self._interval + DELIVERY_SECONDS, []
        caught_up = self._caught_up(seconds)

        def is_over():
            if not silent and (since := time.monotonic() - returned) > seconds:
                silent.append(self.silent_for(since))
            return silent and caught_up()

        return Phase(self, "The first interval after its return", is_over), silent[0]

    def rows(self, outage):
        self.fleet.prepare()
        cold_start = self._cold_start()
        self.fleet.tell("age")
        churn = Churn(self._lab, self.fleet, self._networks)
        with guests.Load(churn.step, threads=1, pause=0, limit=math.inf):
            steady = Phase(self, "Steady churn", self._caught_up(STEADY_SECONDS))
            down = self._outage(outage)
            back, silent = self._recovery()
        most = STORM * steady.peak
        no_storm = f"At most {most:.0f} calls a second"
        recovered = back.peak <= most and back.is_quick() and not (silent or back.behind)
        reported = f"every host reports ({silent} did not)"
        return [
            cold_start,
            steady.row(CALM, steady.is_calm()),
            down.row(no_storm, down.peak <= most),
            back.row(f"{no_storm}, lookups under 2 s, {reported}", recovered),
        ]


def after(seconds):
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def measure(lab, count, factor, spread, outage):
    """Return each table's title, columns and rows."""
    client = connect(lab)
    with populated(lab, count) as (networks, hosts), contextlib.ExitStack() as stack:
        run = CloudRun(lab, client, networks, hosts, factor, spread)
        report.progress("cloud: costs")
        costs = call_costs.measure(lab, client, hosts)
        report.progress(f"cloud: {costs}")
        stack.callback(services.restart_neutron, lab)
        services.restart_neutron(lab, {"agent_down_time": run.down_time})
        port_finder.ping_with_lookup(client, 60)  # A new server's first call is slow.
        with run.fleet:
            rows = run.rows(outage)
    return [
        (f"A large cloud, with intervals {factor} times as long", COLUMNS, rows),
        ("Costs", call_costs.COLUMNS, costs),
    ]
