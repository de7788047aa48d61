"""The built-in mode beside dnsmasq mode and, in the rows with real Neutron, the stock agent."""

import collections
import contextlib
import json
import os
import resource
import statistics
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import oslo_messaging
import psutil
from oslo_config import cfg

from tests.benchmarks import dhcp, discovers, offers, report
from tests.benchmarks.dhcp import CROWDED
from tests.lab import install, processes, services
from tests.lab.dhcp_node import DhcpNode
from tests.support import bare_dnsmasq, dhcp_probe, wait
from tests.support.fake_neutron.dhcp_plugin import DHCP_OWNER
from tests.support.network_node import Node, bridge
from tests.support.service_manager import ServiceManager

KINDS = ("stock", "dnsmasq", "builtin")
COLUMNS = ("Measure", "Stock", "dnsmasq mode", "Built-in", "Its range", "Target", "Verdict")
CHURN_RATE, LOAD_SECONDS, PATIENCE_SECONDS = 50, 10, 2
FLOODING_PORTS = 200
OPTIONS = {"enable_isolated_metadata": True, "report_interval": 30}


def start(node, kind):
    node.kill()
    # Neutron needs most of a minute to list 10,000 ports.
    options = {"rpc_response_timeout": 300}
    node.start(
        *(("stock", options) if kind == "stock" else ("ours", options | {"dhcp_mode": kind}))
    )


def cast_to_offer(node, network, cast, number, kind):
    [port_id] = dhcp.insert_ports(node.lab, network, [number])
    port = node.cloud.call("GET", f"ports/{port_id}")["port"]
    wire = node.wire(network.network_id)
    time.sleep(1.5)  # The agent's work on the last port, such as saving it, has ended by then.
    resend = 0.001 if kind == "builtin" else 0.005
    return offers.milliseconds_after(lambda: cast(port), wire, port, resend)


def churn(node, model):
    """Announce new ports, and delete each a second later. They are not in Neutron's database."""
    transport = oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), node.lab.transport_url)
    target = oslo_messaging.Target("neutron", "dhcp_agent", server=node.host)
    client, alive = oslo_messaging.get_rpc_client(transport, target), collections.deque()
    began = time.monotonic()
    for step in range(CHURN_RATE * LOAD_SECONDS):
        fixed_ips = [model["fixed_ips"][0] | {"ip_address": str(CROWDED[30_000 + step])}]
        own = {"id": str(uuid.uuid4()), "mac_address": dhcp.mac(30_000 + step)}
        alive.append(port := model | own | {"fixed_ips": fixed_ips, "dns_assignment": []})
        client.cast({}, "port_create_end", payload={"port": port, "priority": 5})
        if len(alive) > CHURN_RATE:
            old = alive.popleft()
            fields = {key: old[key] for key in ("network_id", "fixed_ips")}
            client.cast(
                {}, "port_delete_end", payload=fields | {"port_id": old["id"], "priority": 6}
            )
        time.sleep(max(0, began + (step + 1) / CHURN_RATE - time.monotonic()))
    transport.cleanup()


@contextlib.contextmanager
def frozen_neutron(lab):
    """Neutron would spend minutes on the ready reports of a first sync, on the agent's cores."""
    services.freeze(lab, "neutron-rpc")
    try:
        yield
    finally:
        services.thaw(lab, "neutron-rpc")
        services.restart_neutron(lab)


def measure_casts(lab, samples, casts, ports):
    with DhcpNode(lab) as node, ThreadPoolExecutor(1) as pool:
        node.start()
        network = node.cloud.network(str(CROWDED), **node.zone)
        node.wait_until_plugged(network.network_id)
        [first, *_] = dhcp.insert_ports(lab, network, range(10, 10 + ports))
        model = node.cloud.call("GET", f"ports/{first}")["port"]
        numbers, macs = iter(range(20_000, 30_000)), [dhcp.mac(10 + n) for n in range(ports)]

        def time_casts(kind, size):
            with dhcp.caster(node) as cast:
                found = [
                    cast_to_offer(node, network, cast, next(numbers), kind) for _ in range(casts)
                ]
            samples["served", size, kind] = found

        for kind in KINDS:
            report.progress(f"builtin: {ports:,} ports, {kind}")
            start(node, kind)
            dhcp.settle(node)
            time_casts(kind, ports)
            changing = pool.submit(churn, node, model)
            wire = node.wire(network.network_id)
            waits, lost = discovers.paced(wire, macs, 100, LOAD_SECONDS, PATIENCE_SECONDS)
            changing.result()
            samples["lost", kind], samples["churn", kind] = [lost], [1000 * max(waits)]
        report.progress(f"builtin: {10 * ports:,} ports")
        dhcp.insert_ports(lab, network, range(10 + ports, 10 + 10 * ports))
        start(node, "builtin")
        with frozen_neutron(lab):
            dhcp.settle(node)
            time_casts("builtin", 10 * ports)
            node.kill()


