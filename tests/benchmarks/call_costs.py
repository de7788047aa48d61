"""The CPU time of each call and message of host mode, from which docs/sizing.md is calculated."""

import contextlib
import functools
import threading
import time
from datetime import UTC, datetime

import oslo_messaging

from metadata_proxy.model.inventory import Inventory
from metadata_proxy.sources.neutron import inventory, port_finder
from metadata_proxy.sources.neutron.fanout import BULK_PULL, FanoutListener
from metadata_proxy.sources.neutron.inventory import InventoryScope
from reporter import heartbeat
from tests.lab import processes, services

COLUMNS = ("Work (ms of CPU)", "Neutron", "Its database", "The broker", "The host")

_LISTENERS = 100
_BIG_HOST = "fleet-big"


def cost(lab, name, work, times=30, each=1):
    def used():
        leaders = (services.pid_of(lab, n) for n in ("neutron-rpc", "mariadb", "rabbitmq"))
        return list(map(processes.cpu_seconds, leaders))

    work()
    servers, own = used(), time.process_time()
    for _ in range(times):
        work()
    own = time.process_time() - own
    spent = [*(now - was for now, was in zip(used(), servers, strict=True)), own]
    figures = (1000 * seconds / times / each for seconds in spent)
    return name, *(f"{figure:.2g}" if figure < 10 else f"{figure:.0f}" for figure in figures)


@contextlib.contextmanager
def changed(lab, statement, undo):
    services.sql(lab, statement)
    try:
        yield
    finally:
        services.sql(lab, undo)


@contextlib.contextmanager
def fanout_sender(client, port_id):
    """Yield a function that sends a port's fanout notification and waits for every listener."""
    received = threading.Semaphore(0)
    listeners = [FanoutListener(client, lambda _: received.release()) for _ in range(_LISTENERS)]
    pull = {"resource_type": "Port", "version": None, "filter_kwargs": {"id": [port_id]}}
    objects = client.call(BULK_PULL, pull, 30)
    topic = f"neutron-vo-Port-{objects[0]['versioned_object.version']}"
    target = oslo_messaging.Target(topic=topic, version="1.1", fanout=True)
    sender = oslo_messaging.get_rpc_client(client.transport, target)

    def send():
        sender.cast({}, "push", resource_list=objects, event_type="updated")
        for _ in listeners:
            assert received.acquire(timeout=30)

    try:
        for listener in listeners:
            listener.subscribe({"Port": port_id}, 30)
        yield send
    finally:
        closing = [threading.Thread(target=listener.close) for listener in listeners]
        for step in threading.Thread.start, threading.Thread.join:
            list(map(step, closing))


def measure(lab, client, hosts):
    names, row = list(hosts), functools.partial(cost, lab)
    host, port, total = names[0], hosts[names[0]][0], sum(map(len, hosts.values()))
    state = {"agent_type": "Host DHCP agent", "binary": "b", "host": _BIG_HOST, "topic": "N/A"}

    def beat():
        arguments = heartbeat.arguments(state, datetime.now(UTC), first=False)
        client.call(heartbeat.REPORT_STATE, arguments, 30)

    def sync(name=host):
        return inventory.fetch(client, InventoryScope(name), 60, Inventory())

    def check(known):
        assert not inventory.has_changed(client, InventoryScope(host), 60, known, [port.id])

    def fetch_names():
        return port_finder.get_ports(client, {"network_id": [port.network_id]}, 60)

    rows = [
        row("A heartbeat", beat, 100),
        row("A check of one guest", functools.partial(check, sync())),
        row(f"A sync of 5 guests, among {total:,} ports", sync),
    ]
    table = "ml2_port_bindings"
    with changed(lab, f"CREATE INDEX i ON {table} (host);", f"DROP INDEX i ON {table};"):
        rows.append(row("The same, with an index on the bindings' host", sync))
    # Each of ten hosts' guests gets a second, inactive binding to one host.
    copy = f"""INSERT INTO {table} (port_id, host, vif_type, status)
        SELECT port_id, '{_BIG_HOST}', vif_type, 'INACTIVE' FROM {table}
        WHERE host IN ({", ".join(f"'{name}'" for name in names[:10])});"""
    with changed(lab, copy, f"DELETE FROM {table} WHERE host = '{_BIG_HOST}';"):
        name = f"A sync of {len(sync(_BIG_HOST).ports)} guests, among {total:,} ports"
        rows.append(row(name, lambda: sync(_BIG_HOST), 10))
    rows.append(row(f"The DNS names of {len(fetch_names())} ports", fetch_names, 10))
    with fanout_sender(client, port.id) as send:
        rows.append(row("A hint about a port, for each host", send, 50, _LISTENERS))
    services.sql(lab, f"DELETE FROM agents WHERE host = '{_BIG_HOST}';")
    return rows
