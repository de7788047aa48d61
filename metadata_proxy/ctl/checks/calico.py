"""Check that etcd answers, and that it has what this host's taps need under Calico."""

import contextlib
import functools
import os
import time
from collections.abc import Collection, Iterator

import psutil

from metadata_proxy.agents.compute import readiness, tap_state, taps
from metadata_proxy.agents.compute.calico import gateways
from metadata_proxy.agents.compute.taps import Tap
from metadata_proxy.config.settings import Settings
from metadata_proxy.ctl.checks import SECONDS, Finding, Level
from metadata_proxy.model.inventory import Inventory
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.calico import client, parsing, port_finder
from metadata_proxy.sources.calico import settings as etcd_settings
from metadata_proxy.sources.calico.client import EtcdClient, Refused, Session
from metadata_proxy.sources.calico.keys import Keys
from metadata_proxy.sources.calico.snapshot import Snapshot


def leftover_dnsmasq(settings: Settings) -> Iterator[Finding]:
    """Calico's agent runs a dnsmasq for each network, which may outlive it."""
    folder, pids = os.path.abspath(settings.conf.dhcp_confs or ""), []
    for process in psutil.process_iter(["name", "cmdline"]):
        words = process.info["cmdline"] or []
        if process.info["name"] == "dnsmasq" and any(f"={folder}/" in word for word in words):
            pids.append(str(process.pid))
    if pids:
        message = (
            f"dnsmasq is running as pid {', '.join(pids)}; end any that is left after the swap, "
            "or it goes on advertising subnets that may have changed"
        )
        yield Finding("stock", "warning", message)


def etcd(settings: Settings) -> Iterator[Finding]:
    peer, keys = EtcdClient(etcd_settings.parse(settings.conf)), Keys.of(settings)
    found, faults = None, list[str]()
    for server in peer.servers(faults):
        try:
            session = Session(peer, server, SECONDS, time.monotonic() + 2 * SECONDS)
            with contextlib.closing(session):
                found = Snapshot.read(keys, session)
        except client.FAULTS as error:
            faults.append(f"{server}: {client.describe(error)}; {_advice(error, keys)}")
            peer.note_failure(server)
        else:
            yield Finding("etcd", "ok", f"{server} answers")
    yield from (Finding("etcd", "warning" if found else "error", fault) for fault in faults)
    if found:
        inventory = parsing.inventory(keys, found.endpoints, found.subnets, Inventory())
        yield from _endpoints(inventory, keys, has_subnets=bool(found.subnets))
        present = [tap for tap in taps.TapMonitor().present() if not tap.is_shared]
        yield from _taps(peer, keys, inventory, tap_state.unmatched(present, inventory))


def _advice(error: Exception, keys: Keys) -> str:
    if not isinstance(error, Refused) or error.status >= 500:
        return "check etcd_host, etcd_port, the three etcd_*_file options and that etcd runs"
    if error.status == 403:
        return f"let etcd_username read the prefixes {keys.endpoints} and {keys.subnets}"
    return "check etcd_username and etcd_password"


def _endpoints(inventory: Inventory, keys: Keys, *, has_subnets: bool) -> Iterator[Finding]:
    if inventory.ports:
        yield Finding("endpoints", "ok", f"etcd has {len(inventory.ports)} for {keys.host}")
    else:
        message = f"etcd has none under {keys.endpoints}, which is right if no guest runs here"
        yield Finding("endpoints", "note", message)
    if not has_subnets:
        message = f"etcd has no subnet under {keys.subnets}; check openstack_region"
        yield Finding("subnets", "warning", message)
    yield from (Finding("endpoints", "warning", str(each)) for each in inventory.unusable)
    for port in (each for each in inventory.ports.values() if each.other_instances):
        message = (
            f"the port {port.id} has endpoints for several instances; have Calico's Neutron driver "
            "resync, which deletes the stale ones"
        )
        yield Finding("endpoints", "warning", message)
    for port in inventory.ports.values():
        if problem := readiness.without_subnet(port):
            yield Finding("subnets", "warning", f"the port {port.id} gets no lease: {problem}")
    used = {ip.subnet_id for port in inventory.ports.values() for ip in port.fixed_ips}
    subnets = (s for n in inventory.networks.values() for s in n.subnets if s.id in used)
    for each in gateways.without_route(
        {s.gateway for s in subnets if s.gateway and s.version == 4}
    ):
        yield Finding("gateway", "warning", f"{gateways.problem(each)}; {gateways.FIX}")


def _taps(
    peer: EtcdClient, keys: Keys, inventory: Inventory, unmatched: Collection[Tap]
) -> Iterator[Finding]:
    if not unmatched:
        return
    names, hosts = {tap.name for tap in unmatched}, set()
    search = functools.partial(
        port_finder.endpoint_names, keys, is_wanted=lambda n: taps.name_for(n.port_id) in names
    )
    with contextlib.suppress(Unavailable):
        hosts = {name.host for name in peer.read(search, 2 * SECONDS).values()} - {keys.host}
    advice = "check `host` and openstack_region, or delete taps that are left over"
    if hosts:
        advice = f"their endpoints are on {min(hosts)}, so set `host` to that unless they migrate"
    level: Level = "warning" if inventory.ports else "error"
    yield Finding("taps", level, f"no usable endpoint for {readiness.names(unmatched)}; {advice}")