def add_networks(node, count, ports=5):
    """Return each new network's bridge, with a guest's MAC."""
    with node.neutron.quiet():
        made = [node.network("10.51.0.0/24") for _ in range(count)]
        last = [
            [node.neutron.create_port(each, f"10.51.0.{10 + n}") for n in range(ports)][-1]
            for each in made
        ]
    return [(bridge(port["network_id"]), port["mac_address"]) for port in last]


def serve(node, kind, guests):
    if node.agent:
        node.agent.stop(60)
    node.start(dhcp_mode=kind, **OPTIONS)
    wait_until_served(node)
    discovers.Sweep(node.namespace.name, guests).until_all_answer(60)


def wait_until_served(node):
    wait.until(lambda: "First sync: done" in node.agent.output, 1800, "the first sync", 1)
    served = ["served"] * len(node.made)
    wait.until(lambda: [*node.states().values()] == served, 1800, "all to be served", 2)
    node.plug()


def memory_mib(node):
    everyone = psutil.process_iter(["name", "cmdline"])
    named = (each for each in everyone if each.info["name"] in ("dnsmasq", "haproxy"))
    daemons = [each for each in named if str(node.folder) in " ".join(each.info["cmdline"] or ())]
    own = processes.pss_mib(node.agent.pid)
    return own + sum(each.memory_full_info().pss for each in daemons) / 2**20


def flood(node, network_id, ports, neighbours):
    """Return the neighbours' waits and losses, and the frames a second of the flood."""
    [server] = node.neutron.ports(network_id, DHCP_OWNER)
    frames = [discovers.discover(port["mac_address"], 2**31) for port in ports]
    frames += [discovers.query(port, server, "host-10-52-0-10") for port in ports]
    order = json.dumps([bridge(network_id), LOAD_SECONDS + 1, [each.hex() for each in frames]])
    command = sys.executable, "-m", "tests.benchmarks.discovers"
    with ThreadPoolExecutor(1) as pool:
        sent = pool.submit(node.namespace.run, *command, input=order)
        time.sleep(1)
        wire = dhcp_probe.Wire(node.namespace.name, bridge(neighbours[0]["network_id"]))
        macs = [port["mac_address"] for port in neighbours]
        waits, lost = discovers.paced(wire, macs, 50, LOAD_SECONDS, PATIENCE_SECONDS)
    return 1000 * max(waits + [PATIENCE_SECONDS] * lost), int(sent.result()) / (LOAD_SECONDS + 1)


def measure_floods(samples, rounds):
    with Node() as node:
        with node.neutron.quiet():
            loud, quiet = (
                [node.neutron.create_port(each, f"10.52.0.{10 + n}") for n in range(FLOODING_PORTS)]
                for each in (node.network("10.52.0.0/24"), node.network("10.52.0.0/24"))
            )
        guests = [(bridge(each[0]["network_id"]), each[0]["mac_address"]) for each in (loud, quiet)]
        for kind in KINDS[1:]:
            report.progress(f"builtin: flood, {kind}")
            serve(node, kind, guests)
            for _ in range(rounds if kind == "builtin" else 1):
                slowest, rate = flood(node, loud[0]["network_id"], loud, quiet)
                samples["flood", kind].append(slowest)
                samples["flood rate", kind].append(rate)


def measure_networks(samples, rounds, count):
    with Node() as node:
        guests = add_networks(node, count)
        for kind in KINDS[1:]:
            report.progress(f"builtin: {count:,} networks, {kind}")
            serve(node, kind, guests)
            samples["memory", kind] = [memory_mib(node)]
        report.progress(f"builtin: {2 * count:,} networks")
        guests += add_networks(node, count)
        node.sync()
        wait_until_served(node)
        sweep = discovers.Sweep(node.namespace.name, guests)
        sweep.until_all_answer(60)
        time_restarts(node, sweep, samples, rounds)


