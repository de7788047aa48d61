"""Metadata benchmarks of our agent, the stock agent and a bare haproxy, in one lab."""

import collections
import contextlib
import functools
import itertools
import re
import statistics
import time
from dataclasses import dataclass

from tests.benchmarks import load, proxies, report
from tests.lab import processes, seed, services
from tests.support import guest as guests
from tests.support import wait

GUESTS = 50
CACHE = {"identity_cache_seconds": 2}
MEMORY_MIB = 180
NOVA_CACHE_SECONDS = 15
POOLS = ((1, 16), (1, 128), (1, 256), (2, 128), (4, 128))
POOL_COLUMNS = ("Workers", "Threads", "Requests/s", "With the cache", "Memory (PSS MiB)")
_DOCUMENTS = ("meta_data.json", "user_data", "vendor_data.json", "vendor_data2.json")
_EC2 = """/ ami-id ami-launch-index ami-manifest-path block-device-mapping/ block-device-mapping/ami
    block-device-mapping/root hostname instance-action instance-id instance-type local-hostname
    local-ipv4 placement/ placement/availability-zone public-hostname public-ipv4 public-keys/
    public-keys/0/openssh-key reservation-id security-groups"""
# What cloud-init's OpenStack reader asks for, in its order.
BOOT = [
    "/openstack",
    "/openstack",
    *(f"/openstack/2018-08-27/{name}" for name in (*_DOCUMENTS, "network_data.json")),
    *(f"/latest/meta-data/{name.lstrip('/')}" for name in _EC2.split()),
]


@dataclass(frozen=True)
class Sample:
    result: load.Result
    neutron_seconds: float
    pss_mib: float


def sample(lab, running, fleet, by, seconds=None):
    """One request repeated for `seconds`, or else one boot of each guest."""
    clients = [
        running.client(guest, by, [guests.META_DATA] if seconds else BOOT) for guest in fleet
    ]
    others = fleet_of(lab)[-4:]
    first = running.client(others[0], by, [guests.META_DATA])
    wait.until(lambda: not load.run([first]).failed, 60, "a first answer", interval=0.2)
    # Warms up connections and Neutron's query cache, and lets our cache start listening.
    load.run([running.client(guest, by, ["/openstack"]) for guest in others], 1)
    if not seconds and len(fleet) > 1:
        time.sleep(NOVA_CACHE_SECONDS)  # Nova must not know a guest that boots.
    neutron = services.pid_of(lab, "neutron-rpc")
    before = processes.cpu_seconds(neutron)
    result = load.run(clients, seconds)
    return Sample(
        result, processes.cpu_seconds(neutron) - before, processes.pss_mib(running.leader)
    )


@contextlib.contextmanager
def novas_usual_cache(lab):
    """Use Nova's default cache time. The lab's would expire before many guests are served once."""

    def restart_with(text):
        path.write_text(text)
        services.stop(lab, "nova")
        services.start(lab, "nova")

    before = (path := lab.etc / "nova.conf").read_text()
    restart_with(re.sub("metadata_cache_expiration.*", "", before))
    try:
        yield
    finally:
        restart_with(before)


def fleet_of(lab):
    return seed.inventory(lab)[1][:GUESTS] or seed.seed(lab, 1, GUESTS, hosts=1)


def rates(lab, rounds, seconds):
    fleet, both = fleet_of(lab), ("network", "router")
    contenders = {
        "stock": (proxies.stock, both),
        "ours": (proxies.ours, both),
        "cached": (functools.partial(proxies.ours, **CACHE), both[:1]),
        "host": (functools.partial(proxies.on_host, fleet=fleet), both[:1]),
        "two": (functools.partial(proxies.ours, workers=2), both[:1]),
        "threads": (functools.partial(proxies.stock, workers=16), both[:1]),
        "haproxy": (proxies.haproxy, both[:1]),
    }
    samples = collections.defaultdict(list)
    for number in range(rounds):
        for name, (proxy, ways) in contenders.items():
            report.progress(f"metadata, round {number + 1}: {name}")
            with proxy(lab) as running:
                for by in ways:
                    samples[name, by].append(sample(lab, running, fleet, by, seconds))

    def row(title, name, by="network", times=None):
        figures = ([each.result.rate for each in samples[key, by]] for key in ("stock", name))
        failed = any(each.result.failed for each in samples[name, by])
        return report.compare(f"{title} (requests/s)", *figures, at_least=times, flawed=failed)

    def neutron_ms(name):
        return [
            1000 * s.neutron_seconds / len(s.result.latencies) for s in samples[name, "network"]
        ]

    def memory(name):
        return [each.pss_mib for each in samples[name, "network"]]

    def share(title, name):
        ours, limit = (
            statistics.median(each.result.rate for each in samples[key, "network"])
            for key in (name, "haproxy")
        )
        return f"{title}, as a share of haproxy's rate", "", f"{ours / limit:.1%}", "", "", "", ""

    return [
        row("By network", "ours", times=10),
        row("By router", "ours", "router", times=15),
        row("With the cache", "cached", times=40),
        row("Host mode", "host", times=40),
        row("By network, two workers", "two"),
        row("Stock with 16 threads, in place of ours", "threads"),
        row("Bare haproxy, in place of ours", "haproxy"),
        share("One worker", "ours"),
        share("One worker with the cache", "cached"),
        report.compare("Neutron's CPU per request (ms)", neutron_ms("stock"), neutron_ms("ours")),
        report.compare("The same in host mode", neutron_ms("stock"), neutron_ms("host")),
        report.compare("Memory, two workers (PSS MiB)", memory("stock"), memory("two")),
    ]


