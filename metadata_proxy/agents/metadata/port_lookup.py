"""From an asker to an instance, by lookups that began after the request arrived."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from metadata_proxy.model.identity import Identity, InstanceNotFound, MetadataClient, check_ids
from metadata_proxy.model.port import ROUTER_INTERFACES
from metadata_proxy.sources.neutron import ports
from metadata_proxy.sources.neutron.batch_loader import BatchLoader
from metadata_proxy.sources.neutron.client import RpcClient
from metadata_proxy.sources.neutron.ports import Port

# A call finds each of its addresses in each of its networks, and tenants reuse addresses.
MAX_COMBINATIONS = 512
MAX_ROUTERS = 4096


PortsByKey = Mapping[str, Sequence[Port]]


@dataclass(frozen=True)
class Search:
    networks: frozenset[str]
    ip_or_mac: str


def room(searches: Sequence[Search]) -> int:
    networks: set[str] = set()
    ips_or_macs: set[str] = set()
    for count, search in enumerate(searches):
        networks |= search.networks
        ips_or_macs.add(search.ip_or_mac)
        if count and len(networks) * len(ips_or_macs) > MAX_COMBINATIONS:
            return count
    return len(searches)


def owner(search: Search, found: PortsByKey) -> Port:
    """The one port that the search means, out of everything that a shared call found."""
    matches = {p.id: p for p in found.get(search.ip_or_mac, ()) if p.network_id in search.networks}
    if not matches:
        raise InstanceNotFound(f"no port has {search.ip_or_mac}")
    if len(matches) > 1:
        raise InstanceNotFound(
            f"several ports have {search.ip_or_mac}: {', '.join(sorted(matches))}"
        )
    (port,) = matches.values()
    if not port.device_id:
        raise InstanceNotFound(f"port {port.id} is attached to no instance")
    check_ids(port.id, port.device_id, port.project_id)
    return port


def _identity(
    search: Search, found: PortsByKey, lookup_id: str, interfaces: Sequence[Port] = ()
) -> Identity:
    port = owner(search, found)
    return Identity(
        *(port.device_id, port.project_id, port.id, port.network_id, lookup_id),
        subnet_id=next(iter(port.subnet_ids), ""),
        depends_on=(port.id, port.network_id, *port.subnet_ids, *(each.id for each in interfaces)),
    )


class PortLookup:
    def __init__(self, client: RpcClient) -> None:
        self._client = client
        self._routers = BatchLoader(self._fetch_interfaces)
        self._addresses = BatchLoader(self._fetch_by_address, room)
        self._macs = BatchLoader(self._fetch_by_mac, room)
        self._last_networks: dict[str, frozenset[str]] = {}

    def identify(
        self, metadata_client: MetadataClient, request_id: str, deadline: float
    ) -> Identity:
        """Raises Unknown or Unavailable."""
        lookup = self._macs if metadata_client.by_mac else self._addresses
        if metadata_client.via == "network":
            search = Search(frozenset([metadata_client.via_id]), metadata_client.ip_or_mac)
            return _identity(search, *lookup.ask(search, request_id, deadline))
        with contextlib.ExitStack() as stack:
            # Search the router's last known networks while asking whether they still are.
            if guess := self._last_networks.get(metadata_client.via_id):
                early = lookup.asking(
                    Search(guess, metadata_client.ip_or_mac), request_id, deadline
                )
                wait_for_guess = stack.enter_context(early)
            found, _ = self._routers.ask(metadata_client.via_id, request_id, deadline)
            interfaces = found.get(metadata_client.via_id, ())
            search = Search(
                frozenset(port.network_id for port in interfaces), metadata_client.ip_or_mac
            )
            if not search.networks:
                self._last_networks.pop(metadata_client.via_id, None)
                raise InstanceNotFound("the router does not exist, or has no interfaces")
            if len(self._last_networks) >= MAX_ROUTERS:
                self._last_networks.clear()
            self._last_networks[metadata_client.via_id] = search.networks
            if guess and search.networks <= guess:
                return _identity(search, *wait_for_guess(), interfaces)
        return _identity(search, *lookup.ask(search, request_id, deadline), interfaces)

    def finds(self, metadata_client: MetadataClient, timeout: float) -> bool:
        """Whether a lookup finds a port, in one try that no guest shares. Raises Unavailable."""
        networks = frozenset([metadata_client.via_id])
        if metadata_client.via != "network":
            timeout /= 2
            interfaces = self._fetch_interfaces([metadata_client.via_id], timeout, "").get(
                metadata_client.via_id, ()
            )
            networks = frozenset(port.network_id for port in interfaces)
        fetch = self._fetch_by_mac if metadata_client.by_mac else self._fetch_by_address
        return bool(networks and fetch([Search(networks, metadata_client.ip_or_mac)], timeout, ""))

    def _fetch_interfaces(self, routers: Sequence[str], timeout: float, id_: str) -> PortsByKey:
        filters = {"device_id": sorted(set(routers)), "device_owner": list(ROUTER_INTERFACES)}
        found = defaultdict(list)
        for port in ports.get_ports(self._client, filters, timeout, id_):
            if port.device_owner in ROUTER_INTERFACES:
                found[port.device_id].append(port)
        return found

    def _fetch_by_address(self, searches: Sequence[Search], timeout: float, id_: str) -> PortsByKey:
        filters = {
            "network_id": _networks(searches),
            "fixed_ips": {"ip_address": _ips_or_macs(searches)},
        }
        found = defaultdict(list)
        for port in ports.get_ports(self._client, filters, timeout, id_):
            for address in port.addresses:
                found[address].append(port)
        return found

    def _fetch_by_mac(self, searches: Sequence[Search], timeout: float, id_: str) -> PortsByKey:
        filters = {"network_id": _networks(searches), "mac_address": _ips_or_macs(searches)}
        found = defaultdict(list)
        for port in ports.get_ports(self._client, filters, timeout, id_):
            found[port.mac].append(port)
        return found


def _networks(searches: Sequence[Search]) -> list[str]:
    return sorted({network for search in searches for network in search.networks})


def _ips_or_macs(searches: Sequence[Search]) -> list[str]:
    return sorted({search.ip_or_mac for search in searches})
