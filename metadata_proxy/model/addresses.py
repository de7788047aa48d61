"""Check the addresses that a source gives, before they become parts of rules or replies.

Each function returns the usual spelling, or raises ValueError.
"""

import ipaddress

from metadata_proxy.model.constants import MAC
from metadata_proxy.model.network import Route
from metadata_proxy.model.port import Cidr


def _without_scope(text: str) -> str:
    if "%" in text:
        raise ValueError(f"{text!r} has a scope")
    return text


def checked_address(text: str) -> str:
    return str(ipaddress.ip_address(_without_scope(text)))


def checked_resolver(text: str) -> str:
    """An IPv6 zone (`%eth0`) is dropped, as it means nothing to a guest."""
    return checked_address(text.partition("%")[0])


def checked_cidr(text: str) -> Cidr:
    return ipaddress.ip_network(_without_scope(text), strict=False)


def checked_route(destination: str, next_hop: str) -> Route:
    return Route(str(checked_cidr(destination)), checked_address(next_hop))


def checked_mac(text: str) -> str:
    if not MAC.fullmatch(mac := text.lower()):
        raise ValueError(f"{mac!r} is not a MAC")
    return mac
