"""Find the ports that an operator's text names, on this node or anywhere in the cloud."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, replace

from metadata_proxy.model.diagnosis import Explainer
from metadata_proxy.model.port import Port
from metadata_proxy.model.port_reference import PortReference
from metadata_proxy.model.port_source import PortFinder, PortQuery
from metadata_proxy.monitoring import activity

MAX_MATCHES = 20
SECONDS = 4


@dataclass(frozen=True)
class PortMatches:
    """At most MAX_MATCHES ports. `local` has the ids of those that are local to the agent."""

    ports: list[Port]
    local: list[str]
    more: bool


def find(reference: PortReference, explainer: Explainer, finder: PortFinder) -> PortMatches:
    """Try every reading of the text. Local ports come first. Raises Unavailable."""
    queries = [PortQuery(mac=mac, any_network=True) for mac in reference.macs]
    if reference.address:
        queries.append(PortQuery(address=reference.address, any_network=True))
    if reference.full_id:
        queries.append(PortQuery(port_ids=frozenset([reference.full_id]), any_network=True))
        queries.append(PortQuery(instance_id=reference.full_id, any_network=True))
    # Neutron cannot search by the start of an id.
    if reference.id_prefix and (ids := sorted(explainer.local_port_ids(reference.id_prefix))):
        queries.append(PortQuery(port_ids=frozenset(ids[: MAX_MATCHES + 1]), any_network=True))
    return _matches(ports_for(finder, queries), explainer)


def find_local_address(address: str, explainer: Explainer, finder: PortFinder) -> PortMatches:
    """Read only the local ports that had the address when last seen. Raises Unavailable.

    Tenants reuse addresses, so a search of the whole cloud can return any number of ports.
    """
    ids = {port.id for port in explainer.synced_ports() if _has_address(port, address)}
    askers = activity.TABLE.read().guests.values()
    ids |= {guest.port_id for guest in askers if address in guest.addresses}
    query = PortQuery(address=address, port_ids=frozenset(ids), any_network=True)
    return _matches(ports_for(finder, [query]) if ids else [], explainer)


def find_in_last_sync(reference: PortReference, explainer: Explainer) -> PortMatches:
    """Search without Neutron. Options and address pairs are left out, as in the other searches."""
    found = [
        replace(port, options=(), address_pairs=(), interface_instances=None)
        for port in explainer.synced_ports()
        if port.mac in reference.macs
        or _has_address(port, reference.address)
        or (reference.full_id and reference.full_id in (port.id, port.device_id))
        or (reference.id_prefix and port.id.startswith(reference.id_prefix))
    ]
    return _matches(found, explainer)


def _has_address(port: Port, address: str) -> bool:
    return any(ip.address == address for ip in port.fixed_ips)


def _matches(found: list[Port], explainer: Explainer) -> PortMatches:
    local = set(explainer.local_port_ids(""))
    shown = sorted(found, key=lambda port: (port.id not in local, port.id))[:MAX_MATCHES]
    return PortMatches(shown, [p.id for p in shown if p.id in local], len(found) > MAX_MATCHES)


def ports_for(finder: PortFinder, queries: Iterable[PortQuery]) -> list[Port]:
    """Run the queries at once, and return each port that any of them finds."""
    deadline = time.monotonic() + SECONDS
    searches = [finder.find_ports(query, deadline) for query in queries]
    return [*{port.id: port for each in searches for port in each.result().ports}.values()]
