"""How many routes fit in dnsmasq's DHCPv4 reply. No I/O.

dhclient and udhcpc accept 576 bytes. dnsmasq leaves out a whole option that does not fit, which
for option 121 would cost the guest its route to metadata.
"""

import functools
from collections.abc import Iterable
from dataclasses import replace

from metadata_proxy.model.dns_names import generated_name
from metadata_proxy.model.network import Subnet
from metadata_proxy.protocols.dhcp import policy, values
from metadata_proxy.protocols.dhcp.extra_opts import DhcpOption

ROUTE_CODES = (policy.ROUTES, policy.WINDOWS_ROUTES)

# What 576 bytes leave after the IP, UDP and BOOTP headers, the cookie, and the closing option.
_OPTION_BYTES = 576 - 20 - 8 - 236 - 4 - 1
# Message type and overload; server ID, lease time, T1, T2, netmask, broadcast and resolver.
_FIXED_BYTES = 2 * 3 + 7 * 6
# This many bytes fit in the header's unused `sname` field, which dnsmasq uses as a last resort.
_LEAST_ROUTE_BYTES = 60
_LONGEST_ROUTE = 9


def route_bytes(
    subnet: Subnet, hostname: str, domain: str, extras: Iterable[DhcpOption] = ()
) -> int:
    """Return the bytes left for option 121 in a reply with this host name and these options."""
    names = 2 + len(hostname) + 2 + len(domain)
    # These come after the routes, so they can move to the header if the guest asks for its FQDN.
    mtu_router_and_resolvers = 4 + 6 + 2 + 4 * min(len(subnet.resolvers), policy.MAX_RESOLVERS)
    fqdn = 5 + len(hostname) + len(domain) + 3
    sizes: dict[int, int] = {}
    for option in extras:
        if option.version == 4 and option.code not in ROUTE_CODES:
            sizes[option.code] = max(sizes.get(option.code, 0), 2 + len(option.value.data))
    taken = _FIXED_BYTES + names + max(fqdn, mtu_router_and_resolvers) + sum(sizes.values())
    return max(_LEAST_ROUTE_BYTES, _OPTION_BYTES - taken - 2)


def usual_route_bytes(subnet: Subnet, domain: str) -> int:
    """Return the bytes left for routes for a port with a generated name and no extra options."""
    return route_bytes(subnet, generated_name(str(subnet.cidr[-1]), "").hostname, domain)


def most_route_bytes(subnet: Subnet, subnet_count: int) -> int:
    """Return an upper bound for the host, other-subnet, metadata and default routes."""
    return _LONGEST_ROUTE * (len(subnet.routes) + subnet_count + 1)


@functools.lru_cache(1024)
def _shortened(option: DhcpOption, max_bytes: int) -> DhcpOption:
    while len(option.value.data) > max_bytes:
        rest = option.value.spelling.split(",", 2)[2]
        option = replace(option, value=values.read(4, option.code, rest))
    return option


def shortened(option: DhcpOption, max_bytes: int) -> DhcpOption:
    """Drop leading routes until the option fits. The metadata and default routes come last."""
    is_routes = option.version == 4 and option.code in ROUTE_CODES
    return (
        _shortened(option, max_bytes)
        if is_routes and len(option.value.data) > max_bytes
        else option
    )