class LargeStore(ServiceManager):
    """For thousands of descriptors, whose moves would not fit in one argument of a shell."""

    # In rising order, no move overwrites a descriptor that has yet to move.
    LAUNCHER = """if True:
        import os, sys
        stored = [*map(int, sys.argv[1].split())]
        for number, descriptor in enumerate(stored, 3):
            os.dup2(descriptor, number)
            os.close(descriptor)
        os.execvp(sys.argv[2], sys.argv[2:])
    """

    def launch(self, **options):
        stored = sorted(self.store, key=lambda each: each[1])
        numbers, names = [fd for _, fd in stored], ":".join(name for name, _ in stored)
        prefix = ["env", f"NOTIFY_SOCKET={self._path}"]
        prefix += [f"LISTEN_FDS={len(stored)}", f"LISTEN_FDNAMES={names}"] if stored else []
        prefix += [sys.executable, "-S", "-c", self.LAUNCHER, " ".join(map(str, numbers))]
        return self._site.start(prefix=prefix, pass_fds=numbers, **options)


def time_restarts(node, sweep, samples, rounds):
    """Time the signal until every network answers a request that was sent after the exit."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # For the store.
    with LargeStore(node) as manager:

        def terminate():
            assert node.agent.stop(60) == 0

        def hand_over():
            assert manager.stop("restart") == os.EX_TEMPFAIL, "the sockets were not stored"

        for name, stop in ("cold start", terminate), ("restart", hand_over):
            report.progress(f"builtin: {name}")
            for _ in range(rounds):
                time.sleep(3)  # The networks are saved by then.
                began = time.monotonic()
                stop()
                manager.launch(dhcp_mode="builtin", **OPTIONS)
                sweep.until_all_answer(120)
                samples[name, "builtin"].append(time.monotonic() - began)
                assert "Traceback" not in node.agent.output
        terminate()


def row(samples, name, *key, target="", most=None):
    found = [samples.get((*key, kind)) for kind in KINDS]
    ours = found[-1]
    return (
        name,
        *(report.number(statistics.median(each)) if each else "" for each in found),
        f"{report.number(min(ours))} to {report.number(max(ours))}" if ours[1:] else "",
        target,
        report.verdict(statistics.median(ours) <= most) if target else "",
    )


def measure(lab, rounds, ports, networks):
    """Rows of COLUMNS. Figures are medians."""
    install.apt("haproxy", "nftables", *bare_dnsmasq.PACKAGES)
    samples = collections.defaultdict(list)
    try:
        measure_casts(lab, samples, 3 * rounds, ports)
        measure_floods(samples, rounds)
        measure_networks(samples, rounds, networks)
    finally:  # An interrupted run still shows what it has.
        print(dict(samples), file=sys.stderr)

    def median(*key):
        return statistics.median(samples[key])

    during = f"while {CHURN_RATE} ports a second come and go"
    back = f"until {2 * networks:,} networks answer again (s)"
    return [
        row(
            *(samples, f"Cast to served, at {ports:,} ports (ms)", "served", ports),
            target="5% of stock",
            most=0.05 * median("served", ports, "stock"),
        ),
        row(
            *(samples, f"Cast to served, at {10 * ports:,} ports (ms)", "served", 10 * ports),
            target="1.5 times the above",
            most=1.5 * median("served", ports, "builtin"),
        ),
        row(samples, f"Requests lost {during}", "lost", target="none", most=0),
        row(samples, "The slowest answer meanwhile (ms)", "churn"),
        row(
            *(samples, f"Memory, {networks:,} networks with isolated metadata (PSS MiB)", "memory"),
            target="10% of dnsmasq mode",
            most=0.1 * median("memory", "dnsmasq"),
        ),
        row(samples, f"`systemctl restart` {back}", "restart", target="at most 5", most=5),
        row(samples, f"SIGTERM and a start, {back}", "cold start", target="at most 5", most=5),
        row(
            *(samples, "A neighbour's slowest answer during a flood (ms)", "flood"),
            target="at most 50",
            most=50,
        ),
        row(samples, "That flood (frames/s)", "flood rate"),
    ]
