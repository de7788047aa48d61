"""Many host-mode agents in one process: their real sync, hint and heartbeat code, without devices.

`fleet` runs this as a program. It reads commands as lines of JSON, prints its counts as a line of
JSON each second, and ends when its input does.
"""

import collections
import functools
import gc
import json
import logging
import os
import random
import resource
import sys
import threading
import time
import traceback
from pathlib import Path

from metadata_proxy.agents.compute import agent, taps
from metadata_proxy.agents.compute import settings as host_settings
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.host_services import HostServices
from metadata_proxy.agents.compute.table_updater import TableUpdater
from metadata_proxy.config.settings import load
from metadata_proxy.http import unix
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import FixedIp, Port
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.inventory import InventoryScope
from metadata_proxy.sources.neutron.source import NeutronSource
from reporter.heartbeat import Heartbeat

# Two cores cannot keep four connections alive for each of 2,000 hosts, so hosts share them.
HOSTS_PER_CLIENT = 4

COUNTS, THREADS = collections.Counter(), ThreadGroup()


class CountingClient(RpcClient):
    def call(self, method, *arguments):
        COUNTS["heartbeats" if method.name == "report_state" else "calls"] += 1
        try:
            return super().call(method, *arguments)
        except Unavailable:
            COUNTS["failed"] += 1
            raise

    def overdue_seconds(self):
        return 0  # One host's blocked call must not stop the heartbeats of the others.


class SimulatedHost:
    """A lean host after a power cut: its ports are on disk, and its taps are unconfirmed."""

    def __init__(self, name, ports, client, settings, folder, *, hints):
        own = host_settings.parse(settings.conf)
        self.name, self._hints, self._interval = name, hints, own.timing.interval
        self._accepted_at, self._expected = None, {}
        self._table = GuestTable(HostServices(own, metadata=True), lambda: None)
        saved = {
            key: Port(key, network, mac, (FixedIp("", address),), "compute:nova")
            for key, network, mac, address in ports
        }
        networks = {port.network_id: Network(port.network_id, ()) for port in saved.values()}
        present = frozenset(taps.Tap(taps.name_for(key), n) for n, key in enumerate(saved, 1))
        self._table.restore(present, Inventory(saved, networks), {})
        self.source = NeutronSource(client, InventoryScope(name), own.timing, THREADS, hints=hints)
        self._updater = TableUpdater(self.source, self._table, self._synced, self._count_hint)
        (folder := folder / name).mkdir()
        self._heartbeat = Heartbeat(
            "dhcp", folder, settings.report_interval, client, own.timing.spread
        )

    def answer_reporter(self, post):
        """Stand in for the worker's routes GET /state and POST /reported."""
        if post:
            COUNTS["reported"] += self._accepted_at is None
            self._accepted_at = time.monotonic()
            self.source.on_heartbeat(post["reply"])
        row = {"agent_type": "Host DHCP agent", "binary": "neutron-dhcp-agent", "host": self.name}
        age = self._accepted_at and time.monotonic() - self._accepted_at
        return {"agent_state": row | agent.description(self._table), "heartbeat_age": age}

    def _synced(self):
        COUNTS["syncs"] += 1

    def _count_hint(self, *_):
        COUNTS["hints"] += 1

    def start(self):
        self._updater.start()
        THREADS.start("heartbeat", functools.partial(self._heartbeat.run, threading.Event()))

    def age(self):
        """Move the next periodic sync to a random time, as in a cloud that has run for long."""
        scheduler = self.source._scheduler
        with scheduler._changed:
            scheduler._due = min(
                scheduler._due, time.monotonic() + random.uniform(0, self._interval)
            )
            scheduler._changed.notify()

    def plug(self, port_id):
        tap = taps.Tap(taps.name_for(port_id), random.randrange(1000, 2**31))
        self._updater.taps_changed(self._table.taps | {tap})

    def unplug(self, port_id):
        self._expected.pop(port_id, None)
        name = taps.name_for(port_id)
        self._updater.taps_changed(frozenset(t for t in self._table.taps if t.name != name))

    def ask_dhcp(self, port_id):
        """Make the calls that the packet loop makes for a DHCP request."""
        self.source.sync_pending()
        self.source.check_port(port_id)

    def expect(self, port_id, revision):
        self._expected[port_id] = revision

    def is_behind(self):
        """Whether a tap lacks its port, a change has not arrived, or hints are not yet received."""
        ports = self._table.inventory.ports
        return (
            not self._table.is_complete()
            or any(key not in ports or ports[key].revision < n for key, n in self._expected.items())
            or (self._hints and not self.source._changes.is_listening())
        )


def obey(hosts):
    """Run each command: a method of SimulatedHost, the host or null for all, and its arguments."""
    try:
        for line in sys.stdin:
            method, name, *arguments = json.loads(line)
            for host in [hosts[name]] if name else hosts.values():
                getattr(host, method)(*arguments)
        for host in hosts.values():
            host.source.close()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)  # A normal exit would wait for threads that are inside oslo.messaging.


def serve(hosts):
    unix.ask = lambda path, route, timeout, post=None: hosts[path.parent.name].answer_reporter(post)
    gc.freeze()
    threading.Thread(target=obey, args=[hosts], daemon=True).start()
    while not (liveness_error := THREADS.liveness_error()):
        now = {
            "behind": sum(host.is_behind() for host in hosts.values()),
            "failing": sum(bool(host.source.status().last_error) for host in hosts.values()),
        }
        print(json.dumps({**COUNTS, **now}), flush=True)
        time.sleep(1)
    sys.exit(liveness_error)


def main():
    plan_file, *argv = sys.argv[1:]
    plan, folder = json.loads(Path(plan_file).read_text()), Path(plan_file).parent
    logging.disable()
    # Each thread that waits for the GIL wakes once per interval. With hundreds waiting, the default
    # of 5 ms leaves no CPU for the thread that holds it.
    sys.setswitchinterval(1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    settings = load(argv, "metadata-proxy")
    hosts = {}
    for number, (name, ports) in enumerate(plan["hosts"].items()):
        if number % HOSTS_PER_CLIENT == 0:
            client = CountingClient(settings.conf, name, one_sender=True)
        hints = name in plan["hinted"]
        hosts[name] = SimulatedHost(name, ports, client, settings, folder, hints=hints)
    serve(hosts)


if __name__ == "__main__":
    main()
