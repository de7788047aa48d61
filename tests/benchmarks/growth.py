"""dnsmasq mode at the usual size and at ten times that.

Neutron is a stand-in, so that only the agent's and dnsmasq's own growth shows.
"""

import functools
import statistics
import time

from tests.benchmarks import offers, report
from tests.benchmarks.dhcp import CROWDED
from tests.lab import install, processes
from tests.support import bare_dnsmasq, dhcp_probe, wait
from tests.support.network_node import Node, bridge

COLUMNS = ("Measure", "Usual size", "Ten times that", "Growth")


def timed_start(node):
    if node.agent:
        node.agent.close()
    began = time.monotonic()
    node.start(report_interval=30)
    wait.until(lambda: "First sync: done" in node.agent.output, 1800, "the first sync", 0.05)
    # Until it has had a heartbeat, Neutron lists no network.
    served = ["served"] * len(node.made)
    wait.until(lambda: [*node.states().values()] == served, 600, "all to be served", 0.2)
    return time.monotonic() - began


def many_networks(count, rounds):
    report.progress(f"growth: {count} networks")
    with Node() as node:
        with node.neutron.quiet():
            for _ in range(count):
                node.neutron.create_port(node.network("10.51.0.0/24"), "10.51.0.9")
        first = timed_start(node)
        again = statistics.median(timed_start(node) for _ in range(rounds))
        return {
            "First start, by networks (s)": first,
            "Sync after a restart, by networks (s)": again,
            "Memory, by networks (PSS MiB)": processes.pss_mib(node.agent.pid),
        }


def cast_to_offer(node, network_id, address):
    wait.until(lambda: node.states()[network_id] == "served", 120, "a quiet moment", 1)
    with node.neutron.quiet():
        port = node.neutron.create_port(network_id, address)
    wire = dhcp_probe.Wire(node.namespace.name, bridge(network_id))
    before = processes.cpu_seconds(node.agent.pid)
    cast = functools.partial(node.neutron.cast, "port_create_end", port=port)
    served = offers.milliseconds_after(cast, wire, port, resend=0.02)
    node.wait_ready(port)
    return served, 1000 * (processes.cpu_seconds(node.agent.pid) - before)


def many_ports(count, rounds):
    report.progress(f"growth: {count} ports")
    with Node() as node:
        with node.neutron.quiet():
            network_id = node.network(str(CROWDED))
            ports = [
                node.neutron.create_port(network_id, str(CROWDED[10 + n])) for n in range(count)
            ]
        first = timed_start(node)
        node.wait_ready(*ports, timeout=600)
        found = [cast_to_offer(node, network_id, str(CROWDED[-9 - n])) for n in range(rounds)]
        served, cpu = map(statistics.median, zip(*found, strict=True))
        return {
            "First start, by ports (s)": first,
            "Cast to served, by ports (ms)": served,
            "The agent's CPU for that (ms)": cpu,
            "Memory, by ports (PSS MiB)": processes.pss_mib(node.agent.pid),
        }


def measure(rounds, networks, ports):
    install.apt(*bare_dnsmasq.PACKAGES)
    usual, large = (
        many_networks(times * networks, rounds) | many_ports(times * ports, rounds)
        for times in (1, 10)
    )
    return [
        (
            name,
            report.number(figure),
            report.number(large[name]),
            f"{large[name] / figure:.1f} times",
        )
        for name, figure in usual.items()
    ]
