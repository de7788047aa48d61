"""Metadata benchmarks of our agent, the stock agent and a bare haproxy, in one lab."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from metadata_proxy.protocols.metadata import access_log
from tests.benchmarks import load, proxies, report
from tests.lab import processes, seed, services
from tests.support import guest as guests
from tests.support import wait
from tests.support.earlier_release import COMMIT

GUESTS = 50
CACHE = {"identity_cache_seconds": 2}
MEMORY_MIB = 180
# Fitted slopes below this are noise. It is a tenth of the growth that f97b4b4 was found to have.
SLOPE_NOISE_MIB_A_MINUTE = 0.02
SOAK_STEPS = 40
NOVA_CACHE_SECONDS = 15
RATE_COLUMNS = (*report.COLUMNS[:5], COMMIT, *report.COLUMNS[5:])
SHARE_COLUMNS = ("Measure", "Bare haproxy", "Ours", "Our range", "Share", *RATE_COLUMNS[5:])
SOAK_COLUMNS = ("Measure", "Ours", COMMIT, "Target", "Verdict")
POOLS = ((1, 16), (1, 128), (1, 256), (2, 128), (4, 128))
POOL_COLUMNS = ("Workers", "Requests at once", "Requests/s", "With the cache", "Memory (PSS MiB)")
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
_WARM_UP_REQUESTS = 8
# A guest stops here, within the burst of its access log limit, so that every request is logged.
LOGGED_REQUESTS = 10 * len(BOOT)
assert LOGGED_REQUESTS + 2 * _WARM_UP_REQUESTS + 2 <= access_log.LINES_PER_GUEST


@dataclass(frozen=True)
class Sample:
    result: load.Result
    neutron_seconds: float
    pss_mib: float
    cpu_seconds: float  # Of all the proxy's processes, including its log writer.
    unlogged: int

    @property
    def is_flawed(self):
        return bool(self.result.failed or self.unlogged)


def sample(lab, running, fleet, by, seconds=None, limit=None):
    """Each guest boots once, or else again and again for `seconds` or `limit` requests.

    With a `limit`, the time runs until the last request's line is in the access log.
    """
    clients = [running.client(guest, by, BOOT) for guest in fleet]
    others = fleet_of(lab)[-4:]
    first = running.client(others[0], by, [guests.META_DATA])
    wait.until(lambda: not load.run([first]).failed, 60, "a first answer", interval=0.2)
    # Warms up connections and Neutron's query cache, and lets our cache start listening.
    load.run([running.client(guest, by, ["/openstack"]) for guest in others], 1, _WARM_UP_REQUESTS)
    # Nova must not know a guest that boots.
    time.sleep(NOVA_CACHE_SECONDS if not seconds and len(fleet) > 1 else 1)
    sessions = services.pid_of(lab, "neutron-rpc"), running.leader
    log_size = running.log.stat().st_size if running.log else 0
    before = [*map(processes.cpu_seconds, sessions)]
    result, unlogged = load.run(clients, seconds, limit), 0
    if limit and running.log:
        unlogged, waited = await_lines(running.log, log_size, len(result.latencies))
        result = dataclasses.replace(result, seconds=result.seconds + waited)
    neutron, proxy = (processes.cpu_seconds(s) - b for s, b in zip(sessions, before, strict=True))
    return Sample(result, neutron, processes.pss_mib(running.leader), proxy, unlogged)


def await_lines(log, offset, wanted):
    """Return how many of the access log's lines never came, and how long the last one took."""
    began = last_at = time.monotonic()
    with open(log, "rb") as file:
        file.seek(offset)
        text = b""
        while wanted > 0 and time.monotonic() < last_at + 2:
            now = time.monotonic()
            lines, _, text = (text + file.read()).rpartition(b"\n")
            if count := lines.count(f" {access_log.LOG.name} ".encode()):
                wanted, last_at = wanted - count, now
            time.sleep(0.005)
    return wanted, last_at - began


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
    """Return the rows of RATE_COLUMNS and those of SHARE_COLUMNS."""
    fleet, both = fleet_of(lab), ("network", "router")
    contenders = {"stock": (proxies.stock, both)}
    for name, proxy, ways in [
        ("ours", proxies.ours, both),
        ("cached", functools.partial(proxies.ours, **CACHE), both[:1]),
        ("host", functools.partial(proxies.on_host, fleet=fleet), both[:1]),
    ]:
        contenders[name] = proxy, ways
        contenders[f"{name} at {COMMIT}"] = functools.partial(proxy, commit=COMMIT), ways
    contenders |= {
        "two": (functools.partial(proxies.ours, workers=2), both[:1]),
        "threads": (functools.partial(proxies.stock, workers=16), both[:1]),
        "haproxy": (proxies.haproxy, both[:1]),
    }
    samples = collections.defaultdict(list)
    for number in range(rounds):
        for name, (proxy, ways) in contenders.items():
            report.progress(f"metadata, round {number + 1}: {name}")
            with proxy(lab) as running:
                limit = LOGGED_REQUESTS // len(ways) if running.log else None
                for by in ways:
                    samples[name, by].append(sample(lab, running, fleet, by, seconds, limit))

    def rate(each):
        return each.result.rate

    def neutron_ms(each):
        return 1000 * each.neutron_seconds / len(each.result.latencies)

    def proxy_ms(each):
        return 1000 * each.cpu_seconds / len(each.result.latencies)

    def memory(each):
        return each.pss_mib

    def row(title, name, by="network", times=None, figure=rate, base="stock"):
        theirs, ours, earlier = (
            [*map(figure, samples[key, by])] for key in (base, name, f"{name} at {COMMIT}")
        )
        flawed = any(each.is_flawed for each in samples[name, by])
        cells = report.compare(title, theirs, ours, at_least=times, flawed=flawed)
        return *cells[:5], report.number(statistics.median(earlier)) if earlier else "", *cells[5:]

    def share(title, name, target=None):
        cells = row(f"{title} (requests/s)", name, times=target, base="haproxy")
        limit, ours, earlier = (
            statistics.median(map(rate, samples[key, "network"]))
            for key in ("haproxy", name, f"{name} at {COMMIT}")
        )
        shares = f"{ours / limit:.1%}", f"{earlier / limit:.1%}"
        return *cells[:4], *shares, f"{target:.0%}" if target else "", cells[-1]

    def unlogged(*names):
        return sum(s.unlogged for (name, _), each in samples.items() if name in names for s in each)

    names = "ours", "cached", "host"
    missing = unlogged(*names, "two"), unlogged(*(f"{name} at {COMMIT}" for name in names))
    verdict = report.verdict(not missing[0])
    return [
        row("By network (requests/s)", "ours", times=17),
        row("By router (requests/s)", "ours", "router", times=22),
        row("With the cache (requests/s)", "cached", times=40),
        row("Host mode (requests/s)", "host", times=40),
        row("By network, two workers (requests/s)", "two"),
        row("Stock with 16 threads, in place of ours (requests/s)", "threads"),
        ("Requests with no line in the access log", "", missing[0], "", "", missing[1], 0, verdict),
        row("The agent's CPU per request (ms)", "ours", figure=proxy_ms),
        row("The agent's CPU per request, with the cache (ms)", "cached", figure=proxy_ms),
        row("The agent's CPU per request, in host mode (ms)", "host", figure=proxy_ms),
        row("Neutron's CPU per request (ms)", "ours", figure=neutron_ms),
        row("Neutron's CPU per request, in host mode (ms)", "host", figure=neutron_ms),
        row("Memory, two workers (PSS MiB)", "two", figure=memory),
    ], [
        share("Host mode", "host", 0.15),
        share("With the cache", "cached", 0.15),
        share("With a lookup, by network", "ours"),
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
    for workers, at_once in POOLS:
        report.progress(f"{workers} workers, each with {at_once} requests at once")
        medians = []
        for options in {}, CACHE:
            found = []
            for _ in range(rounds):  # A new agent has a new limit on its access log.
                with proxies.ours(lab, workers=workers, metadata_threads=at_once, **options) as run:
                    found.append(sample(lab, run, fleet, "network", seconds, LOGGED_REQUESTS))
            medians.append(statistics.median(each.result.rate for each in found))
        rows.append((workers, at_once, *map(report.number, (*medians, found[-1].pss_mib))))
    return rows


def data_mib(leader):
    """A session's PSS without the pages of files, whose share varies as other programs run."""
    texts = [Path(f"/proc/{p.pid}/smaps_rollup").read_text() for p in processes.session(leader)]
    return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", "".join(texts)))) / 1024


def soak(lab, minutes):
    """Rows of SOAK_COLUMNS. Both releases run at once, each with two workers and 50 guests."""
    fleet, times, readings, failed = fleet_of(lab), [], ([], []), 0
    peaks = [0, 0]
    with (
        proxies.ours(lab, workers=2) as ours,
        proxies.ours(lab, workers=2, commit=COMMIT) as earlier,
        ThreadPoolExecutor(2) as pool,
    ):
        for running in ours, earlier:
            sample(lab, running, fleet[:1], "network")  # Waits until it serves.
        began = time.monotonic()
        for step in range(SOAK_STEPS):
            by = ("network", "router")[step % 2]
            loads = [[each.client(guest, by, BOOT) for guest in fleet] for each in (ours, earlier)]
            results = list(pool.map(load.run, loads, [60 * minutes / SOAK_STEPS] * 2))
            failed += results[0].failed
            times.append((time.monotonic() - began) / 60)
            for number, running in enumerate((ours, earlier)):
                peaks[number] = max(peaks[number], processes.pss_mib(running.leader))
                readings[number].append(data_mib(running.leader))
            sizes = " and ".join(f"{each[-1]:.2f}" for each in readings)
            report.progress(f"soak, {step + 1} of {SOAK_STEPS}: {sizes} MiB of data")
    half = SOAK_STEPS // 2
    slopes = [statistics.linear_regression(times[half:], each[half:]).slope for each in readings]
    return [
        (
            f"Most memory in {minutes:g} minutes (PSS MiB)",
            *(f"{peak:.0f}" for peak in peaks),
            f"under {MEMORY_MIB}",
            report.verdict(peaks[0] < MEMORY_MIB and not failed),
        ),
        (
            "Growth over the last half (MiB a minute)",
            *(f"{slope:.3f}" for slope in slopes),
            f"none: under {SLOPE_NOISE_MIB_A_MINUTE}",
            report.verdict(slopes[0] < SLOPE_NOISE_MIB_A_MINUTE and not failed),
        ),
    ]
