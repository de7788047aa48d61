"""Search etcd for endpoints, for an operator.

etcd can search only by key, which holds an endpoint's host, instance and port. So an address or a
MAC is found only among this host's endpoints.
"""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from metadata_proxy.model.inventory import Inventory
from metadata_proxy.model.port import Port
from metadata_proxy.model.port_source import FoundPorts, PortQuery
from metadata_proxy.sources.calico import parsing
from metadata_proxy.sources.calico.client import EtcdClient, KeyValue, Refused, Session
from metadata_proxy.sources.calico.keys import EndpointName, Keys

_SEARCHES_AT_ONCE = 4


class CalicoPortFinder:
    """Implements PortFinder."""

    def __init__(self, etcd: EtcdClient, keys: Keys) -> None:
        self._etcd, self._keys = etcd, keys
        self._searches = ThreadPoolExecutor(_SEARCHES_AT_ONCE, "etcd-search")

    def find_ports(self, query: PortQuery, deadline: float) -> Future[FoundPorts]:
        search = functools.partial(self._search, query)
        return self._searches.submit(lambda: self._etcd.read(search, deadline - time.monotonic()))

    def _search(self, query: PortQuery, session: Session) -> FoundPorts:
        keys, instance_id = self._keys, query.instance_id or query.router_id
        if not (query.network_ids or query.port_ids or instance_id or query.address or query.mac):
            return FoundPorts([], "")
        local, subnets = [*session.scan(keys.endpoints)], [*session.scan(keys.subnets)]

        def matches(host: str, endpoints: list[KeyValue]) -> list[Port]:
            of_host = replace(keys, host=host)
            ports = parsing.inventory(of_host, endpoints, subnets, Inventory()).ports.values()
            return [replace(port, address_pairs=()) for port in ports if _matches(port, query)]

        found = matches(keys.host, local)
        if not found and (query.port_ids or instance_id):
            named = endpoint_names(
                keys, session, lambda n: n.port_id in query.port_ids or n.instance_id == instance_id
            )
            for key, name in named.items():
                # A port that is migrating has an endpoint on two hosts, and this host's counts.
                if name.host != keys.host:
                    found += matches(name.host, session.get(key))
        return FoundPorts(found, str(session.revision))


def endpoint_names(
    keys: Keys, session: Session, is_wanted: Callable[[EndpointName], bool]
) -> dict[str, EndpointName]:
    """Search the keys of all hosts in the region. A user who may not read them finds nothing."""
    try:
        entries = session.scan(keys.all_endpoints, keys_only=True)
        names = ((each.key, keys.endpoint_name(each.key)) for each in entries)
        return {key: name for key, name in names if name and is_wanted(name)}
    except Refused as error:
        if error.status != 403:
            raise
        return {}


def _matches(port: Port, query: PortQuery) -> bool:
    return query.admits(port) and (not query.port_ids or port.id in query.port_ids)
