"""The DHCP agent's CPU, memory, restart and time to serve: ours and the stock one, in one lab."""

import collections
import contextlib
import ipaddress
import os
import signal
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import oslo_messaging
from oslo_config import cfg

from tests.benchmarks import offers, report
from tests.lab import processes, ready, seed, services
from tests.lab.dhcp_node import DhcpNode
from tests.lab.layout import LabError
from tests.support import wait

KINDS = ("stock", "ours")
BURST = 50

CPU = f"Agent CPU per new port, burst of {BURST} (ms)"
MEMORY = "Memory of all agent processes (PSS MiB)"
SYNC = "Sync after a restart, {networks} networks (s)"
RESTARTED = "dnsmasq processes that the sync restarted"
SERVED = "Cast to served, at {ports:,} ports (ms)"
RELOAD = "Of which dnsmasq's own reload (ms)"
# The most that ours may take, as a share of the stock agent's figure.
TARGETS = {CPU: 0.1, MEMORY: 0.4, SYNC: 0.2, RESTARTED: 0, SERVED: 0.2, RELOAD: None}

CROWDED = ipaddress.ip_network("10.64.0.0/16")


def settle(node):
    """Wait until the agent and Neutron have finished whatever came before."""
    leaders = node.agent.pid, services.pid_of(node.lab, "neutron-rpc")

    def idle():
        before = sum(map(processes.cpu_seconds, leaders))
        time.sleep(1)
        return sum(map(processes.cpu_seconds, leaders)) - before < 0.15

    wait.until(idle, 600, "the agent and Neutron to go idle")


def burst(node, samples, kind):
    network = node.cloud.network("10.50.0.0/24", **node.zone)
    node.wait_until_plugged(network.network_id)
    settle(node)
    found = ready.measure(node.lab, network, BURST, node.agent.pid)
    if found["never_active"]:
        raise LabError(f"{kind} left {found['never_active']} ports DOWN")
    samples[CPU, kind].append(found["cpu_ms_per_port"]["agent"])
    samples[MEMORY, kind].append(found["agent_pss_mib"])


def restart(node, samples, kind, network_ids):
    """Time a restart, from the command's start to its log line that the first sync is done."""
    before = [node.daemons(each) for each in network_ids]
    node.kill()
    began = time.monotonic()
    node.launch(kind)
    node.wait_until_synced(kind)
    samples[SYNC, kind].append(time.monotonic() - began)
    settle(node)
    kept = sum(node.daemons(each) == pids for each, pids in zip(network_ids, before, strict=True))
    samples[RESTARTED, kind].append(len(network_ids) - kept)


def mac(number):
    return f"fa:16:3f:00:{number.to_bytes(2).hex(':')}"


def insert_ports(lab, network, numbers):
    rows = [(network, "vm", mac(n), CROWDED[n]) for n in numbers]
    return seed.insert_ports(lab, rows)


@contextlib.contextmanager
def caster(node):
    """Casts as Neutron's API does, so that the clock starts exactly at the broker."""
    transport = oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), node.lab.transport_url)
    target = oslo_messaging.Target("neutron", "dhcp_agent", server=node.host)
    client = oslo_messaging.get_rpc_client(transport, target)
    try:
        client.cast({}, "port_delete_end", payload=_no_port())  # Opens the connection.
        yield lambda port: client.cast({}, "port_create_end", payload={"port": port, "priority": 5})
    finally:
        transport.cleanup()


def _no_port():
    ids = {"port_id": str(uuid.uuid4()), "network_id": str(uuid.uuid4())}
    return {**ids, "fixed_ips": [], "priority": 6}


def cast_to_offer(node, network, cast, number):
    [port_id] = insert_ports(node.lab, network, [number])
    port = node.cloud.call("GET", f"ports/{port_id}")["port"]
    wire = node.wire(network.network_id)
    settle(node)
    return offers.milliseconds_after(lambda: cast(port), wire, port, resend=0.005)


def bare_reload(node, network, port):
    """Time dnsmasq's own reload, during which it answers nobody. No agent can be quicker."""
    [pid] = node.daemons(network.network_id)
    wire = node.wire(network.network_id)
    return offers.milliseconds_after(lambda: os.kill(pid, signal.SIGHUP), wire, port, resend=60)


def measure_bursts(lab, samples, rounds):
    for _ in range(rounds):
        for kind in KINDS:
            report.progress(f"burst: {kind}")
            with DhcpNode(lab) as node:
                node.start(kind)
                burst(node, samples, kind)


def measure_restarts(lab, samples, rounds, networks):
    with DhcpNode(lab) as node, ThreadPoolExecutor(2) as pool:
        node.start()
        made = pool.map(lambda _: node.cloud.network("10.51.0.0/24", **node.zone), range(networks))
        network_ids = [network.network_id for network in made]
        for network_id in network_ids:
            node.wait_until_plugged(network_id)
        settle(node)
        for _ in range(rounds):
            for kind in KINDS:
                report.progress(f"restart: {kind}")
                restart(node, samples, kind, network_ids)


def measure_casts(lab, samples, casts, ports):
    with DhcpNode(lab) as node:
        node.start()
        network = node.cloud.network(str(CROWDED), **node.zone)
        node.wait_until_plugged(network.network_id)
        port_ids = insert_ports(lab, network, range(10, 10 + ports))
        first = node.cloud.call("GET", f"ports/{port_ids[0]}")["port"]
        numbers = iter(range(10 + ports, CROWDED.num_addresses))
        for kind in KINDS:
            report.progress(f"casts: {kind}")
            node.kill()
            node.start(kind)
            with caster(node) as cast:
                for _ in range(casts):
                    samples[SERVED, kind].append(cast_to_offer(node, network, cast, next(numbers)))
            samples[RELOAD, kind] += [bare_reload(node, network, first) for _ in range(casts)]


def row(name, samples, **sizes):
    stock, ours = (samples[name, kind] for kind in KINDS)
    return report.compare(name.format(**sizes), stock, ours, at_most=TARGETS[name])


def measure(lab, rounds, networks, ports):
    """A row of report.COLUMNS for each measure. Figures are medians."""
    samples = collections.defaultdict(list)
    try:
        measure_bursts(lab, samples, rounds)
        measure_restarts(lab, samples, rounds, networks)
        measure_casts(lab, samples, 3 * rounds, ports)
    finally:  # An interrupted run still shows what it has.
        for (name, kind), figures in samples.items():
            title = name.format(networks=networks, ports=ports)
            print(f"{title}, {kind}:", *(f"{each:.1f}" for each in figures), file=sys.stderr)
    return [row(name, samples, networks=networks, ports=ports) for name in TARGETS]
