"""The MACs and addresses from which a tap may ask for DNS and metadata. No I/O."""

import ipaddress
from collections.abc import Sequence

from metadata_proxy.model.port import Port
from metadata_proxy.privileged.nft_rules import MAX_SOURCES

_LINK_LOCAL = "fe80::/64"


def bonded(port: Port, siblings: Sequence[Port]) -> list[Port]:
    """Return the instance's other ports on this network (`siblings`) whose MAC `port` may use."""
    allowed = {pair.mac for pair in port.address_pairs}
    return [each for each in siblings if not port.port_security or each.mac in allowed]


def of(port: Port, siblings: Sequence[Port]) -> list[tuple[str, str]]:
    """List the (MAC, address) pairs that port security lets the port send from.

    Each pair needs its own redirect ID. So an allowed address pair that is a whole network admits
    only those of its addresses that belong to the instance's other ports.
    """
    found = [(port.mac, _LINK_LOCAL), *((port.mac, ip.address) for ip in port.fixed_ips)]
    for pair in port.address_pairs:
        found.append((pair.mac, _LINK_LOCAL))
        if pair.address.num_addresses == 1:
            found.append((pair.mac, str(pair.address[0])))
    found += [(each.mac, _LINK_LOCAL) for each in bonded(port, siblings)]
    # A bond that fails over keeps its address, and either keeps its MAC or takes this port's.
    found += [
        (mac, ip.address)
        for each in siblings
        for mac in (each.mac, port.mac)
        for ip in each.fixed_ips
        if _admits(port, mac, ip.address)
    ]
    return list(dict.fromkeys(found))[:MAX_SOURCES]


def _admits(port: Port, mac: str, address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    pairs = (pair for pair in port.address_pairs if pair.mac == mac)
    return not port.port_security or any(parsed in pair.address for pair in pairs)
