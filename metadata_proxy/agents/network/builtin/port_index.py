"""One network's ports, by everything that a request can name. No I/O.

One thread changes the index, at a cost that depends on the change alone, while others read it.
"""

import itertools
import operator
from collections.abc import Iterator, Mapping

from metadata_proxy.model.port import DHCP_OWNER, OVN_METADATA_OWNER, ROUTER_INTERFACES, Port
from metadata_proxy.protocols.dhcp import extra_opts
from metadata_proxy.protocols.dns.zones import ZoneIndex
from metadata_proxy.protocols.link import frames

_Key = tuple[str, bytes | str]
_MAC, _CLIENT_ID, _ADDRESS = "mac", "client id", "address"
# A change to one of these renews the network's plan. Floating IPs, say, may number thousands.
_SERVICE_OWNERS = frozenset({DHCP_OWNER, OVN_METADATA_OWNER, *ROUTER_INTERFACES})


class PortIndex:
    """`service_ports` are those that affect other ports. `version` rises with each change."""

    def __init__(self, domain: str) -> None:
        self.ports: dict[str, Port] = {}
        self.service_ports: dict[str, Port] = {}
        self.names, self.version = ZoneIndex(domain), 0
        # Two ports share a key if a notification was lost, or if tenants chose one client id.
        self._holders: dict[_Key, tuple[Port, ...]] = {}

    def by_mac(self, mac: bytes) -> Port | None:
        return found[-1] if (found := self._holders.get((_MAC, mac))) else None

    def by_address(self, address: str) -> Port | None:
        return found[-1] if (found := self._holders.get((_ADDRESS, address))) else None

    def by_client_id(self, client_id: bytes) -> Port | None:
        found = self._holders.get((_CLIENT_ID, client_id), ())
        return found[0] if len(found) == 1 else None

    def update(self, ports: Mapping[str, Port]) -> list[Port]:
        """Hold exactly these ports. Returns those that are new or have changed."""
        known = self.ports
        differs = map(operator.is_not, ports.values(), map(known.get, ports))
        candidates = [*itertools.compress(ports.values(), differs)]
        changed = [port for port in candidates if known.get(port.id) != port]
        if len(known) + sum(port.id not in known for port in candidates) != len(ports):
            for key in known.keys() - ports.keys():
                self._replace(known.pop(key), None)
        for port in candidates:
            self._replace(known.get(port.id), port)
            known[port.id] = port
        return changed

    def _replace(self, old: Port | None, new: Port | None) -> None:
        before, after = ({*_keys(port)} if port else set() for port in (old, new))
        for key in before | after:
            held = tuple(each for each in self._holders.get(key, ()) if each is not old)
            if held := (*held, new) if new and key in after else held:
                self._holders[key] = held
            else:
                del self._holders[key]
        if old != new:
            self.names.replace(old, new)
            self.version += 1
        if new and new.owner in _SERVICE_OWNERS:
            self.service_ports[new.id] = new
        elif old:
            self.service_ports.pop(old.id, None)


def _keys(port: Port) -> Iterator[_Key]:
    yield _MAC, frames.packed_mac(port.mac)
    yield from ((_ADDRESS, ip.address) for ip in port.fixed_ips)
    if port.options and (client_id := extra_opts.read(port).client_id):
        yield _CLIENT_ID, client_id
