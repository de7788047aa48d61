"""Check that the host can answer ARP for guests' IPv4 gateways.

No device has those addresses. Felix turns proxy ARP on, with which Linux answers for any address
to which it has a route. A default route is enough.
"""

import socket
from collections.abc import Collection

FIX = "give the host a route that covers it, such as a default route"

_DISCARD_PORT = 9


def without_route(gateways: Collection[str]) -> list[str]:
    return sorted(each for each in gateways if not _has_route(each))


def problem(gateway: str) -> str:
    return f"this host has no route to the gateway {gateway}, so it does not answer ARP for it"


def _has_route(address: str) -> bool:
    # Connecting a datagram socket looks the route up, and sends nothing.
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex((address, _DISCARD_PORT)) == 0
