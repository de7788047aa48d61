"""Many host-mode agents in one process: their real sync and heartbeat code, without devices.

Run as a program by `cloud`. It prints its counts as a line of JSON each second.
"""

import asyncio
import collections
import functools
import json
import logging
import socket
import sys
import threading
import time
from pathlib import Path

from metadata_proxy.agents.compute import agent, taps
from metadata_proxy.agents.compute import settings as host_settings
from metadata_proxy.agents.compute.guest_table import GuestTable
from metadata_proxy.agents.compute.table_updater import TableUpdater
from metadata_proxy.config.settings import load
from metadata_proxy.http.routes import json_reply
from metadata_proxy.http.server import HttpServer
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.network import Network
from metadata_proxy.model.port import FixedIp, Port
from metadata_proxy.monitoring.health import status
from metadata_proxy.runtime import backoff
from metadata_proxy.runtime.thread_group import ThreadGroup
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.inventory import InventoryScope
from metadata_proxy.sources.neutron.source import NeutronSource
from reporter.heartbeat import Heartbeat

# Each agent has at most two calls outstanding, and an RpcClient allows 48.
AGENTS_PER_CLIENT = 20

COUNTS, THREADS = collections.Counter(), ThreadGroup()


class Counting(RpcClient):
    def call(self, method, *arguments):
        kind = "heartbeats" if method.name == "report_state" else "calls"
        COUNTS[kind] += 1
        try:
            return super().call(method, *arguments)
        except Unavailable:
            COUNTS["failed"] += 1
            raise

    def overdue_seconds(self):
        return 0  # One agent's blocked call must not stop others on this RpcClient.


class Host:
    """An agent after a power cut: its ports are on disk, and its taps are new and unconfirmed."""

    def __init__(self, name, ports, client, settings, folder):
        own = host_settings.parse(settings.conf)
        self.name, self._accepted_at = name, None
        self.guest_table = GuestTable(own, lambda: None, local_metadata=True)
        saved = {
            key: Port(key, network, mac, (FixedIp("", address),), "compute:nova")
            for key, network, mac, address in ports
        }
        networks = {port.network_id: Network(port.network_id, ()) for port in saved.values()}
        present = frozenset(taps.Tap(taps.name_for(key), n) for n, key in enumerate(saved, 1))
        self.guest_table.restore(present, Inventory(saved, networks), {})
        self.source = NeutronSource(
            client, InventoryScope(name), own.timing, THREADS, hints=own.fanout_hints
        )
        self.updater = TableUpdater(self.source, self.guest_table, lambda: None, lambda *_: None)
        (folder := folder / name).mkdir()
        listener = socket.create_server(str(folder / status.SOCKET), family=socket.AF_UNIX)
        self.http_listener = status.http_listener(
            listener, {"GET /state": self._state, "POST /reported": self._took}
        )
        self.heartbeat = Heartbeat(
            "dhcp", folder, settings.report_interval, client, own.timing.spread
        )

    def _state(self, _):
        row = {"agent_type": "Host DHCP agent", "binary": "neutron-dhcp-agent", "host": self.name}
        age = self._accepted_at and time.monotonic() - self._accepted_at
        return json_reply(
            {"agent_state": row | agent.description(self.guest_table), "heartbeat_age": age}
        )

    def _took(self, request):
        self._accepted_at = time.monotonic()
        COUNTS[request.json_body["reply"]] += 1
        self.source.on_heartbeat(request.json_body["reply"])
        return json_reply({})


async def serve(hosts):
    await HttpServer([host.http_listener for host in hosts]).open()
    print("ready", flush=True)
    await asyncio.to_thread(sys.stdin.readline)
    for host in hosts:
        host.updater.start()
        THREADS.start("heartbeat", functools.partial(host.heartbeat.run, threading.Event()))
    # Ends with its parent: printing to a closed pipe raises.
    while not (liveness_error := THREADS.liveness_error()):
        now = {
            "converged": sum(host.guest_table.is_complete() for host in hosts),
            "failing": sum(bool(host.source.status().last_error) for host in hosts),
        }
        print(json.dumps({**COUNTS, **now}), flush=True)
        await asyncio.sleep(1)
    sys.exit(liveness_error)


def main():
    plan = json.loads(Path(sys.argv[1]).read_text())
    logging.disable()
    if plan["control"]:
        backoff.back_off = lambda failures, first, ceiling: 0
    hosts = []
    for number, (name, ports) in enumerate(plan["hosts"].items()):
        if number % AGENTS_PER_CLIENT == 0:
            settings = load(sys.argv[2:], "metadata-proxy")
            client = Counting(settings.conf, name)
        hosts.append(Host(name, ports, client, settings, Path(sys.argv[1]).parent))
    asyncio.run(serve(hosts))


if __name__ == "__main__":
    main()
