"""Find the ports that an operator's text names, anywhere in the cloud."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from metadata_proxy.model.diagnosis import Explainer
from metadata_proxy.model.port import Port
from metadata_proxy.model.port_reference import PortReference
from metadata_proxy.model.port_source import PortFinder, PortQuery

MAX_MATCHES = 20
SECONDS = 4


@dataclass(frozen=True)
class PortMatches:
    """At most MAX_MATCHES ports. `local` has the ids of those that the agent has met."""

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
    found, local = ports_for(finder, queries), set(explainer.local_port_ids(""))
    shown = sorted(found, key=lambda port: (port.id not in local, port.id))[:MAX_MATCHES]
    return PortMatches(shown, [p.id for p in shown if p.id in local], len(found) > MAX_MATCHES)


def ports_for(finder: PortFinder, queries: Iterable[PortQuery]) -> list[Port]:
    """Run the queries at once, and return each port that any of them finds."""
    deadline = time.monotonic() + SECONDS
    searches = [finder.find_ports(query, deadline) for query in queries]
    return [*{port.id: port for each in searches for port in each.result().ports}.values()]
