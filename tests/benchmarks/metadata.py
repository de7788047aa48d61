"""Metadata requests a second: ours, the stock agent and a bare haproxy, in turns, in one lab."""

import argparse
import collections
import contextlib
import functools
import os
import statistics
import sys
from dataclasses import dataclass

from tests.benchmarks import load
from tests.lab import config, control, processes, seed, services
from tests.lab.layout import Lab, LabError
from tests.support import guest as guests
from tests.support import wait
from tests.support.agent import Agent

GUESTS = 50
SPREAD_NETWORKS = 25
TARGET_CASE, TARGET_RATIO = "by network, 1 network", 10
COLUMNS = (
    "Case",
    "Proxy",
    "Requests/s",
    "Range",
    "To stock",
    "p99 ms",
    "Neutron CPU ms",
    "PSS MiB",
    "Failed",
)


@dataclass(frozen=True)
class Sample:
    result: load.Result
    neutron_cpu: float
    pss_mib: float

    @property
    def rate(self):
        return self.result.statuses["200"] / self.result.seconds


def agent_options(lab, workers):
    return {"nova_metadata_port": lab.port("fake-nova"), "metadata_workers": workers}


@contextlib.contextmanager
def ours(lab):
    overrides = config.write_ini(lab.etc / "benchmark.ini", agent_options(lab, 1))
    files = services.config_args(lab, "neutron.conf", "metadata_agent.ini", overrides.name)
    with Agent(*files, f"--log-file={lab.log / 'metadata-proxy.log'}") as agent:
        yield lab.metadata_socket, agent.pid
        agent.stop()


@contextlib.contextmanager
def stock(lab, workers):
    try:
        services.restart_stock(lab, "stock-metadata", agent_options(lab, workers))
        yield lab.metadata_socket, services.pid_of(lab, "stock-metadata")
    finally:
        services.stop(lab, "stock-metadata")


@contextlib.contextmanager
def haproxy(lab):
    yield lab.passthrough_socket, services.pid_of(lab, "fake-nova")


PROXIES = {
    "ours": ours,
    "stock": functools.partial(stock, workers=1),
    # The stock agent's workers are threads, so one worker means one request at a time.
    "stock, 16 threads": functools.partial(stock, workers=16),
    "bare haproxy": haproxy,
}


def seed_cases(lab):
    """For each case, the request that each of its guests repeats."""
    fleets = {
        "1 network": seed.seed(lab, 1, GUESTS),
        f"{SPREAD_NETWORKS} networks": seed.seed(lab, SPREAD_NETWORKS, GUESTS // SPREAD_NETWORKS),
    }
    return {
        f"by {by}, {spread}": [guests.request(guest.ip, **guest.via(by)) for guest in fleet]
        for spread, fleet in fleets.items()
        for by in ("network", "router")
    }


def sample(lab, socket_path, leader, requests, seconds):
    wait.until(lambda: guests.send(socket_path, requests[0]).status == 200, 60, "a first answer")
    load.run(socket_path, requests[:8], 0.3)  # Warms up connections and Neutron's query cache.
    neutron = services.pid_of(lab, "neutron-rpc")
    before = processes.cpu_seconds(neutron)
    result = load.run(socket_path, requests, seconds)
    return Sample(result, processes.cpu_seconds(neutron) - before, processes.pss_mib(leader))


def measure(lab, cases, rounds, seconds):
    samples = collections.defaultdict(list)
    for number in range(1, rounds + 1):
        for name, proxy in PROXIES.items():
            print(f"round {number}: {name}, load {os.getloadavg()[0]:.1f}", file=sys.stderr)
            with proxy(lab) as (socket_path, leader):
                for case, requests in cases.items():
                    samples[case, name].append(sample(lab, socket_path, leader, requests, seconds))
    return samples


def median_rate(samples):
    return statistics.median(sample.rate for sample in samples)


def failures(samples):
    statuses = sum((sample.result.statuses for sample in samples), collections.Counter())
    return {status: count for status, count in statuses.items() if status != "200"}


def figures(samples, baseline):
    rates = [sample.rate for sample in samples]
    latencies = sorted(latency for sample in samples for latency in sample.result.latencies)
    return (
        f"{median_rate(samples):,.0f}",
        f"{min(rates):,.0f} to {max(rates):,.0f}",
        f"{median_rate(samples) / median_rate(baseline):.1f}",
        f"{latencies[len(latencies) * 99 // 100] * 1000:,.0f}",
        f"{sum(sample.neutron_cpu for sample in samples) * 1000 / len(latencies):.2f}",
        f"{max(sample.pss_mib for sample in samples):.0f}",
        ", ".join(f"{status}: {count}" for status, count in failures(samples).items()) or "0",
    )


def print_table(rows):
    widths = [max(map(len, column)) for column in zip(COLUMNS, *rows, strict=True)]
    for row in (COLUMNS, ["-" * width for width in widths], *rows):
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks.metadata", description=__doc__
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5, help="of load in each sample")
    args = parser.parse_args()
    if args.rounds < 1 or args.seconds < 1:
        parser.error("--rounds and --seconds must be at least 1")
    try:
        with control.fresh(Lab.from_environment()) as lab:
            cases = seed_cases(lab)
            samples = measure(lab, cases, args.rounds, args.seconds)
    except LabError as error:
        return str(error)
    print_table(
        [
            (case, name, *figures(samples[case, name], samples[case, "stock"]))
            for case in cases
            for name in PROXIES
        ]
    )
    ratio = median_rate(samples[TARGET_CASE, "ours"]) / median_rate(samples[TARGET_CASE, "stock"])
    met = ratio >= TARGET_RATIO and not any(failures(samples[case, "ours"]) for case in cases)
    print(
        f"\nTarget, {TARGET_RATIO} times stock {TARGET_CASE} and no failed request:",
        "met" if met else "missed",
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
