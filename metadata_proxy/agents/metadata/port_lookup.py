"""Find a guest's instance from its address and its network or router, which haproxy supplies."""

import dataclasses
import time
from collections.abc import Sequence
from concurrent.futures import Future

from metadata_proxy.model.identity import Identity, InstanceNotFound, MetadataClient, check_ids
from metadata_proxy.model.port import Port
from metadata_proxy.model.port_source import FoundPorts, PortFinder, PortQuery
from metadata_proxy.runtime import futures
from metadata_proxy.runtime.futures import Steps, result_of

MAX_ROUTERS = 4096


def _query(client: MetadataClient, networks: frozenset[str], request_id: str) -> PortQuery:
    if client.by_mac:
        return PortQuery(networks, mac=client.ip_or_mac, request_id=request_id)
    return PortQuery(networks, address=client.ip_or_mac, request_id=request_id)


def _identity(
    client: MetadataClient, found: FoundPorts, interfaces: Sequence[Port] = ()
) -> Identity:
    """Raises InstanceNotFound unless exactly one port matches, and it belongs to an instance."""
    if not found.ports:
        raise InstanceNotFound(f"no port has {client.ip_or_mac}")
    if len(found.ports) > 1:
        ids = ", ".join(sorted(port.id for port in found.ports))
        raise InstanceNotFound(f"several ports have {client.ip_or_mac}: {ids}")
    (port,) = found.ports
    if not port.device_id:
        raise InstanceNotFound(f"port {port.id} is attached to no instance")
    check_ids(port.id, port.device_id, port.project_id)
    subnet_ids = [ip.subnet_id for ip in port.fixed_ips]
    return Identity(
        *(port.device_id, port.project_id, port.id, port.network_id, found.read_id),
        subnet_id=next(iter(subnet_ids), ""),
        depends_on=(port.id, port.network_id, *subnet_ids, *(each.id for each in interfaces)),
        address=port.fixed_ips[0].address if port.fixed_ips else "",
    )


class PortLookup:
    """Implements InstanceLookup, by searches that start after the request arrived."""

    def __init__(self, finder: PortFinder) -> None:
        self._find = finder.find_ports
        self._last_networks: dict[str, frozenset[str]] = {}  # By router id.

    def identify_now(self, client: MetadataClient, only_reads: bool) -> None:
        """No identity is known without a search."""

    def identify(
        self, client: MetadataClient, request_id: str, deadline: float
    ) -> Future[Identity]:
        steps = self._by_network if client.via == "network" else self._by_router
        return futures.run(steps(client, request_id, deadline))

    def _by_network(
        self, client: MetadataClient, request_id: str, deadline: float
    ) -> Steps[Identity]:
        search = self._find(_query(client, frozenset([client.via_id]), request_id), deadline)
        return _identity(client, (yield from result_of(search)))

    def _by_router(
        self, client: MetadataClient, request_id: str, deadline: float
    ) -> Steps[Identity]:
        # To save a round trip, search the router's last known networks while reading its current
        # ones. The early result is used only if it covers all the current networks.
        router_id, guess = client.via_id, self._last_networks.get(client.via_id, frozenset())
        search = self._find(_query(client, guess, request_id), deadline) if guess else None
        try:
            of_router = self._find(PortQuery(router_id=router_id, request_id=request_id), deadline)
            interfaces = (yield from result_of(of_router)).ports
            if not (networks := frozenset(port.network_id for port in interfaces)):
                self._last_networks.pop(router_id, None)
                raise InstanceNotFound("the router does not exist, or has no interfaces")
            if len(self._last_networks) >= MAX_ROUTERS:
                self._last_networks.clear()
            self._last_networks[router_id] = networks
            if search and not networks <= guess:
                search.cancel()
                search = None
            search = search or self._find(_query(client, networks, request_id), deadline)
            ports, read_id = yield from result_of(search)
        finally:
            if search:
                search.cancel()
        current = [port for port in ports if port.network_id in networks]
        return _identity(client, FoundPorts(current, read_id), interfaces)

    def finds_port(self, client: MetadataClient, timeout: float) -> bool:
        """Repeat a guest's lookup for a readiness probe, in a single try. Raises Unavailable."""

        def find(query: PortQuery) -> list[Port]:
            query = dataclasses.replace(query, single_try=True)
            return self._find(query, time.monotonic() + timeout).result().ports

        networks = frozenset([client.via_id])
        if client.via != "network":
            timeout /= 2
            networks = frozenset(p.network_id for p in find(PortQuery(router_id=client.via_id)))
        return bool(networks and find(_query(client, networks, "")))
