"""The resolver's settings: its forwarders, and each guest's limits."""

import ipaddress
from dataclasses import dataclass
from pathlib import Path

RESOLV_CONF = Path("/etc/resolv.conf")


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
    `cache_bytes` limits each network's cached answers, and 0 turns the cache off.
    """

    forwarders: tuple[Forwarder, ...] = ()
    routed_only: bool = False
    queries_per_second: int = 1024
    open_queries: int = 256
    cache_bytes: int = 256 * 1024


def host_resolvers() -> list[Forwarder]:
    """Read the servers in the host's resolv.conf. Like the C library, skip invalid lines.

    dnspython can read this file too, but importing its resolver takes 3 MiB.
    """
    try:
        lines = RESOLV_CONF.read_text(errors="replace").splitlines()
    except OSError:
        return []
    named = [words[1] for words in map(str.split, lines) if words[1:] and words[0] == "nameserver"]
    return [Forwarder(each) for each in named if read_forwarder(each) == [Forwarder(each)]]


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
