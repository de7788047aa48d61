"""How soon guests are served after a daemon dies, a tap appears or a peer returns."""

import collections
import functools
import socket
import statistics
import time

from tests.benchmarks import offers, report
from tests.interop.node import Node
from tests.lab import install, services
from tests.lab.cloud import Cloud
from tests.lab.layout import LabError
from tests.support import agent, bare_dnsmasq, compute_host, dhcp_probe, wait
from tests.support import guest as guests
from tests.support.compute_host import SERVER_V4
from tests.support.host_deployment import HostDeployment
from tests.support.network_node import Node as DhcpSite
from tests.support.network_node import bridge, qdhcp

COLUMNS = ("Until guests are served, after", "Median (s)", "Slowest (s)", "Target (s)", "Verdict")
PEERS = {"The broker": "rabbitmq", "Neutron": "neutron-rpc", "Nova": "nova"}
GUESTS = 6


def kill(process):
    process.kill()
    wait.until(lambda: not agent.running(process), interval=0.001)


def listens(network_id):
    with qdhcp(network_id).inside(), socket.socket() as connection:
        return connection.connect_ex((SERVER_V4, 80)) == 0


def daemons(samples, rounds):
    with DhcpSite() as node:
        node.start(enable_isolated_metadata=True)
        for _ in range(rounds):
            network_id = node.network("10.0.0.0/24")
            port = node.port(network_id, "10.0.0.5")
            wire = dhcp_probe.Wire(node.namespace.name, bridge(network_id))
            dnsmasq = node.daemon(network_id)
            back = offers.milliseconds_after(functools.partial(kill, dnsmasq), wire, port, 0.02)
            samples["dnsmasq is killed", 2].append(back / 1000)

            wait.until(lambda key=network_id: node.states()[key] == "served")
            haproxy, began = node.daemon(network_id, "haproxy"), time.monotonic()
            haproxy.kill()
            # The daemon's other thread keeps the port open for a moment.
            node.daemon(network_id, "haproxy", other_than=haproxy)
            wait.until(functools.partial(listens, network_id), what="haproxy")
            samples["haproxy is killed", 2].append(time.monotonic() - began)


def taps(samples, rounds):
    with HostDeployment() as site:
        site.start()
        site.wait_synced()
        for _ in range(rounds):
            port = site.port(site.network("10.0.0.0/24"), "10.0.0.5")
            began = time.monotonic()
            if not site.host.plug(port).wire.offered(port["mac_address"], 60, resend=0.02):
                raise LabError(f"port {port['id']} was not served")
            samples["A tap appears, in host mode", 1].append(time.monotonic() - began)


def outage(lab, node, guest, away, back):
    """From the peer's return until a run of requests all succeed."""

    def latest_are(status, since):
        found = [answer.status for answer in load.outcomes if answer.started > since]
        return found[-GUESTS:] == [status] * GUESTS

    with guests.Load(lambda: node.fetch(guest), GUESTS, pause=0.1, limit=280) as load:
        try:
            away()
            gone = time.monotonic()
            wait.until(lambda: latest_are(503, gone), 60, "refusals", 0.1)
        finally:
            back()
        returned = time.monotonic()
        wait.until(lambda: latest_are(200, returned), 120, "service", 0.05)
        return time.monotonic() - returned


def peers(lab, samples):
    cloud = Cloud(lab)
    cloud.boot([guest := cloud.port(cloud.network("10.52.0.0/24"), "vm")])
    with Node(lab) as node:
        node.start()
        for peer, name in PEERS.items():
            report.progress(f"recovery: {name}")
            for away, back, words in (
                (services.stop, services.start, "is started again"),
                (services.freeze, services.thaw, "is thawed"),
            ):
                node.wait_until_served(guest)
                steps = (functools.partial(step, lab, name) for step in (away, back))
                samples[f"{peer} {words}", 10].append(outage(lab, node, guest, *steps))


def measure(lab, rounds):
    install.apt("haproxy", *bare_dnsmasq.PACKAGES, *compute_host.PACKAGES)
    samples = collections.defaultdict(list)
    daemons(samples, 3 * rounds)
    taps(samples, 3 * rounds)
    peers(lab, samples)
    return [
        (
            name,
            f"{statistics.median(seconds):.2f}",
            f"{max(seconds):.2f}",
            target,
            report.verdict(max(seconds) <= target),
        )
        for (name, target), seconds in samples.items()
    ]