def boots(lab, rounds):
    """With the real Nova. Stock takes a minute over 50 boots, so those are run once."""
    fleet = fleet_of(lab)
    contenders = {
        "stock": proxies.stock,
        "ours": proxies.ours,
        "cached": functools.partial(proxies.ours, **CACHE),
        "no proxy": proxies.none,
    }
    one, many = collections.defaultdict(list), {}
    unknown_to_nova = itertools.cycle(fleet[:-4])
    with novas_usual_cache(lab):
        for name, proxy in contenders.items():
            report.progress(f"boots: {name}")
            with proxy(lab, nova="nova") as running:
                alone = itertools.islice(unknown_to_nova, rounds)
                one[name] = [sample(lab, running, [guest], "router") for guest in alone]
                many[name] = sample(lab, running, fleet, "router")
            time.sleep(NOVA_CACHE_SECONDS)

    def single(title, name, share):
        seconds = ([each.result.seconds for each in one[key]] for key in ("stock", name))
        failed = any(each.result.failed for each in one[name])
        return report.compare(title, *seconds, at_most=share, flawed=failed)

    def crowd(title, name, figure, share=None):
        figures = ([figure(many[key])] for key in ("stock", name))
        return report.compare(title, *figures, at_most=share, flawed=many[name].result.failed)

    def failures(*names):
        return (many[name].result.failed for name in names)

    return [
        single("One boot (s)", "ours", 1),
        single("One boot, with the cache (s)", "cached", 0.2),
        single("One boot, straight to Nova (s)", "no proxy", None),
        crowd(f"{GUESTS} boots at once (s)", "ours", lambda s: s.result.seconds, 0.2),
        crowd("Neutron's RPC CPU for those (s)", "ours", lambda s: s.neutron_seconds, 0.1),
        ("Failed requests among those", *failures("stock", "ours"), "", "", "", ""),
        crowd(f"{GUESTS} boots, with the cache (s)", "cached", lambda s: s.result.seconds),
        crowd(f"{GUESTS} boots, straight to Nova (s)", "no proxy", lambda s: s.result.seconds),
    ]


def pools(lab, rounds, seconds):
    """Rows of POOL_COLUMNS, from which the default counts are chosen."""
    fleet, rows = fleet_of(lab), []
    for workers, threads in POOLS:
        report.progress(f"{workers} workers of {threads} threads")
        medians = []
        for options in {}, CACHE:
            with proxies.ours(lab, workers=workers, metadata_threads=threads, **options) as running:
                found = [sample(lab, running, fleet, "network", seconds) for _ in range(rounds)]
            medians.append(statistics.median(each.result.rate for each in found))
        rows.append((workers, threads, *map(report.number, (*medians, found[-1].pss_mib))))
    return rows


def soak(lab, minutes):
    """Two workers under 50 guests. Flat means that the last quarter is within 3% of the second."""
    fleet, readings, failed = fleet_of(lab), [], 0
    with proxies.ours(lab, workers=2) as running:
        for step in range(20):
            found = sample(lab, running, fleet, ("network", "router")[step % 2], minutes * 3)
            readings.append(found.pss_mib)
            failed += found.result.failed
            report.progress(f"soak, {step + 1} of 20: {found.pss_mib:.1f} MiB")
    early, late = statistics.mean(readings[5:10]), statistics.mean(readings[15:])
    met = max(readings) < MEMORY_MIB and late < 1.03 * early and not failed
    name, span = f"Memory over {minutes:g} minutes (PSS MiB)", f"{early:.0f} to {late:.0f}"
    target = f"under {MEMORY_MIB}, flat"
    return [(name, "", f"{max(readings):.0f}", span, "", target, report.verdict(met))]
