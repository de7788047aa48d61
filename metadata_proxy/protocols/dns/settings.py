"""The resolver's settings: its forwarders, and each guest's limits."""

import ipaddress
from dataclasses import dataclass


@dataclass(frozen=True)
class Forwarder:
    """An upstream resolver for the names in `domain`.

    `domain` is in lower case with a final dot. An empty one matches every name.
    """

    address: str
    port: int = 53
    domain: str = ""


@dataclass(frozen=True)
class DnsSettings:
    """The forwarders, and the limits that apply to each guest.

    With `routed_only`, queries are forwarded only for guests on a subnet that has a router.
    """

    forwarders: tuple[Forwarder, ...] = ()
    routed_only: bool = False
    queries_per_second: int = 1024
    open_queries: int = 256


def read_forwarder(text: str) -> list[Forwarder]:
    """Parse [/DOMAIN/]ADDRESS[#PORT] into one forwarder per domain, or none if it is invalid."""
    *domains, server = text.split("/")
    address, _, port = server.partition("#")
    try:
        ipaddress.ip_address(address)
        if not 0 < int(port or 53) < 2**16 or (domains and (domains[0] or len(domains) < 2)):
            raise ValueError
    except ValueError:
        return []
    suffixes = [f"{domain.strip('.').lower()}." for domain in domains if domain] or [""]
    return [Forwarder(address, int(port or 53), suffix) for suffix in suffixes]
