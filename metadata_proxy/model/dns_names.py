"""The DNS names of a port, which DHCP and DNS must agree on."""

import re
from dataclasses import dataclass

from metadata_proxy.model.port import DHCP_OWNER, OVN_METADATA_OWNER, FixedIp, Port

_LABEL = re.compile(r"[A-Za-z0-9_-]{1,63}")
_NEVER_SERVED = (
    DHCP_OWNER,
    OVN_METADATA_OWNER,
    "network:floatingip",
    "network:router_ha_interface",
)


@dataclass(frozen=True, slots=True)
class DnsName:
    """One address of a port, with its short and its fully qualified name."""

    address: str
    hostname: str
    fqdn: str


def is_domain(name: str) -> bool:
    labels = name.removesuffix(".").split(".")
    return len(name) <= 253 and all(_LABEL.fullmatch(label) for label in labels)


def names(port: Port, domain: str) -> tuple[DnsName, ...]:
    """Return one name for each fixed IP, or none for a port that DHCP and DNS never serve."""
    if port.owner in _NEVER_SERVED:
        return ()
    return tuple(_name(ip, domain) for ip in port.fixed_ips)


def _name(ip: FixedIp, domain: str) -> DnsName:
    # Without a domain, dnsmasq would take a name such as "ignore" or "12h" for a keyword.
    if is_domain(ip.hostname) and is_domain(ip.fqdn) and ip.fqdn[-1] == ".":
        return DnsName(ip.address, ip.hostname, ip.fqdn)
    return generated_name(ip.address, domain)


def generated_name(address: str, domain: str) -> DnsName:
    """Make a name such as host-10-0-0-5, for an address that has no valid name in Neutron."""
    hostname = "host-" + address.replace(".", "-").replace(":", "-")
    return DnsName(address, hostname, f"{hostname}.{domain}" if domain else hostname)
