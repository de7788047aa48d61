"""The requests that host mode loses or delays in a reload and a restart, beside an earlier release.

Each request starts on schedule, whether or not earlier ones have been answered, and is sent once.
A stand-in plays systemd's part, by the settings of the shipped unit.
"""

import contextlib
import functools
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.benchmarks import report
from tests.functional.compute.dns_peers import Upstream
from tests.lab import install
from tests.lab.layout import LabError
from tests.support import compute_host, earlier_release, ordinary_user, single_requests, wait
from tests.support.agent import DHCP_WORKER, running
from tests.support.host_deployment import HostDeployment
from tests.support.service_manager import ServiceManager

EARLIER, AS_ROOT, AS_USER = earlier_release.COMMIT, "Ours, as root", "Ours, with sudo"
COLUMNS = ("Measure", EARLIER, AS_ROOT, AS_USER, "Target", "Verdict")
GUESTS, NETWORKS = 200, 10
REQUESTS_PER_SECOND = 50
# A request that has no right answer after this long counts as lost.
LOST_SECONDS = 5
# The load starts this long before an event, and outlasts the new worker's first sync.
BEFORE_SECONDS, AFTER_SECONDS = 1, 5
# The longest delay that each event may cause, in seconds.
TARGETS = {"No event": None, "Reload": 0.5, "Restart": 3}


def timed(ask, vm):
    """Return the seconds until the right answer came, or None if none did."""
    began = time.monotonic()
    try:
        ask(vm, LOST_SECONDS)
    except Exception:
        return None
    return time.monotonic() - began


def during(event, guests):
    """Call `event` while all guests send all kinds of request, and return each one's delay."""
    requests = zip(itertools.cycle(single_requests.KINDS.values()), itertools.cycle(guests))
    ended, results = threading.Event(), []

    def send(pool):
        began = time.monotonic()
        while not ended.wait(began + len(results) / REQUESTS_PER_SECOND - time.monotonic()):
            results.append(pool.submit(timed, *next(requests)))

    with ThreadPoolExecutor(2 * LOST_SECONDS * REQUESTS_PER_SECOND) as pool:
        (sender := threading.Thread(target=send, args=[pool])).start()
        try:
            time.sleep(BEFORE_SECONDS)
            event()
            time.sleep(AFTER_SECONDS)
        finally:
            ended.set()
            sender.join()
    return [each.result() for each in results]


def plug_guests(site):
    with site.neutron.quiet():
        networks = [site.network("10.0.0.0/24") for _ in range(NETWORKS)]
        ports = [
            site.port(networks[number % NETWORKS], f"10.0.0.{10 + number // NETWORKS}")
            for number in range(GUESTS)
        ]
    return [site.host.plug(port).configure() for port in ports]


def contend(site, manager, guests, arguments, rounds):
    """Start one contender, and return the delays of its requests by event."""

    def reload():
        old = site.agent.child(DHCP_WORKER)
        manager.reload()
        wait.until(lambda: not running(old), 60, "the old worker to end")

    restart = functools.partial(manager.restart, **arguments)
    events = dict(zip(TARGETS, (lambda: None, reload, restart), strict=True))
    manager.start(**arguments)
    site.wait_synced()
    site.host.wait_captured(*guests, timeout=120)
    site.wait_for_saved_claims(GUESTS)
    if None in during(lambda: None, guests):
        raise LabError("requests were lost with no reload or restart")
    delays = {name: [] for name in events}
    for name in ["No event", *["Reload", "Restart"] * rounds]:
        report.progress(f"handover: {name}")
        delays[name] += during(events[name], guests)
    manager.stop()
    return delays


def measure(rounds):
    install.apt(*compute_host.PACKAGES)
    with contextlib.ExitStack() as stack:
        site = stack.enter_context(HostDeployment())
        manager = stack.enter_context(ServiceManager(site))
        upstream = stack.enter_context(Upstream(site.host))
        guests = plug_guests(site)
        options = {"dnsmasq_dns_servers": f"127.0.0.1#{upstream.port}", "report_interval": 30}
        lean = options | {"serve_routers": False}
        contenders = {
            AS_USER: lean | ordinary_user.start_arguments(site),
            AS_ROOT: lean,
            EARLIER: options | {"prefix": stack.enter_context(earlier_release.unpacked())},
        }
        found = {}
        for name, arguments in contenders.items():
            found[name] = contend(site, manager, guests, arguments, rounds)
            # Only the first contender is not root, and a worker cannot use another user's files.
            site.host.run("chown", "-R", "root", site.folder)
    return [row for event in TARGETS for row in rows(event, found)]


def rows(event, found):
    delays = [found[name][event] for name in (EARLIER, AS_ROOT, AS_USER)]
    lost = [each.count(None) for each in delays]
    longest = [max(filter(None, each)) for each in delays]
    title, times = f"{event}: longest wait for an answer (s)", [f"{each:.2f}" for each in longest]
    if not (target := TARGETS[event]):
        return [(title, *times, "", "")]
    counts = [f"{count:,} of {len(each):,}" for count, each in zip(lost, delays, strict=True)]
    return [
        (f"{event}: requests lost", *counts, "none", report.verdict(not any(lost[1:]))),
        (title, *times, f"at most {target}", report.verdict(max(longest[1:]) <= target)),
    ]
