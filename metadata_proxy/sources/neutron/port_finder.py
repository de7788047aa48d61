"""Search for ports with Neutron's `get_ports`. Guests' searches of one kind share a call."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from metadata_proxy.model.port import ROUTER_INTERFACES, Port
from metadata_proxy.model.port_source import FoundPorts, PortQuery
from metadata_proxy.sources.neutron.batch_loader import BatchLoader
from metadata_proxy.sources.neutron.client import RpcClient, RpcMethod, parsing
from metadata_proxy.sources.neutron.parsing import (
    parse_port_owner,
    parse_port_state,
    parse_usable_ports,
)

GET_PORTS = RpcMethod("get_ports")
# Neutron matches every address of a call in every network of it, and tenants reuse addresses. So
# the number of networks times the number of addresses is limited.
MAX_COMBINATIONS = 512

_NO_PORT = "00000000-0000-0000-0000-000000000000"
_UNBATCHED_THREADS = 8


def get_ports(
    client: RpcClient, filters: Mapping[str, object], timeout: float, request_id: str = ""
) -> list[Port]:
    """Raises Rejected if any port is unusable, since leaving it out could hide a second match."""
    reply = client.call(GET_PORTS, {"filters": filters}, timeout, request_id)
    with parsing("the list of ports"):
        return [parse_port_owner(raw) for raw in reply]


def ping(client: RpcClient, timeout: float) -> None:
    """Make the cheapest call that goes through the lookups' queue and reaches the database."""
    get_ports(client, {"id": [_NO_PORT]}, timeout)


def ping_with_lookup(client: RpcClient, timeout: float) -> None:
    """Like `ping`, but with the filters of a guest's lookup, which join more tables."""
    get_ports(client, _filters([PortQuery(frozenset([_NO_PORT]), "192.0.2.1")]), timeout)


def batch_size(queries: Sequence[PortQuery]) -> int:
    """Return how many queries from the front of the list fit in one call."""
    networks: set[str] = set()
    keys: set[str] = set()
    for count, query in enumerate(queries):
        networks |= query.network_ids
        keys.add(_key(query))
        if count and len(networks) * len(keys) > MAX_COMBINATIONS:
            return count
    return len(queries)


def _key(query: PortQuery) -> str:
    return query.router_id or query.mac or query.address


def _filters(queries: Sequence[PortQuery]) -> dict[str, object]:
    """Combine queries of one kind into the filters of one call."""
    keys = sorted(set(map(_key, queries)))
    if queries[0].router_id:
        return {"device_id": keys, "device_owner": list(ROUTER_INTERFACES)}
    networks = {"network_id": sorted({each for query in queries for each in query.network_ids})}
    if queries[0].mac:
        return {**networks, "mac_address": keys}
    return {**networks, "fixed_ips": {"ip_address": keys}}


def _select(queries: Sequence[PortQuery], ports: Sequence[Port]) -> list[list[Port]]:
    """Return each query's matches. Neutron ignores unknown filters, so every port is checked."""
    by_key: dict[str, dict[str, Port]] = defaultdict(dict)
    for port in ports:
        router = [port.device_id] * (port.owner in ROUTER_INTERFACES)
        addresses = [port.mac, *(ip.address for ip in port.fixed_ips)]
        for key in router if queries[0].router_id else addresses:
            by_key[key][port.id] = port
    return [
        [p for p in by_key[_key(q)].values() if q.router_id or p.network_id in q.network_ids]
        for q in queries
    ]


def _search_filters(query: PortQuery) -> dict[str, object]:
    """The filters for an operator's search."""
    columns = {
        "id": sorted(query.port_ids),
        "network_id": [] if query.any_network else sorted(query.network_ids) or [_NO_PORT],
        "device_id": [query.instance_id],
        "device_owner": [query.owner],
        "mac_address": [query.mac],
    }
    filters: dict[str, object] = {name: values for name, values in columns.items() if any(values)}
    if query.address:
        filters["fixed_ips"] = {"ip_address": [query.address]}
    # Neutron takes an empty filter to mean every port in the cloud.
    return filters or {"id": [_NO_PORT]}


def _meets(port: Port, query: PortQuery) -> bool:
    return (
        (query.any_network or port.network_id in query.network_ids)
        and (not query.port_ids or port.id in query.port_ids)
        and query.instance_id in ("", port.device_id)
        and query.owner in ("", port.owner)
        and query.mac in ("", port.mac)
        and query.address in ("", *(ip.address for ip in port.fixed_ips))
    )


class NeutronPortFinder:
    """Implements PortFinder. A query for all the ports of a network always gets a single try."""

    def __init__(self, client: RpcClient) -> None:
        self._client = client
        self._by_router, self._by_mac, self._by_address = (
            BatchLoader(self._read_batch, batch_size) for _ in range(3)
        )
        self._unbatched = ThreadPoolExecutor(_UNBATCHED_THREADS, "search")

    def find_ports(self, query: PortQuery, deadline: float) -> Future[FoundPorts]:
        if query.any_network or query.owner:
            return self._unbatched.submit(self._search, query, deadline - time.monotonic())
        if query.single_try or not _key(query):
            return self._unbatched.submit(self._read_alone, query, deadline - time.monotonic())
        loader = (
            self._by_router if query.router_id else self._by_mac if query.mac else self._by_address
        )
        return loader.submit(query, deadline)

    def _read_batch(self, queries: Sequence[PortQuery], timeout: float) -> list[FoundPorts]:
        read_id = queries[0].request_id
        ports = get_ports(self._client, _filters(queries), timeout, read_id)
        return [FoundPorts(matches, read_id) for matches in _select(queries, ports)]

    def _search(self, query: PortQuery, timeout: float) -> FoundPorts:
        arguments = {"filters": _search_filters(query)}
        reply = self._client.call(GET_PORTS, arguments, timeout, query.request_id)
        with parsing("the list of ports"):
            ports = [port for port in map(parse_port_state, reply) if _meets(port, query)]
        return FoundPorts(ports, query.request_id)

    def _read_alone(self, query: PortQuery, timeout: float) -> FoundPorts:
        if _key(query):
            return self._read_batch([query], timeout)[0]
        # Neutron takes an empty filter to mean every port in the cloud.
        filters = {"network_id": sorted(query.network_ids) or [_NO_PORT]}
        reply = self._client.call(GET_PORTS, {"filters": filters}, timeout, query.request_id)
        with parsing("the list of ports"):
            ports = parse_usable_ports(reply, [])
        return FoundPorts([p for p in ports if p.network_id in query.network_ids], query.request_id)
