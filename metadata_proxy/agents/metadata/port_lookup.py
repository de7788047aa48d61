"""From an asker to an instance, by lookups that began after the request arrived."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from metadata_proxy.model.identity import Asker, Identity, Unknown, check_ids
from metadata_proxy.model.port import ROUTER_INTERFACES
from metadata_proxy.sources.neutron import ports
from metadata_proxy.sources.neutron.batch_loader import SharedLookup
from metadata_proxy.sources.neutron.client import Client
from metadata_proxy.sources.neutron.ports import Port

# A call finds each of its addresses in each of its networks, and tenants reuse addresses.
MAX_COMBINATIONS = 512
MAX_ROUTERS = 4096


PortsByKey = Mapping[str, Sequence[Port]]


@dataclass(frozen=True)
class Search:
    networks: frozenset[str]
    mark: str


def room(searches: Sequence[Search]) -> int:
    networks: set[str] = set()
    marks: set[str] = set()
    for count, search in enumerate(searches):
        networks |= search.networks
        marks.add(search.mark)
        if count and len(networks) * len(marks) > MAX_COMBINATIONS:
            return count
    return len(searches)


def owner(search: Search, found: PortsByKey) -> Port:
    """The one port that the search means, out of everything that a shared call found."""
    matches = {p.id: p for p in found.get(search.mark, ()) if p.network_id in search.networks}
    if not matches:
        raise Unknown(f"no port has {search.mark}")
    if len(matches) > 1:
        raise Unknown(f"several ports have {search.mark}: {', '.join(sorted(matches))}")
    (port,) = matches.values()
    if not port.device_id:
        raise Unknown(f"port {port.id} is attached to no instance")
    check_ids(port.id, port.device_id, port.project_id)
    return port


def _identity(
    search: Search, found: PortsByKey, lookup_id: str, interfaces: Sequence[Port] = ()
) -> Identity:
    port = owner(search, found)
    return Identity(
        *(port.device_id, port.project_id, port.id, port.network_id, lookup_id),
        subnet_id=next(iter(port.subnet_ids), ""),
        rests_on=(port.id, port.network_id, *port.subnet_ids, *(each.id for each in interfaces)),
    )


class Identifier:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._routers = SharedLookup(self._fetch_interfaces)
        self._addresses = SharedLookup(self._fetch_by_address, room)
        self._macs = SharedLookup(self._fetch_by_mac, room)
        self._last_networks: dict[str, frozenset[str]] = {}

    def identify(self, asker: Asker, request_id: str, deadline: float) -> Identity:
        """Raises Unknown or Unavailable."""
        lookup = self._macs if asker.by_mac else self._addresses
        if asker.via == "network":
            search = Search(frozenset([asker.via_id]), asker.mark)
            return _identity(search, *lookup.ask(search, request_id, deadline))
        with contextlib.ExitStack() as stack:
            # Search the router's last known networks while asking whether they still are.
            if guess := self._last_networks.get(asker.via_id):
                early = lookup.asking(Search(guess, asker.mark), request_id, deadline)
                wait_for_guess = stack.enter_context(early)
            found, _ = self._routers.ask(asker.via_id, request_id, deadline)
            interfaces = found.get(asker.via_id, ())
            search = Search(frozenset(port.network_id for port in interfaces), asker.mark)
            if not search.networks:
                self._last_networks.pop(asker.via_id, None)
                raise Unknown("the router does not exist, or has no interfaces")
            if len(self._last_networks) >= MAX_ROUTERS:
                self._last_networks.clear()
            self._last_networks[asker.via_id] = search.networks
            if guess and search.networks <= guess:
                return _identity(search, *wait_for_guess(), interfaces)
        return _identity(search, *lookup.ask(search, request_id, deadline), interfaces)

    def finds(self, asker: Asker, timeout: float) -> bool:
        """Whether a lookup finds a port, in one try that no guest shares. Raises Unavailable."""
        networks = frozenset([asker.via_id])
        if asker.via != "network":
            timeout /= 2
            interfaces = self._fetch_interfaces([asker.via_id], timeout, "").get(asker.via_id, ())
            networks = frozenset(port.network_id for port in interfaces)
        fetch = self._fetch_by_mac if asker.by_mac else self._fetch_by_address
        return bool(networks and fetch([Search(networks, asker.mark)], timeout, ""))

    def _fetch_interfaces(self, routers: Sequence[str], timeout: float, id_: str) -> PortsByKey:
        filters = {"device_id": sorted(set(routers)), "device_owner": list(ROUTER_INTERFACES)}
        found = defaultdict(list)
        for port in ports.get_ports(self._client, filters, timeout, id_):
            if port.device_owner in ROUTER_INTERFACES:
                found[port.device_id].append(port)
        return found

    def _fetch_by_address(self, searches: Sequence[Search], timeout: float, id_: str) -> PortsByKey:
        filters = {"network_id": _networks(searches), "fixed_ips": {"ip_address": _marks(searches)}}
        found = defaultdict(list)
        for port in ports.get_ports(self._client, filters, timeout, id_):
            for address in port.addresses:
                found[address].append(port)
        return found

    def _fetch_by_mac(self, searches: Sequence[Search], timeout: float, id_: str) -> PortsByKey:
        filters = {"network_id": _networks(searches), "mac_address": _marks(searches)}
        found = defaultdict(list)
        for port in ports.get_ports(self._client, filters, timeout, id_):
            found[port.mac].append(port)
        return found


def _networks(searches: Sequence[Search]) -> list[str]:
    return sorted({network for search in searches for network in search.networks})


def _marks(searches: Sequence[Search]) -> list[str]:
    return sorted({search.mark for search in searches})
