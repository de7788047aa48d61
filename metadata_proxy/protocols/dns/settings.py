"""The resolver's settings: its forwarders, and each guest's limits."""

import ipaddress
from dataclasses import dataclass


@dataclass(frozen=True)
class Forwarder:
    """Takes the names that end in `domain`, which is in lower case with a final dot, or empty."""

    address: str
    port: int = 53
    domain: str = ""


@dataclass(frozen=True)
class DnsSettings:
    """The limits are for each guest. With `routed_only`, isolated guests get no outside names."""

    forwarders: tuple[Forwarder, ...] = ()
    routed_only: bool = False
    queries_per_second: int = 1024
    open_queries: int = 256


def read_forwarder(text: str) -> list[Forwarder]:
    """One for each domain, or none if the text has another form."""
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
